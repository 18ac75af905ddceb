"""Optimizers and learning-rate schedulers. An optimizer is one rule for one parameter."""

# ruff: noqa: F401
from ..errors import make_missing_name_handler
from . import lr_scheduler, swa_utils
from .adam_variants import Adamax, NAdam, RAdam
from .adaptive import Adadelta, Adagrad, Adam, AdamW, RMSprop
from .descent import SGD, NormalizedGD
from .lbfgs import LBFGS
from .levenberg_marquardt import LevenbergMarquardt
from .muon import Muon
from .optimizer import Optimizer
from .rprop import Rprop

__getattr__ = make_missing_name_handler(__name__)
