from ..methods.tensor import Tensor as Tensor
