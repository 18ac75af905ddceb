"""`fit_many`: several runs of `fit` at once.

All Python runs on the calling thread, so tracing and callbacks need no locks. Each run is a
generator that yields while one of its native calls is on a worker thread.
"""

import contextlib
import inspect
import math
import queue
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
lazy from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from .. import random
from ..nn import Module
from ..optim import Optimizer
from ..runtime.thread_pool import get_num_threads
from ..sampling import randint
from ..utils.data import DataLoader
from .fitting import create_driver, fit, validate_count
from .history import History
from .progress import ProgressBar
lazy from .driver import TrainingRun

ACTIVE_RUNS_PER_THREAD = 2  # a worker has a call queued while the calling thread prepares another


def fit_many(
    runs: Iterable[Mapping[str, Any]],
    *,
    return_exceptions: bool = False,
    on_result: Callable[[int, Any], Any] | None = None,
    thread_count: int | None = None,
    progress: bool | None = None,
    **shared_arguments: Any,
) -> list[Any]:
    """Train several models on parallel threads, and return the `History` of each, in order.

    Each run gives the result of `manual_seed(seed)` followed by `fit` with its arguments.

    >>> from tinygrad_mlp import nn, optim
    >>> runs = []
    >>> for lr in (0.0001, 0.1):
    ...     model = nn.Linear(1, 1)
    ...     runs.append({"model": model, "optimizer": optim.SGD(model.parameters(), lr)})
    >>> slow, fast = fit_many(runs, loss_fn=nn.MSELoss(), x=[[0], [1]], y=[[3], [5]])
    >>> fast.train_loss[-1] < slow.train_loss[-1]
    True

    Args:
        runs: for each model, a mapping of `fit`'s argument names to values. It may also have a
            `seed` for shuffling and dropout: an integer, or a Generator, which the run advances.
            The default seeds are `randint(2**31, (len(runs),))`, drawn only if a run has none. An
            iterator is read as threads become free, and a default seed is drawn as its run is read.
        return_exceptions: return a failed run's exception in place of its History.
        on_result: called with a run's index and its History or exception, when the run ends.
        thread_count: the maximum number of threads, by default `get_num_threads()`.
        progress: show a bar of finished models, as in `fit`.
        shared_arguments: arguments of `fit`, or `seed`, for every run that does not set them.

    Raises:
        ExceptionGroup: of the runs that failed, after all others have finished. Its `results`
            attribute is the list that `return_exceptions=True` returns.
    """
    if thread_count is None:
        thread_count = get_num_threads()
    thread_count = validate_count("thread_count", thread_count, minimum=1)
    arguments: Iterable[dict[str, Any]] = _bind_arguments(runs, shared_arguments)
    run_count = None
    if not isinstance(runs, Iterator):  # an invalid run then raises before any training
        arguments = list(arguments)
        run_count = len(arguments)
        if any(run["seed"] is None for run in arguments):
            for run, seed in zip(arguments, randint(2**31, (run_count,)).tolist()):
                run["seed"] = seed if run["seed"] is None else run["seed"]
    results = _train_all(arguments, run_count, thread_count, on_result, progress)
    errors = [result for result in results if isinstance(result, Exception)]
    if errors and not return_exceptions:
        group = ExceptionGroup(
            f"{len(errors)} of {len(results)} runs failed, and the others were trained. The "
            "`results` attribute of this exception holds each run's History or exception.",
            errors,
        )
        group.results = results  # type: ignore[attr-defined]
        raise group
    return results


