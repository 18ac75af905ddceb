"""`Variable`, which older PyTorch programs wrap around their tensors."""

from typing import Any

from ..methods.tensor import Tensor


class _VariableMeta(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_VariableMeta):
    """Returns a leaf that shares the memory of `data`. As in PyTorch, `volatile` has no effect."""

    def __new__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Any:
        if not isinstance(data, Tensor):
            raise TypeError(f"Variable takes a Tensor, not a {type(data).__name__}. Use tensor().")
        return data.detach().requires_grad_(requires_grad)
