import contextlib
import io
import itertools
import json
import math
import os
import pickle
import sys
from collections import OrderedDict
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim

VERSION_1 = Path(__file__).with_name("version_1.safetensors")


def make_nested_value():
    """Return the contents of version_1.safetensors. That file must never be regenerated."""
    return {
        "model": OrderedDict(weight=tg.tensor([[1.0, 2.0], [3.0, 4.0]]).T, count=tg.tensor(7)),
        "model.weight": nn.Parameter(tg.tensor([0.5], dtype=tg.float64)),
        "tracked": tg.tensor([1.0], requires_grad=True),
        "empty": tg.zeros(0, 3, dtype=tg.bool),
        3: [None, True, 2**70, -math.inf, 0.1, "tensor", ["tensor", "x", False], (), {1}],
        (1, "a"): (tg.Size([2, 3]), tg.int32),
        "__metadata__": np.arange(6, dtype=np.uint16).reshape(2, 3).T,
        "scalars": [np.float32(1.5), np.float64(2.5), np.bool_(True), np.str_("é")],
        "labels": np.array([["cat", "dog"]]),
        "objects": np.array(["cat", None, 1], object),
        "days": np.array(["2020-02-29", "NaT"], "datetime64[D]"),
    }


def assert_tensors_close(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, tg.Tensor):
        assert actual.requires_grad == expected.requires_grad
        assert_tensors_close(actual.detach().numpy(), expected.detach().numpy())
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.flags.writeable
    elif isinstance(expected, dict | frozendict):
        assert_tensors_close(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_tensors_close(*pair)
    else:
        assert actual == expected


@pytest.mark.parametrize("name", ["a.pt", "a.pth.tar", "a"])
def test_nested_values_round_trip_with_any_extension(tmp_path, name):
    tg.save(make_nested_value(), tmp_path / name)
    assert os.listdir(tmp_path) == [name]
    assert_tensors_close(
        tg.load(str(tmp_path / name), "cpu", weights_only=True), make_nested_value()
    )


def test_format_version_1_loads():
    assert_tensors_close(tg.load(VERSION_1), make_nested_value())


@pytest.mark.parametrize(
    "value",
    [
        tg.ones(2),
        tg.device("cpu"),
        5,
        None,
        {},
        np.eye(2),
        frozendict(a=tg.ones(1)),
        {frozendict(a=1): 2},
    ],
)
def test_top_level_value_round_trips_through_file_object(value):
    tg.save(value, file := io.BytesIO())
    file.seek(0)
    assert_tensors_close(tg.load(file), value)


@pytest.mark.parametrize("name", ["SGD", "Adam", "Adagrad", "RMSprop", "LBFGS"])
def test_resumed_run_matches_uninterrupted_run(tmp_path, name):
    x, y = tg.randn(20, 3), tg.randn(20, 1)

    def build_components(seed):
        tg.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
        extra = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2}}.get(name, {})
        optimizer = getattr(optim, name)(model.parameters(), lr=0.05, **extra)
        return model, optimizer, optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def train_model(model, optimizer, scheduler):
        tg.fit(model, nn.MSELoss(), optimizer, x, y, epochs=3, scheduler=scheduler, compile=False)

    uninterrupted, resumed = build_components(0), build_components(1)
    train_model(*uninterrupted)
    tg.save([component.state_dict() for component in uninterrupted], tmp_path / "checkpoint.pt")
    for component, state in zip(resumed, tg.load(tmp_path / "checkpoint.pt")):
        component.load_state_dict(state)
    train_model(*uninterrupted), train_model(*resumed)
    assert_tensors_close(resumed[0].state_dict(), uninterrupted[0].state_dict())