def _train_all(
    arguments: Iterable[dict[str, Any]],
    run_count: int | None,
    thread_count: int,
    on_result: Callable[[int, Any], Any] | None,
    progress: bool | None,
) -> list[History | Exception]:
    user_cache: dict[Any, Any] = {}
    free_generators: list[Any] = []  # creating one costs 100 times more than seeding it
    results: dict[int, History | Exception] = {}
    active: dict[int, tuple[TrainingRun, random.Generator, Any]] = {}  # and the seed
    finished_calls: queue.SimpleQueue[tuple[int, Future[float]]] = queue.SimpleQueue()
    executor = ThreadPoolExecutor(thread_count)
    progress_bar = ProgressBar(progress, run_count, "model")

    def train_model(index: int, options: dict[str, Any]) -> TrainingRun:
        try:
            driver = create_driver(**options)
            driver.yields_calls, driver.user_cache = run_count != 1 and thread_count > 1, user_cache
            driver.uses_thread_pool = (run_count or math.inf) < get_num_threads() <= thread_count
            yield from driver.run_training()
        except Exception as error:
            error.add_note(f"Raised by runs[{index}] of fit_many.")
            results[index] = error
        else:
            results[index] = driver.history
            progress_bar.update(len(results), driver.history)

    def resume_run(index: int, finished_call: Any) -> None:
        run, generator, seed = active[index]
        try:
            with random.use_generator(generator):
                call = run.send(finished_call)
        except StopIteration:
            del active[index]
            if generator is not seed:
                free_generators.append(generator)
            if on_result is not None:
                on_result(index, results[index])
        else:
            executor.submit(call).add_done_callback(lambda done: finished_calls.put((index, done)))

    try:
        for index, options in enumerate(arguments):
            generator = seed = options.pop("seed")
            if not isinstance(seed, random.Generator):
                generator = free_generators.pop() if free_generators else random.Generator()
                generator.manual_seed(int(randint(2**31, ())) if seed is None else seed)
            active[index] = train_model(index, options), generator, seed
            resume_run(index, None)
            # The last few runs start early, or they would end alone and leave threads idle.
            is_near_end = (run_count or math.inf) - index <= thread_count
            max_active_count = math.inf if is_near_end else ACTIVE_RUNS_PER_THREAD * thread_count
            while len(active) >= max_active_count or finished_calls.qsize():
                resume_run(*finished_calls.get())
        while active:
            resume_run(*finished_calls.get())
    finally:  # after Ctrl-C, native calls end first, and then each model is left as `fit` leaves it
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(progress_bar.close)
            for run, *_ in active.values():
                cleanup.callback(run.close)
            executor.shutdown(cancel_futures=True)
    return [results[index] for index in range(len(results))]


def _bind_arguments(
    runs: Iterable[Mapping[str, Any]], shared_arguments: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """Yield the `seed` and every argument of `fit` for each run, after checking them."""
    parameters = (signature := inspect.signature(fit)).parameters
    defaults = {name: x.default for name, x in parameters.items() if x.default is not x.empty}
    owners: dict[int, tuple[int, Callable[[], Any]]] = {}  # a run and a reference, by object id
    for index, run in enumerate(runs):
        if not isinstance(run, Mapping):
            raise TypeError(
                f"runs[{index}] is a {type(run).__name__}. Pass a dict of fit's arguments for each "
                'model, such as {"model": model, "optimizer": optimizer}.'
            )
        options = {**defaults, "progress": False, **shared_arguments, **run}
        seed = options.pop("seed", None)
        if not isinstance(seed, int | np.integer | random.Generator | None):
            raise TypeError(
                f"The seed of runs[{index}] must be an integer or a Generator, not {seed!r}."
            )
        try:
            if options.keys() != parameters.keys():
                signature.bind(**options)
        except TypeError as error:
            raise TypeError(f"runs[{index}] is not a valid call of fit: {error}.") from None
        options["seed"] = seed
        for description, state in _iterate_mutable_state(options):
            owner, get_state = owners.get(id(state), (index, None))
            if owner != index and get_state and get_state() is state:
                raise ValueError(
                    f"runs[{owner}] and runs[{index}] share {description}, so their results would "
                    "depend on each other. Create one for each run."
                )
            if state is not None:  # a finished model may be freed, and its id reused
                with contextlib.suppress(TypeError):  # an invalid argument, which `fit` reports
                    owners[id(state)] = index, weakref.ref(state)
        yield options


def _iterate_mutable_state(run: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the objects that training changes, each after its description for an error message."""
    model, optimizer = run["model"], run["optimizer"]
    yield "a scheduler", run["scheduler"]
    if isinstance(run["seed"], random.Generator):
        yield "a Generator as their seed", run["seed"]
    tensors = [*model.parameters(), *model.buffers()] if isinstance(model, Module) else []
    if isinstance(optimizer, Optimizer):
        yield "an optimizer", optimizer
        tensors += [param for group in optimizer.param_groups for param in group["params"]]
    for tensor in tensors:
        yield "a parameter or a buffer of a model", tensor.array_storage
    for loader in (run["x"], run["validation"]):
        if isinstance(loader, DataLoader):
            sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
            yield "a DataLoader's generator", loader.generator
            yield "a sampler's generator", getattr(sampler, "generator", None)
            if loader.persistent_workers:
                yield "a DataLoader with persistent_workers", loader
