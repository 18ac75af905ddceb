"""Learning rate schedulers. A scheduler only writes hyperparameters in `param_groups`.

Most compute the next rate from the current one, so several on one optimizer compose.
"""

# ruff: noqa: F401
from ...errors import make_missing_name_handler
from .base import LRScheduler, SequentialLR
from .cyclic import CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR
from .decay import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    InverseTimeLR,
    LambdaLR,
    LambdaScheduler,
    LinearLR,
    MultiStepLR,
    ReduceLROnPlateau,
    StepLR,
)

_LRScheduler = LRScheduler  # the name that many PyTorch programs subclass

__getattr__ = make_missing_name_handler(__name__)
