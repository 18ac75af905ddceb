"""PyTorch's `torch.autograd`. The mechanism is in `core`."""

from ..core import apply
from ..errors import make_missing_name_handler
from ..methods import Size, Tensor
from ..methods.anomaly import detect_anomaly, is_anomaly_enabled, set_detect_anomaly
from ..methods.backward_api import backward
from ..methods.grad_mode import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
)
from . import functional
from .checking import GradcheckError, gradcheck, gradgradcheck
from .function import Function
from .gradients import grad
from .variable import Variable

__all__ = [
    "Function",
    "GradcheckError",
    "Size",
    "Tensor",
    "Variable",
    "apply",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "functional",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "inference_mode",
    "is_anomaly_enabled",
    "is_grad_enabled",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]


__getattr__ = make_missing_name_handler(__name__)
