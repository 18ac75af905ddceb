"""PyTorch, eager and with the model and the loss under `torch.compile`."""

from collections.abc import Callable
from functools import partial

import torch

from ..jobs import Job
from . import Trainer
from .torch_style import TrainingSetup


def build_setup(job: Job) -> TrainingSetup:
    fastest_options = {"foreach": True} if job.optimizer == "rprop" else {"fused": True}
    return TrainingSetup(torch, job, **fastest_options)


def build_eager_trainer(job: Job) -> Trainer:
    return build_setup(job).build_step_trainer()


def build_compiled_trainer(job: Job) -> Trainer:
    torch.compiler.reset()  # otherwise earlier jobs exhaust the recompilation limit
    return build_setup(job).build_step_trainer(wrap_loss=partial(torch.compile, dynamic=False))


def build_predictor(job: Job) -> Callable:
    return build_setup(job).build_predictor()
