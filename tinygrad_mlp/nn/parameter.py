"""Trainable tensors."""

from ..autograd import Tensor


class Parameter(Tensor):
    """A leaf tensor that is registered as a parameter when assigned to a Module's attribute.

    It shares the memory of `data`. `requires_grad=False` freezes it.

    >>> import tinygrad_mlp as tg
    >>> Parameter(tg.ones(2))
    Parameter containing:
    tensor([1., 1.], requires_grad=True)
    """

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        data = Tensor() if data is None else data
        if not isinstance(data, Tensor):
            raise TypeError(f"Parameter takes a Tensor, not a {type(data).__name__}. Use tensor().")
        self.set_array(data.array, data.array_storage)
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"
