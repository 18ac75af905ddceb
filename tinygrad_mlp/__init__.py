"""A small, fast autograd framework for dense networks, in PyTorch's style."""

# ruff: noqa: F401, F403
from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from . import (
    accelerator,
    autograd,
    backends,
    cuda,
    distributions,
    func,
    linalg,
    nn,
    onnx,
    optim,
    random,
    special,
    utils,
)
from .autograd import (
    Size,
    Tensor,
    apply,
    enable_grad,
    inference_mode,
    is_anomaly_enabled,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
)
from .backends import mps, set_float32_matmul_precision, use_deterministic_algorithms
from .creation import (
    BoolTensor,
    ByteTensor,
    DoubleTensor,
    FloatTensor,
    IntTensor,
    LongTensor,
    arange,
    as_tensor,
    cartesian_prod,
    empty,
    empty_like,
    eye,
    from_numpy,
    full,
    full_like,
    linspace,
    logspace,
    meshgrid,
    ones,
    ones_like,
    set_default_dtype,
    set_default_tensor_type,
    tensor,
    zeros,
    zeros_like,
)
from .devices import device, get_default_device, set_default_device
from .dtypes import (
    bool,
    dtype,
    finfo,
    float32,
    float64,
    get_default_dtype,
    iinfo,
    int32,
    int64,
    promote_types,
    uint8,
)
from .errors import DivergenceError, TraceError, make_missing_name_error
from .execution import DeferredInterpreter as _DeferredInterpreter
from .execution import compile, explain_deferred_execution, set_deferred_execution
from .func import vmap
from .functions import *
from .linalg import cholesky_solve, matrix_exp, slogdet
from .methods import broadcast_tensors
from .methods.arithmetic import where
from .methods.manipulation import column_stack, hstack, vstack
from .methods.memory import from_dlpack
from .methods.ordering import bucketize, searchsorted
from .methods.printing import set_printoptions
from .methods.products import cdist, einsum
from .ops import Op
from .random import (
    Generator,
    default_generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
)
from .runtime.thread_pool import get_num_threads, set_num_threads
from .sampling import normal, rand, rand_like, randint, randint_like, randn, randn_like, randperm
from .serialization.safetensors_format import load, save
from .training import History, fit, fit_many

__version__ = "0.1.0"

_DeferredInterpreter.set_as_default()

float, double, int, long = float32, float64, int32, int64

row_stack = vstack

newaxis = None
# Every tensor is strided, and its order in memory changes no value.
strided, preserve_format, contiguous_format = (
    f"torch.{name}" for name in ("strided", "preserve_format", "contiguous_format")
)

if not TYPE_CHECKING:  # a type checker would take every name for granted

    def __getattr__(name):
        raise make_missing_name_error(__name__, name)
