"""`Tensor` and PyTorch's methods, by subject."""

# ruff: noqa: F401
from ..size import Size
from . import anomaly
from .backward_api import clear_grads, collect_leaves, make_seeds
from .grad_mode import composite
from .manipulation import broadcast_tensors
from .promotion import from_array, make_initial_array, unwrap_nested
from .tensor import TENSOR_FIELDS, HookHandle, LazyGradient, Tensor
from .unsupported import UnsupportedAttribute
from .versioned_dict import VersionedDefaultDict, VersionedDict
from .views import cat, stack
