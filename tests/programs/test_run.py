"""`tinygrad-mlp run`, tested in a subprocess."""

import importlib.util
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import tinygrad_mlp as tg
from tinygrad_mlp.cli import main


@pytest.fixture
def run_script(tmp_path):
    def run_script(source, *arguments, flags=(), env=None):
        (tmp_path / "script.py").write_text(source)
        command = [sys.executable, *flags, "-m", "tinygrad_mlp", "run", tmp_path / "script.py"]
        return subprocess.run([*command, *arguments], capture_output=True, text=True, env=env)

    return run_script


def test_script_gets_argv_sibling_imports_and_exit_status(run_script, tmp_path):
    (tmp_path / "layers.py").write_text("from torch.nn import Linear")
    source = "import sys, layers\nprint(__name__, sys.argv[1:], layers.Linear.__module__)\nexit(3)"
    result = run_script(source, "--help", "--", "-x")
    assert result.stdout == "__main__ ['--help', '--', '-x'] tinygrad_mlp.nn.layers\n"
    assert result.returncode == 3


IMPORTS = """
import torch, torch.nn as nn, torch.nn.functional as F, torch.nn.parallel, torch.utils.data
import torch.backends.cudnn as cudnn
from torch.distributions.categorical import Categorical
from torch.nn.modules.container import Sequential
from torch.nn.modules.loss import _Loss
from torch.nn.parameter import Parameter
from torch.nn.utils.clip_grad import clip_grad_norm_
from torch.optim.adam import Adam
from torch.optim.lr_scheduler import StepLR
from torch.utils.data.sampler import SubsetRandomSampler
assert nn.modules.module.Module is nn.Module and Adam is torch.optim.Adam
torch.manual_seed(0)
print(torch.rand(1))
"""


def test_runs_without_pytorch_installed(run_script, tmp_path):
    (packages := tmp_path / "packages").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.name.startswith(("numpy", "tqdm")):
            (packages / path.name).symlink_to(path)
    (packages / "tinygrad_mlp").symlink_to(Path(tg.__file__).parent)
    result = run_script(IMPORTS, flags=["-S"], env={"PYTHONPATH": str(packages)})
    assert (result.stdout, result.stderr) == ("tensor([0.4963])\n", "")


def test_traceback_starts_in_script_and_names_missing_module(run_script):
    result = run_script(IMPORTS + "import torch.fft\ntorch.fft.fft")
    assert result.returncode == 1
    assert "script.py" in result.stderr.splitlines()[1] and "torch.fft has no" in result.stderr


def test_unsupported_name_imports_and_fails_when_used(run_script):
    result = run_script("""
import torch, torchvision.transforms.functional as TF
from torch.cuda.amp import autocast
from torch.nn import MaxPool2d
from torch.nn.functional import conv2d
from torchvision import models
from torchvision.datasets import ImageFolder
from torchvision.utils import save_image
class Photos(ImageFolder): ...
for use in (autocast, MaxPool2d, conv2d, save_image, Photos, lambda: models.vgg16, lambda: TF.crop):
    try:
        use()
    except AttributeError as error:
        print("not supported" in str(error), end=" ")
print(hasattr(torch, "compiler_of_the_future"))
""")
    assert result.stdout == "True " * 7 + "False\n", result.stderr


def test_placeholder_layer_supports_isinstance_only(run_script):
    result = run_script("""
from torch import nn
print([isinstance(layer, (nn.Conv2d, nn.Linear)) for layer in (nn.Linear(1, 1), nn.Tanh())])
nn.Conv2d(1, 1, 3)
""")
    assert (
        result.stdout == "[True, False]\n" and "Convolutions and pooling are not" in result.stderr
    )


def test_missing_script_is_reported(tmp_path, capsys):
    assert main(["run", str(tmp_path / "absent.py")]) == 2
    assert "absent.py" in capsys.readouterr().err


@pytest.mark.skipif(not importlib.util.find_spec("matplotlib"), reason="needs the learn extra")
def test_third_party_libraries_accept_tensors(run_script):
    result = run_script("""
import torch
import scipy.special
from matplotlib.figure import Figure
from sklearn.metrics import r2_score
x = torch.arange(3.0)
(line,) = Figure().subplots().plot(x, x * x)
print(line.get_ydata(), r2_score(x, x), round(float(scipy.special.logsumexp(x)), 3))
""")
    assert (result.stdout, result.stderr) == ("[0. 1. 4.] 1.0 2.408\n", "")


USAGE_ERRORS = [
    "F.mse_loss(torch.ones(3, 1), torch.arange(3.0))",
    "F.cross_entropy(nn.Linear(2, 3)(torch.ones(1, 2)).softmax(1), torch.tensor([0]))",
    "F.binary_cross_entropy_with_logits(nn.Linear(1, 1).bias.sigmoid(), torch.ones(1))",
    "len(list(make_unregistered_model().parameters()))",
    "torch.optim.lr_scheduler.StepLR(torch.optim.Rprop([torch.ones(1)]), 1).get_last_lr()",
]
PRELUDE = """
nn, F = torch.nn, torch.nn.functional
torch.manual_seed(0)
def make_unregistered_model():
    model = nn.Module()
    model.layers = [nn.Linear(1, 1)]
    return model
"""


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_usage_errors_become_warnings_only_under_run(run_script, torch, capsys):
    source = PRELUDE + "\n".join(f"print({expression})" for expression in USAGE_ERRORS)
    exec(source, {"torch": torch})
    result = run_script("import torch" + source)
    assert result.stdout == capsys.readouterr().out
    assert sum("script.py:" in line for line in result.stderr.splitlines()) == len(USAGE_ERRORS)
    for expression in USAGE_ERRORS:
        with pytest.raises(ValueError):
            exec(PRELUDE + expression, {"torch": tg})


COMPILED_PROGRAM = """
import torch
torch.manual_seed(0)
model, x, log = torch.nn.Linear(2, 1), torch.randn(8, 2), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

@torch.compile(mode="reduce-overhead")
def compute_loss(x):
    return model(x).square().mean()

def run_step(x):
    optimizer.zero_grad()
    (loss := compute_loss(x)).backward()
    optimizer.step()
    return loss.detach()

@torch.compile
def run_logged_step(x):
    log.append(run_step(x + torch.rand(1)).item())

run_compiled_step, compiled_model = torch.compile(run_step), torch.compile(model)
for _ in range(3):
    run_logged_step(x)
    log += [run_step(x).item(), run_compiled_step(x).item()]
    compiled_model(x).sum().backward()
    with torch.no_grad():
        log += [compiled_model(x).sum().item(), model.bias.grad.item()]
for row_count in range(1, 9):  # more shapes than are traced
    log.append(run_step(x[:row_count]).item())
print([round(value, 4) for value in log])
"""


def test_compile_runs_natively_or_falls_back_with_eager_results(
    run_script, torch, capsys, monkeypatch
):
    monkeypatch.setattr(torch, "compile", lambda f=None, **_: f or (lambda f: f))
    exec(COMPILED_PROGRAM, {})
    result = run_script(COMPILED_PROGRAM + "print('each call:' in str(run_compiled_step.compiled))")
    assert result.stdout == capsys.readouterr().out + "True\n", result.stderr
    assert "Warning" not in result.stderr


def test_compiled_function_prints_once_per_call(run_script):
    result = run_script("""
import torch
@torch.compile
def double(x):
    print("called")
    return 2 * x
for _ in range(3):
    double(torch.ones(1))
""")
    assert (result.stdout, result.stderr) == ("called\n" * 3, "")
