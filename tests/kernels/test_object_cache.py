"""The disk cache may be shared, damaged or unwritable, and kernels still give correct results."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tinygrad_mlp
from tinygrad_mlp.kernels import object_cache

# One small kernel represents all of them, since they share the caching code.
PROGRAM = """
import ctypes, sys, numpy as np
from tinygrad_mlp.kernels import instruction, native
fields = np.zeros(instruction.INSTRUCTION_WORD_COUNT, "i8")
fields[[instruction.ROW_COUNT, instruction.COLUMN_COUNT]] = 1
x, out = np.array([7], "f4"), np.zeros(1, "f4")
addresses = np.array([out.ctypes.data, x.ctypes.data])
address = native.load_kernel(("map", ("square", "v")), "float32", 4)
kernel = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(address)
kernel(fields.ctypes.data, addresses.ctypes.data)
print(int(out[0]))
if "tinygrad_mlp.kernels.generate" in sys.modules:
    print("compiling", file=sys.stderr)
"""


@pytest.fixture
def package_directory(tmp_path):
    """A copy of the package, with an empty cache."""
    source = Path(tinygrad_mlp.__file__).parent
    shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("*.kernel"))
    return tmp_path / source.name


def start_process(package_directory, program=PROGRAM, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = environment["LOCALAPPDATA"] = str(package_directory / "user")
    return subprocess.Popen(
        [sys.executable, "-c", program],
        cwd=package_directory.parent,
        env=environment | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_result(process):
    """Return the process's output, and whether it compiled."""
    stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == 0, stderr
    return stdout.strip(), "compiling" in stderr


def run_process(package_directory, program=PROGRAM, **variables):
    return wait_for_result(start_process(package_directory, program, **variables))


def test_concurrent_processes_fill_an_empty_cache(package_directory):
    processes = [start_process(package_directory) for _ in range(3)]
    assert [wait_for_result(process)[0] for process in processes] == ["49"] * 3
    assert run_process(package_directory) == ("49", False)
    assert len(list(package_directory.rglob("*.kernel"))) == 1


def test_damaged_entry_is_recompiled(package_directory):
    run_process(package_directory)
    (path,) = package_directory.rglob("*.kernel")
    content = path.read_bytes()
    for damaged_content in (content[:100] + bytes(200) + content[300:], content[:500], b""):
        path.write_bytes(damaged_content)
        assert run_process(package_directory) == ("49", True)
    assert run_process(package_directory) == ("49", False)


def test_edited_kernel_is_recompiled(package_directory):
    assert run_process(package_directory)[0] == "49"
    path = package_directory / "kernels" / "vector_math.py"
    path.write_text(path.read_text("utf-8").replace("lambda x: x * x", "lambda x: x + x"), "utf-8")
    assert run_process(package_directory) == ("14", True)


def test_installations_share_entries_for_the_same_cpu(package_directory, tmp_path):
    other_directory = shutil.copytree(package_directory, tmp_path / "other" / "tinygrad_mlp")
    variables = {"NUMBA_CACHE_DIR": str(tmp_path / "shared")}
    assert run_process(package_directory, **variables) == ("49", True)
    assert run_process(other_directory, **variables) == ("49", False)
    assert run_process(other_directory, **variables, NUMBA_CPU_NAME="generic") == ("49", True)


def test_unwritable_directories_are_skipped(package_directory):
    # A file blocks the directory's path, since permissions do not restrict an administrator.
    blocked_path = package_directory / "kernels" / "__pycache__"
    shutil.rmtree(blocked_path, ignore_errors=True)
    blocked_path.touch()
    variables = dict.fromkeys(["XDG_CACHE_HOME", "LOCALAPPDATA"], str(blocked_path))
    assert run_process(package_directory, **variables) == ("49", True)
    assert run_process(package_directory) == ("49", True)
    assert run_process(package_directory) == ("49", False)  # from the user's cache directory


def test_entry_under_another_key_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    object_cache.write_entry("first", b"code")
    (path,) = tmp_path.rglob("*.kernel")
    shutil.copy(path, path.with_stem("second"))
    assert object_cache.read_entry("first") == b"code"
    assert object_cache.read_entry("second") is None


def test_least_recently_used_entry_is_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(object_cache, "MAX_CACHE_BYTES", 2500)
    for timestamp, key in enumerate("ab", 1):
        object_cache.write_entry(key, bytes(1000))
        os.utime(tmp_path / "tinygrad_mlp" / f"{key}.kernel", (timestamp, timestamp))
    (tmp_path / "tinygrad_mlp" / "unrelated.txt").write_bytes(bytes(5000))
    object_cache.read_entry("a")
    object_cache.write_entry("c", bytes(1000))
    assert {path.stem for path in tmp_path.glob("*/*")} == {"a", "c", "unrelated"}


def test_edited_jit_function_or_constant_is_recompiled(package_directory):
    program = "import rule; print(rule.scale(5))"
    template = "from settings import FACTOR\nfrom tinygrad_mlp.kernels.native import jit\n"
    template += "@jit\ndef scale(x):\n    return x {} FACTOR\n"
    # `jit` runs numba in the calling process, so it must tolerate the last two settings.
    variables = {
        "PYTHONDONTWRITEBYTECODE": "1",
        "NUMBA_DISABLE_JIT": "1",
        "PYTHON_LAZY_IMPORTS": "all",
    }
    for operator, factor, expected in [("*", 2, "10"), ("*", 3, "15"), ("+", 3, "8")]:
        (package_directory.parent / "settings.py").write_text(f"FACTOR = {factor}")
        (package_directory.parent / "rule.py").write_text(template.format(operator))
        assert run_process(package_directory, program, **variables)[0] == expected


def test_training_with_generic_cpu_disabled_jit_and_lazy_imports(package_directory):
    program = """
import sys
import tinygrad_mlp as tg
from tinygrad_mlp import nn
from tinygrad_mlp.kernels import instruction
losses = []
for compiled in (True, False):
    tg.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 19), nn.GELU(), nn.Linear(19, 3))
    data, optimizer = (tg.randn(70, 5), tg.randint(3, (70,))), tg.optim.Adam(model.parameters())
    loss = nn.CrossEntropyLoss()
    history = tg.fit(model, loss, optimizer, *data, batch_size=30, compile=compiled)
    losses.append(history.train_loss[-1])
print(instruction.get_vector_bytes(), abs(losses[0] - losses[1]) < 1e-4, "numba" in sys.modules)
"""
    variables = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_DISABLE_JIT": "1"}
    variables["PYTHON_LAZY_IMPORTS"] = "all"
    assert run_process(package_directory, program, **variables) == ("16 True False", True)
    assert run_process(package_directory, program, **variables) == ("16 True False", False)
