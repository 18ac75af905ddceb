"""Reading PyTorch's checkpoints."""

import io
import pickle
import subprocess
import sys
import zipfile
from collections import Counter, OrderedDict

import numpy as np
import pytest

import tinygrad_mlp as tg


def save_with_pytorch(torch, value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def make_archive(records, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, content in records.items():
            archive.writestr(f"any name/{name}", content)
    return file.getvalue()


def read_records(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def load_bytes(content, **options):
    return tg.load(io.BytesIO(content), **options)


def make_tensor_records(offset=0, shape=(2,), strides=(1,), count=2, location="cpu"):
    def encode(value):
        return pickle.dumps(value, 2)[2:-1]

    storage = b"(" + encode("storage") + b"ctorch\nFloatStorage\n"
    storage += encode("0") + encode(location) + encode(count) + b"tQ"
    arguments = b"".join(map(encode, (offset, shape, strides, False, None)))
    program = b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n(" + storage + arguments + b"tR."
    return {"data.pkl": program, "data/0": np.array([1, 2], "<f4").tobytes()}


@pytest.mark.parametrize("protocol", [2, 4])
def test_values_match_pytorch(torch, protocol):
    base = torch.linspace(-3, 3, 24).reshape(2, 3, 4)
    views = [base, base.permute(2, 0, 1), base[1, 1:, ::2], base[0, 0, 1], base[:0]]
    views += [base[0, 0].expand(3, 4), base > 0, base.double(), base.long(), base.abs().byte()]
    widened = [base.half(), base.bfloat16(), base.short(), base.char()]
    plain = [None, True, -(2**70), 0.1, "é", b"\xff", b"", {1, (2, 3)}, Counter([1, 1])]
    plain += [OrderedDict(a=()), np.float64(0.5), np.int32(3)]
    array = np.arange(6.0).reshape(2, 3).T
    special = [torch.nn.Parameter(base), base.shape, torch.float64, torch.device("cuda", 1), array]
    content = save_with_pytorch(torch, [views, widened, plain, special], pickle_protocol=protocol)
    loaded_views, loaded_widened, loaded_plain, loaded_special = load_bytes(content)
    expected = views + [x.float() if x.is_floating_point() else x.int() for x in widened]
    for actual, tensor in zip(loaded_views + loaded_widened, expected, strict=True):
        np.testing.assert_array_equal(actual.numpy(), tensor.numpy(), strict=True)
    assert loaded_plain == plain and list(map(type, loaded_plain)) == list(map(type, plain))
    assert type(loaded_special[0]) is tg.nn.Parameter and loaded_special[0].requires_grad
    assert loaded_special[1:4] == [(2, 3, 4), tg.float64, tg.device("cuda:1")]
    np.testing.assert_array_equal(loaded_special[4], array, strict=True)
    loaded_views[0].zero_()
    assert not loaded_views[2].any()  # views share their storage


def test_gpu_and_big_endian_storages_load():
    records = make_tensor_records(location="cuda:0")
    assert load_bytes(make_archive(records)).tolist() == [1, 2]
    records |= {"byteorder": "big", "data/0": np.array([3, 4], ">f4").tobytes()}
    assert load_bytes(make_archive(records)).tolist() == [3, 4]


def test_file_without_checksums_loads(torch):
    torch.serialization.set_crc32_options(False)
    try:
        content = save_with_pytorch(torch, torch.ones(2))
    finally:
        torch.serialization.set_crc32_options(True)
    assert load_bytes(content).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("optimizer_name", "options", "scheduler_name", "arguments"),
    [
        ("Adam", {"amsgrad": True}, "StepLR", (2, 0.5)),
        ("AdamW", {}, "OneCycleLR", (0.1, 10)),
        ("SGD", {"momentum": 0.9}, "MultiStepLR", ([2, 4, 4],)),
        ("RMSprop", {"centered": True}, "CosineAnnealingLR", (5,)),
        ("Adagrad", {}, "ExponentialLR", (0.9,)),
    ],
)
def test_training_resumes(torch, optimizer_name, options, scheduler_name, arguments):
    def build_run(library):
        nn = library.nn
        model = nn.Sequential(nn.Linear(2, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 1))
        optimizer = getattr(library.optim, optimizer_name)(model.parameters(), lr=0.01, **options)
        scheduler = getattr(library.optim.lr_scheduler, scheduler_name)(optimizer, *arguments)
        return model.double(), optimizer, scheduler

    def train_model(library, model, optimizer, scheduler):
        x = library.arange(12.0).double().reshape(6, 2).sin()
        for _ in range(3):
            optimizer.zero_grad()
            (model(x) - x[:, :1]).square().mean().backward()
            optimizer.step()
            scheduler.step()
        return model.eval()(x).tolist(), model.train()

    torch.manual_seed(0)
    train_model(torch, *(original := build_run(torch)))
    states = load_bytes(save_with_pytorch(torch, [part.state_dict() for part in original]))
    for part, state in zip(resumed := build_run(tg), states):
        part.load_state_dict(state)
    expected = train_model(torch, *original)[0]
    np.testing.assert_allclose(train_model(tg, *resumed)[0], expected, rtol=1e-6)


@pytest.mark.parametrize("weights_only", [None, False])
def test_callable_outside_allowlist_is_not_run(tmp_path, weights_only):
    program = b"\x80\x02cos\nmkdir\n" + pickle.dumps((str(tmp_path / "made"),), 2)[2:-1] + b"R."
    with pytest.raises(RuntimeError, match=r"'os\.mkdir', which load does not allow"):
        load_bytes(make_archive({"data.pkl": program}), weights_only=weights_only)
    assert not (tmp_path / "made").exists()


def test_whole_pytorch_module_is_rejected(torch):
    with pytest.raises(RuntimeError, match=r"Linear.*state_dict"):
        load_bytes(save_with_pytorch(torch, torch.nn.Linear(1, 1)))


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (make_tensor_records(offset=1), "reads element 2 of 2"),
        (make_tensor_records(strides=(-1,)), "out of range"),
        (make_tensor_records(count=3), "has 2 elements, not 3"),
        (make_tensor_records(shape=(2**40,), strides=(0,)), "expands to more than"),
        ({"data.pkl": b"\x80\x02})" + b"\x85" * 10**5 + b"Ns."}, "key or set member is too large"),
        ({"data.pkl": b"\x80\x02})" + b"q\0h\0\x86" * 99 + b"Ns."}, "too large"),
        ({"data.pkl": b"\x80\x02ctorch\nSize\n}b."}, "damaged"),
        ({"data.pkl": pickle.dumps(np.array([None]), 2)}, "NumPy data of type 'O8'"),
        ({"data.pkl": b"N.", "constants.pkl": b"N."}, "TorchScript"),
        ({"table.csv": b""}, "not one that torch.save wrote"),
    ],
)
def test_invalid_archive_is_rejected(records, message):
    with pytest.raises(RuntimeError, match=message):
        load_bytes(make_archive(records))


def test_truncated_and_compressed_files_are_rejected():
    with pytest.raises(RuntimeError, match="truncated"):
        load_bytes(make_archive(make_tensor_records())[:-30])
    with pytest.raises(RuntimeError, match="compressed"):
        load_bytes(make_archive(make_tensor_records(), zipfile.ZIP_DEFLATED))


FUZZER = """
import io, os, random, resource, sys, warnings, zipfile
import tinygrad_mlp as tg

content = sys.stdin.buffer.read()
tg.load(io.BytesIO(content))
mapped_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
iteration_count = int(os.environ.get("FUZZ_ITERATIONS", 1500))
resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60 + iteration_count // 100,) * 2)
warnings.simplefilter("error", RuntimeWarning)
rng, source = random.Random(0), zipfile.ZipFile(io.BytesIO(content))

def mutate_bytes(original):
    data = bytearray(original)
    for _ in range(rng.randint(1, 3)):
        start, other = rng.randrange(len(data)), rng.randrange(len(data))
        insertion = rng.choice([rng.randbytes(1), data[other : other + rng.randrange(9)]])
        data[start : start + rng.choice([0, 1, len(insertion)])] = insertion
    return bytes(data)

for iteration in range(iteration_count):
    file = io.BytesIO()
    if iteration % 3:  # a valid archive, so that checksums do not hide the pickle
        with zipfile.ZipFile(file, "w") as archive:
            for name in source.namelist():
                record = source.read(name)
                archive.writestr(name, mutate_bytes(record) if name.endswith(".pkl") else record)
    try:
        tg.load(io.BytesIO(file.getvalue() or mutate_bytes(content)))
    except RuntimeError as error:
        assert str(error).startswith("The file "), error
"""


@pytest.mark.skipif(sys.platform != "linux", reason="sets Linux resource limits")
def test_mutated_files_load_or_are_rejected_within_resource_limits(torch):
    value = [torch.nn.Linear(2, 2).half().state_dict(), torch.nn.Parameter(torch.ones(2, 3).T)]
    value += [{(1, 2): {3}}, Counter([1]), np.ones(2), np.float32(1), torch.Size([1])]
    content = save_with_pytorch(torch, [*value, torch.device("cpu")])
    result = subprocess.run([sys.executable, "-c", FUZZER], input=content, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
