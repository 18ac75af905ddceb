"""tinygrad_mlp through each of its interfaces, with default settings."""

from collections.abc import Callable

import tinygrad_mlp as tg

from ..jobs import Job
from . import Trainer
from .torch_style import TrainingSetup


def make_fit_arguments(setup: TrainingSetup) -> dict:
    job = setup.job
    arguments = {"model": setup.model, "loss_fn": setup.loss_fn, "optimizer": setup.optimizer}
    arguments |= {"x": job.data[0], "y": job.data[1], "validation": job.validation}
    batch_size = job.batch_size if job.batch_size < job.row_count else None
    return arguments | {"batch_size": batch_size, "shuffle": job.shuffle, "compile": True}


def build_fit_trainer(job: Job) -> Trainer:
    arguments = make_fit_arguments(setup := TrainingSetup(tg, job))
    return Trainer(
        lambda epochs: tg.fit(**arguments, epochs=epochs, progress=False), setup.get_layers
    )


def build_fit_many_trainer(job: Job, model_count: int) -> Trainer:
    setups = [TrainingSetup(tg, job) for _ in range(model_count)]
    runs = list(map(make_fit_arguments, setups))
    return Trainer(
        lambda epochs: tg.fit_many(runs, epochs=epochs, progress=False), setups[-1].get_layers
    )


def build_compiled_trainer(job: Job) -> Trainer:
    return TrainingSetup(tg, job).build_step_trainer(wrap_step=tg.compile)


def build_eager_trainer(job: Job) -> Trainer:
    return TrainingSetup(tg, job).build_step_trainer()


def build_predictor(job: Job) -> Callable:
    return TrainingSetup(tg, job).build_predictor(tg.compile)
