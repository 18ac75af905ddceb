"""Time per training step after warm-up, for the models of `bench/models.py`."""

import builtins
from dataclasses import replace
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

lazy import tinygrad_mlp as tg

from ..correctness import LossMismatchError, ReferenceLosses
from ..implementations import Implementation
from ..report import compute_speedup, format_result, format_speedup
from ..runner import Timer
from . import Session
lazy from .. import jax_models

MODELS_PATH = Path(__file__).parents[1] / "models.py"
# Long enough that most of the verified steps of a plain loop are deferred.
VERIFIED_EPOCH_COUNT = 8
COMPARISONS = [("compile", "jax-loop"), ("compile", "torch"), ("eager", "torch")]
RELATIVE_TOLERANCE = 5e-3  # relative to the change in the reference loss


@cache
def load_models(library: str) -> ModuleType:
    """Execute `bench/models.py` so that its imports of `torch` import `library`."""

    def import_module(name: str, *arguments: object) -> ModuleType:
        return __import__(name.replace("torch", library, 1), *arguments)

    spec = spec_from_file_location("models", MODELS_PATH)
    module = module_from_spec(spec)
    module.__builtins__ = vars(builtins) | {"__import__": import_module}
    spec.loader.exec_module(module)
    return module


def list_model_names() -> list[str]:
    return list(load_models("tinygrad_mlp").MODELS)


def compute_reference_losses(library: str, name: str) -> ReferenceLosses:
    train = load_models(library).make_training_function(name)
    return ReferenceLosses(train(1), train(VERIFIED_EPOCH_COUNT - 1))


def make_model_timer(implementation: Implementation, name: str, expected: ReferenceLosses) -> Timer:
    """Return a warmed-up timer. Raise LossMismatchError if model `name` misses `expected`."""
    if implementation.library == "jax":
        models = load_models("tinygrad_mlp")
        train = jax_models.make_training_function(models, name)
        loss = train(VERIFIED_EPOCH_COUNT, is_reproducing=True)
        train(1)  # compiles the loop that draws its own random numbers
    else:
        models = load_models(implementation.library)
        options = {"compile": {"compile_step": tg.compile}, "torch": {"fused": True}}
        train = models.make_training_function(name, **options.get(implementation.name, {}))
        loss = train(VERIFIED_EPOCH_COUNT)
    if not abs(loss - expected.final) <= RELATIVE_TOLERANCE * abs(
        expected.initial - expected.final
    ):
        raise LossMismatchError(
            f"the loss is {loss:.7g}, but the reference is {expected.final:.7g}"
        )
    return Timer(train, implementation.target_seconds, units_per_repeat=models.BATCH_COUNT)


def run_section(session: Session) -> None:
    report, runner = session.report, session.runner
    implementations = [
        replace(entry, target_seconds=0.15)
        for entry in session.filter_implementations("compile", "eager", "jax-loop", "torch")
    ]
    references = [entry for entry in implementations if entry.library != "jax"]
    if not references:
        return
    names = [entry.name for entry in implementations]
    speedups = {pair: {} for pair in COMPARISONS if set(pair) <= set(names)}
    report.start_table(
        "Microseconds per training step of other models (* the peer was fastest on all cores)",
        ["model", *names, *map(" : ".join, speedups)],
    )
    reference = references[-1]  # PyTorch, if it is selected
    worker = runner.get_worker(reference.name, reference.thread_settings[0])
    for name in worker.call(list_model_names):
        expected = worker.call(compute_reference_losses, reference.library, name)
        results = runner.run_benchmark(implementations, make_model_timer, name, expected)
        for pair, ratios in speedups.items():
            ratios[name] = compute_speedup(results, *pair)
        report.write_row(
            name,
            *map(format_result, results.values()),
            *(format_speedup(ratios[name]) for ratios in speedups.values()),
        )
        report.record_results("models", name, results)
    for pair, ratios in speedups.items():
        label = f"{' : '.join(pair)}, other models"
        report.add_geometric_mean(label, list(ratios.values()))
        report.add_minimum(label, ratios, "x")