def test_weights_transfer_to_and_from_pytorch(tmp_path, torch):
    from safetensors.torch import load_file, save_file

    def build_components(nn):
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))

    x, path = np.random.default_rng(0).normal(size=(5, 3)).astype("float32"), tmp_path / "w"
    model, torch_model = build_components(nn), build_components(torch.nn)
    tg.save(model.state_dict(), path)
    torch_model.load_state_dict(load_file(path))
    expected = torch_model(torch.tensor(x)).detach()
    np.testing.assert_allclose(model(tg.tensor(x)).detach(), expected, atol=1e-5)
    save_file(torch_model.state_dict(), path)
    (model := build_components(nn)).load_state_dict(tg.load(path))
    np.testing.assert_allclose(model(tg.tensor(x)).detach(), expected, atol=1e-5)

    save_file({"w": torch.ones(2, dtype=torch.bfloat16)}, path)
    with pytest.raises(RuntimeError, match=r"\.float\(\)"):
        tg.load(path)
    torch.save(torch_model.state_dict(), path, _use_new_zipfile_serialization=False)
    with pytest.raises(RuntimeError, match=r"pickle.*torch\.save"):
        tg.load(path)


def test_invalid_files_are_diagnosed():
    valid = VERSION_1.read_bytes()
    newer = safetensors.numpy.save({}, {"tinygrad_mlp": json.dumps({"version": 3})})
    for content, message in [
        (valid[:-1], "truncated"),
        (valid[:40], "truncated"),
        (b"", "truncated"),
        (pickle.dumps([1]), "pickle"),
        (b"a,b\n1,2\n3,4\n", "not in the safetensors format"),
        (newer, "format version 3"),
        (valid.replace(b"tinygrad_mlp", b"uinygrad_mlp"), "damaged"),
        (valid.replace(b"ordered_dict", b"ordered_dicx"), "damaged"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            tg.load(io.BytesIO(content))


def test_failed_save_keeps_old_file(tmp_path, monkeypatch):
    tg.save([1], path := tmp_path / "a.pt")
    with pytest.raises(TypeError, match=r"SGD at 'optimizer'.*state_dict"):
        tg.save({"optimizer": optim.SGD(nn.Linear(1, 1).parameters())}, path)

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        tg.save([2], path)
    assert tg.load(path) == [1]
    assert os.listdir(tmp_path) == ["a.pt"]


def test_overwrite_keeps_permissions_and_symlinks(tmp_path):
    tg.save([1], path := tmp_path / "a.pt")
    path.chmod(0o600)
    (link := tmp_path / "latest.pt").symlink_to(path)
    tg.save([2], link)
    assert tg.load(path) == [2]
    assert path.stat().st_mode & 0o777 == 0o600


@given(st.data())
@settings(max_examples=300)
def test_corrupted_byte_is_detected_or_harmless(data):
    tg.save(make_nested_value(), file := io.BytesIO())
    content = bytearray(file.getvalue())
    index = data.draw(st.integers(0, len(content) - 1))
    content[index] = data.draw(st.sampled_from(b'\x00\xff019-[]{},"\\ aOUe'))
    try:
        assert_tensors_close(tg.load(io.BytesIO(content)), make_nested_value())
    except RuntimeError as error:
        assert str(error).startswith("The file ")


def test_every_single_bit_error_is_detected_or_harmless():
    expected = {"weights": tg.ones(2), "epoch": 3}
    tg.save(expected, file := io.BytesIO())
    for index, bit in itertools.product(range(file.tell()), range(8)):
        content = bytearray(file.getvalue())
        content[index] ^= 1 << bit
        with contextlib.suppress(RuntimeError):
            assert_tensors_close(tg.load(io.BytesIO(content)), expected)


def test_file_from_another_writer_loads_with_any_metadata():
    metadata = {"config": json.dumps({"version": 7, "value": 1}), "format": "np"}
    content = safetensors.numpy.save({"weight": np.ones(2, "float32")}, metadata)
    assert_tensors_close(tg.load(io.BytesIO(content)), {"weight": tg.ones(2)})


def test_killed_process_leaves_old_file(tmp_path):
    tg.save([1], path := tmp_path / "a.pt")
    code = (
        "import os, sys, tinygrad_mlp as tg\n"
        "os.fsync = lambda descriptor: (print(flush=True), input())\n"  # written, not yet renamed
        "tg.save(tg.ones(1000), sys.argv[1])"
    )
    with Popen([sys.executable, "-c", code, path], stdin=PIPE, stdout=PIPE) as process:
        assert process.stdout.readline()
        process.kill()
    assert tg.load(path) == [1]
