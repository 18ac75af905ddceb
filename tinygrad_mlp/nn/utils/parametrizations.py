"""Weights that are computed from other parameters whenever they are read."""

import functools
from operator import attrgetter
from typing import Any

from ...autograd import Tensor, no_grad
from ...errors import make_missing_name_handler
from ..functional import normalize
from ..module import Module
from ..parameter import Parameter


class WeightNorm:
    def __init__(self, paths: list[str], dim: int | None) -> None:
        self.paths, self.dim = paths, dim

    def compute_norm(self, weight: Tensor) -> Tensor:
        if self.dim is None or self.dim == -1:  # as in PyTorch, -1 means the whole tensor
            return weight.norm()
        others = [d for d in range(weight.ndim) if d != self.dim % weight.ndim]
        return weight.norm(2, others, keepdim=True) if others else weight.abs()

    def compute_weight(self, module: Module) -> Tensor:
        magnitude, direction = attrgetter(*self.paths)(module)
        return direction * (magnitude / self.compute_norm(direction))


class SpectralNorm:
    def __init__(self, paths: list[str], dim: int, count: int, eps: float, is_legacy: bool) -> None:
        self.paths, self.dim, self.count, self.eps = paths, dim, count, eps
        self.is_legacy = is_legacy  # then it iterates at each call, and updates v first

    def get_tensors(self, module: Module) -> tuple[Tensor, ...]:
        weight, u, v = attrgetter(*self.paths)(module)
        others = (d for d in range(weight.ndim) if d != self.dim % weight.ndim)
        return weight, weight.permute(self.dim, *others).flatten(1), u, v

    @no_grad()
    def iterate(self, module: Module, count: int) -> None:
        _, matrix, u, v = self.get_tensors(module)
        updates = [(u, matrix, v), (v, matrix.T, u)][:: -1 if self.is_legacy else 1]
        for target, operator, source in updates * count:
            target.copy_(normalize(operator @ source, dim=0, eps=self.eps))

    def iterate_if_training(self, module: Module, args: object = None) -> None:
        self.iterate(module, self.count * module.training)

    def compute_weight(self, module: Module) -> Tensor:
        if not self.is_legacy:
            self.iterate_if_training(module)
        weight, matrix, u, v = self.get_tensors(module)
        return weight / u.clone().dot(matrix @ v.clone())


@functools.cache
def make_parametrized_class(base: type, name: str) -> type:
    """A subclass of `base` in which `name` is a property, and whose instances can be pickled."""
    reduce = lambda self, protocol: (_create_instance, (base, name), vars(self))  # noqa: E731
    getter = property(lambda self: getattr(self, f"_{name}_formula").compute_weight(self))
    return type(base.__name__, (base,), {name: getter, "__reduce_ex__": reduce})


def _create_instance(base: type, name: str) -> Any:
    return object.__new__(make_parametrized_class(base, name))


def _replace_parameter(module: Module, name: str, formula: Any, tensors: list[Tensor]) -> None:
    """Replace parameter `name` by `formula`, and register `tensors` at its dotted `paths`."""
    delattr(module, name)
    for path, tensor in zip(formula.paths, tensors):
        owner, (*parents, attribute) = module, path.split(".")
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, Module())
            owner = getattr(owner, parent)
        is_parameter = isinstance(tensor, Parameter)
        (owner.register_parameter if is_parameter else owner.register_buffer)(attribute, tensor)  # type: ignore[arg-type]
    setattr(module, f"_{name}_formula", formula)
    module.__class__ = make_parametrized_class(module.__class__, name)  # type: ignore[arg-type]


def weight_norm[M: Module](
    module: M, name: str = "weight", dim: int | None = 0, *, _is_legacy: bool = False
) -> M:
    """Learn parameter `name` of `module` as a direction and, for each index of `dim`, a norm."""
    weight, prefix = getattr(module, name).detach(), f"parametrizations.{name}.original"
    paths = [f"{name}_g", f"{name}_v"] if _is_legacy else [f"{prefix}0", f"{prefix}1"]
    formula = WeightNorm(paths, dim)
    tensors: list[Tensor] = [Parameter(formula.compute_norm(weight)), Parameter(weight)]
    _replace_parameter(module, name, formula, tensors)
    return module


def spectral_norm[M: Module](
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
    *,
    _is_legacy: bool = False,
) -> M:
    """Divide parameter `name` of `module`, whose outputs are along `dim`, by its spectral norm.

    Each call in training mode refines the estimate of that norm by `n_power_iterations`.
    """
    weight, prefix = getattr(module, name), f"parametrizations.{name}"
    if n_power_iterations < 1 or weight.ndim < 2:
        raise ValueError("spectral_norm needs n_power_iterations >= 1, and a weight of 2+ dims.")
    paths = [f"{prefix}.original", f"{prefix}.0._u", f"{prefix}.0._v"]
    paths = [f"{name}_orig", f"{name}_u", f"{name}_v"] if _is_legacy else paths
    formula = SpectralNorm(paths, dim or 0, n_power_iterations, eps, _is_legacy)
    sizes = weight.size(dim or 0), weight.numel() // weight.size(dim or 0)
    vectors = [normalize(weight.new_empty(size).normal_(), dim=0, eps=eps) for size in sizes]
    _replace_parameter(module, name, formula, [weight, *vectors])
    if _is_legacy:
        module.register_forward_pre_hook(formula.iterate_if_training)
    else:  # PyTorch starts with 15 iterations, and then reads the weight to check its shape
        formula.iterate(module, 15 + n_power_iterations)
    return module


__getattr__ = make_missing_name_handler(__name__)
