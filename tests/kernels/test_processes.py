"""The engine under several threads and processes."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim
from tinygrad_mlp.kernels import background, object_cache
from tinygrad_mlp.runtime import executable, hot_code
from tinygrad_mlp.runtime.program_cache import clear_program_cache
from tinygrad_mlp.runtime.specialization import install_sequence
from tinygrad_mlp.runtime.thread_pool import ThreadCountTuner, pool


def train_model(seed, row_count=3000, width=24, batch_size=None):
    with tg.random.use_generator(tg.Generator().manual_seed(seed)):
        model = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, 3))
        x, y, optimizer = (
            tg.randn(row_count, 8),
            tg.randn(row_count, 3),
            optim.Adam(model.parameters()),
        )
        history = tg.fit(model, nn.MSELoss(), optimizer, x, y, epochs=20, batch_size=batch_size)
    assert history.compiled
    return history.train_loss


@pytest.fixture(autouse=True)
def _use_two_threads():
    previous_count = tg.get_num_threads()
    tg.set_num_threads(2)
    yield
    tg.set_num_threads(previous_count)


def test_wide_layers_on_oversubscribed_cores_give_the_bits_of_one_thread(monkeypatch):
    tg.set_num_threads(16)
    shared_run = train_model(0, row_count=70, width=7000)
    monkeypatch.setattr(pool, "run", lambda entry, address, thread_count: entry(address, 0))
    assert train_model(0, row_count=70, width=7000) == shared_run


def test_large_batch_is_bitwise_identical_for_any_thread_count():
    runs = []
    for thread_count in (1, 2, 5):
        tg.set_num_threads(thread_count)
        runs.append(train_model(0, row_count=20_000))
    assert runs[0] == runs[1] == runs[2]


def test_concurrent_training_matches_sequential_training():
    jobs = [(seed, 3000, width, 1000) for seed, width in enumerate([24, 200, 24, 90])]
    with ThreadPoolExecutor(4) as executor:
        concurrent_losses = list(executor.map(lambda job: train_model(*job), jobs))
    assert concurrent_losses == [train_model(*job) for job in jobs]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_trains_after_parent_started_workers():
    expected = train_model(1)
    with multiprocessing.get_context("fork").Pool(1) as process_pool:
        assert process_pool.apply_async(train_model, [1]).get(timeout=60) == expected


def test_set_num_threads_rejects_zero():
    with pytest.raises(ValueError, match="at least 1"):
        tg.set_num_threads(0)


def test_new_topology_compiles_nothing(monkeypatch):
    train_model(0, row_count=340, width=500, batch_size=120)
    monkeypatch.setattr(object_cache, "read_entry", lambda *_: pytest.fail("loaded new code"))
    train_model(0, row_count=333, width=517, batch_size=100)


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_import_loads_no_large_dependency():
    large_dependencies = {
        "numba",
        "llvmlite",
        "sklearn",
        "pandas",
        "matplotlib",
        "tqdm",
        "safetensors",
    }
    loaded = run_python("import sys, tinygrad_mlp; print(*sys.modules)").stdout.split()
    assert large_dependencies.isdisjoint(loaded)


def test_second_process_loads_kernels_from_the_cache():
    code = "import tinygrad_mlp as tg; print(tg.compile(tg.exp)(tg.ones(1)).item())"
    run_python(code)
    second_run = run_python(code)
    assert float(second_run.stdout) == pytest.approx(np.e)
    assert "compiling" not in second_run.stderr


@pytest.mark.parametrize(
    ("serial_seconds", "parallel_seconds"),
    [(1e-4, 6e-5), (1e-4, 1.3e-4), (0.02, 0.002), (0.002, 0.01)],
)
def test_tuner_runs_nearly_all_steps_at_the_faster_thread_count(serial_seconds, parallel_seconds):
    tuner, costs = ThreadCountTuner(2), []
    for _ in range(5000):
        costs.append(serial_seconds if tuner.thread_count == 1 else parallel_seconds)
        tuner.record_timing(costs[-1], 1)
    assert np.mean(costs) < 1.02 * min(serial_seconds, parallel_seconds)


def test_tuner_returns_to_the_workers_soon_after_one_stall():
    tuner, serial_step_count = ThreadCountTuner(16), 0
    for step in range(3000):
        serial_step_count += tuner.thread_count == 1
        tuner.record_timing(1.0 if step == 1000 else 0.01 / tuner.thread_count, 1)
    assert serial_step_count < 20


def test_child_process_specializes_a_long_run_without_changing_it(monkeypatch, tmp_path):
    def train_neuron():
        tg.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid())
        x, y = tg.tensor([[0.0, 1.0], [1.0, 1.0]]), tg.tensor([[1.0], [0.0]])
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        return tg.fit(model, nn.MSELoss(), optimizer, x, y, epochs=500).train_loss

    expected, installed = train_neuron(), []
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(hot_code, "HOT_CYCLES_PER_INSTRUCTION", 0)
    monkeypatch.setattr(hot_code, "SPECIALIZATION_CYCLES", 0)
    monkeypatch.setattr(
        executable, "install_sequence", lambda *args: installed.append(install_sequence(*args))
    )
    clear_program_cache()
    for _ in range(3):  # the child of an earlier test may delay the request
        assert train_neuron() == expected
        while background.is_busy():
            time.sleep(0.01)
    assert installed


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_only_the_parent_kills_its_child_at_exit():
    code = """
import atexit, functools, os, sys, time
atexit.register(lambda: fork_id and print(os.waitstatus_to_exitcode(os.wait()[1])))  # runs last
from tinygrad_mlp.kernels import background
background.start_tasks({"key": functools.partial(time.sleep, 60)}, is_low_priority=False)
if not (fork_id := os.fork()):
    background.wait_for_task("key")
    sys.exit()
os.waitpid(fork_id, 0)
print(background.is_busy())
"""
    assert run_python(code).stdout.split() == ["True", "-9"]


@pytest.mark.parametrize("executable_name", ["application", "python-missing", None])
def test_function_is_compiled_here_if_no_child_does_it(monkeypatch, tmp_path, executable_name):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    if executable_name:
        monkeypatch.setattr(sys, "executable", str(tmp_path / executable_name))
    else:
        monkeypatch.setattr(background, "_CHILD_SOURCE", "raise KeyboardInterrupt")
    llvm_ir = "define i64 @f() { ret i64 42 }"
    function = object_cache.define_function(tmp_path, tuple, [llvm_ir, "f"])
    object_cache.prefetch_functions([function])
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(object_cache.load_function(function))() == 42
