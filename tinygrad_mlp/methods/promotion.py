"""Converting operands to tensors, and an op's inputs to one dtype."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .. import dtypes
from ..core import Op, TensorBase, thread_state, wrap_array
from ..core.annotations import Tensor
from ..size import Size

NUMBER_TYPES = frozenset((float, int, bool))
_ROW_TYPES = frozenset((list, tuple))


def have_common_dtype(inputs: Sequence[Any], promote: str = "float") -> bool:
    """Whether `inputs` are tensors of one dtype and Python numbers that fit it."""
    common, kinds = None, "f" if promote == "float" else "fib"  # floats, integers and bools
    for operand in inputs:
        if isinstance(operand, TensorBase):
            if common is None:
                common = operand.dtype
            elif common is not operand.dtype:
                return False
        elif type(operand) is float:
            kinds = "f"
        elif type(operand) is int:
            kinds = kinds[:2]
        elif type(operand) is not bool:
            return False
    return common is not None and (common.is_floating_point or common.numpy.kind in kinds)


def promote_operands(inputs: Sequence[Any], promote: str) -> Sequence[Any]:
    """`inputs` in the dtype that `Op.promote` asks for. The usual case is tested first."""
    first, last = inputs[0], inputs[-1]
    if type(first) is float or type(first) is int:
        first, last = last, first
    if len(inputs) < 3 and isinstance(first, TensorBase) and first.dtype.is_floating_point:
        if type(last) is float or type(last) is int:
            return inputs
        if isinstance(last, TensorBase) and last.dtype is first.dtype:
            return inputs
    if have_common_dtype(inputs, promote):
        return inputs
    return promote_inputs(inputs, to_float=promote == "float")


def promote_inputs(inputs: Sequence[Any], to_float: bool = False) -> tuple[Any, ...]:
    """`inputs` in the dtype that PyTorch would compute in."""
    operands = [convert_operand(operand, inputs) for operand in inputs]
    common = dtypes.result_type(*[0.0 if getattr(x, "is_weak_scalar", 0) else x for x in operands])
    if to_float and not common.is_floating_point:
        common = dtypes.get_default_dtype()
    return tuple([x if isinstance(x, (int, float)) else x.to(common) for x in operands])


def convert_operand(value: Any, others: Sequence[Any]) -> Any:
    """`value` as a Tensor or a Python number. An array takes the float dtype of `others`."""
    if isinstance(value, TensorBase):
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, (int, float)):
        return value
    if not isinstance(value, np.ndarray):
        raise TypeError(
            f"A Tensor cannot be combined with a {type(value).__name__}. "
            "Make it a tensor first, with tensor(value)."
        )
    tensor = from_array(value)
    for other in others:
        if isinstance(other, TensorBase) and other.dtype.is_floating_point:
            return tensor.to(other.dtype)
    return tensor


def from_array(array: np.ndarray) -> Tensor:
    """A tensor that shares the memory of a user's `array`."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"Expected a NumPy array, not a {type(array).__name__}. Use tensor().")
    view = array.view(dtypes.get_array_dtype(array).numpy, np.ndarray)
    thread_state.interpreter.on_host_array(view)
    return wrap_array(view)


def make_initial_array(arguments: tuple[Any, ...], dtype: dtypes.dtype) -> np.ndarray:
    """The array of `Tensor(*arguments)`: integers are a shape, and anything else is data."""
    if len(arguments) != 1 or isinstance(arguments[0], (int, np.integer, Size)):
        return np.zeros(Size.of(arguments) or (0,), dtype.numpy)
    return np.array(unwrap_nested(arguments[0]), dtype.numpy)


def unwrap_nested(data: Any) -> Any:
    """Nested lists with arrays in place of tensors. In a list, one element counts as a number."""
    if isinstance(data, TensorBase.tensor_type):
        return data.read_array("a copy into a new tensor")
    if not isinstance(data, (list, tuple)) or has_only_numbers(data):
        return data
    return [unwrap_nested(item.reshape(()) if _is_single_element(item) else item) for item in data]


def has_only_numbers(items: Iterable[Any]) -> bool:
    """Whether `items` are Python numbers, or rows of them."""
    types = set(map(type, items))
    if types <= _ROW_TYPES:
        types = set(map(type, itertools.chain.from_iterable(items)))
    return types <= NUMBER_TYPES


def _is_single_element(item: Any) -> bool:
    return isinstance(item, TensorBase) and item.shape != () and item.shape.numel() == 1


def make_shape_error(error: ValueError, op: Op, arrays: Sequence[Any]) -> Exception:
    """NumPy's `error`, with the name of `op` and the shapes of its inputs."""
    shapes = " and ".join(str(array.shape) for array in arrays if isinstance(array, np.ndarray))
    if "broadcast" in str(error) and op.name != "expand":
        return RuntimeError(
            f"{op.name}: shapes {shapes} do not broadcast. Counting from the last dim, sizes must "
            "be equal or 1. Check for a missing unsqueeze or transpose."
        )
    return RuntimeError(f"{op.name} on {shapes or 'these arguments'}: {error}")
