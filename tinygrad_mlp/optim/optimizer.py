"""The optimizer base class, which holds the parameter groups and the per-parameter state."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .. import dtypes
from ..autograd import Tensor, enable_grad, no_grad
from ..core import thread_state, wrap_array
from ..methods import VersionedDefaultDict, VersionedDict, clear_grads

Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Mapping[str, Any]]
Group = dict[str, Any]
State = dict[str, Any]

# Marks a hyperparameter with no default, in optimizers written for PyTorch.
required = sentinel("required")


class Optimizer:
    """Updates `params` from their gradients. `defaults` holds the default hyperparameters.

    A subclass defines `rule` and optionally `init_state`.

    >>> import tinygrad_mlp as tg
    >>> class SignDescent(tg.optim.Optimizer):
    ...     def __init__(self, params, lr):
    ...         super().__init__(params, {"lr": lr})
    ...
    ...     def rule(self, param, grad, state, hyper):
    ...         param -= grad.sign() * hyper["lr"]
    >>> x = tg.tensor(1.0, requires_grad=True)
    >>> (x * x).backward()
    >>> SignDescent([x], lr=0.25).step()
    >>> x.item()
    0.75

    Overriding `step`, as one does in PyTorch, works too.
    """

    reads_lr = True  # whether every step reads `lr`, which a scheduler requires

    def __init__(self, params: Params, defaults: Group) -> None:
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, State] = VersionedDefaultDict()
        self._state_dtypes: dict[Tensor, dtypes.dtype] = {}
        entries = _convert_to_list(params)
        if not entries:
            raise ValueError(
                "The optimizer got an empty parameter list. Pass model.parameters(), and call it "
                "again for each optimizer, since the iterator can be consumed only once."
            )
        for group in entries if isinstance(entries[0], Mapping) else [{"params": entries}]:
            self.add_param_group(group)

    def init_state(self, param: Tensor, group: Group) -> State:
        """Return the initial state tensors of `param`, whose hyperparameters are in `group`."""
        return {}

    def rule(self, param: Tensor, grad: Tensor, state: State, hyper: Group) -> None:
        """Update `param` and `state` in place, with Tensor operations. Do not modify `grad`.

        `hyper` holds the group's hyperparameters and, under "loss", the closure's result. When the
        rule is compiled, its numbers are 0-d tensors, so branch only on whether one is zero.
        """
        raise NotImplementedError(f"{type(self).__name__} must define rule or step.")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. `closure` computes the loss and gradients."""
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        thread_state.interpreter.update_parameters(self, loss)
        return loss

    def apply_rule(self, loss: Any = None) -> None:
        """Call `rule` for each parameter that has a gradient. `loss` is the closure's result."""
        with no_grad():
            for group in self.param_groups:
                hyper = {**group, "loss": loss}
                for param in group["params"]:
                    if (grad := param.grad) is not None and param.requires_grad:
                        state = self._get_state(param)
                        # The state is empty if the user cleared it, or if the layer is lazy.
                        if not state and (initial_state := self.init_state(param, group)):
                            state.update(initial_state)
                        self.rule(param, grad, state, hyper)

    def _get_state(self, param: Tensor) -> State:
        """Return the state of `param`, converted first if the dtype of `param` has changed."""
        state, state_dtype = self.state[param], self._state_dtypes.setdefault(param, param.dtype)
        if state_dtype is not param.dtype:
            for name, value in state.items():
                if name != "step" and getattr(value, "dtype", None) is state_dtype:
                    # Convert with NumPy, so that a trace does not record the conversion.
                    value.data = wrap_array(value.array.astype(param.dtype.numpy))
            self._state_dtypes[param] = param.dtype
        return state

    def sync_state_dtypes(self) -> None:
        """Convert the state of every parameter whose dtype changed after the state was created."""
        for param, state_dtype in list(self._state_dtypes.items()):
            if param.dtype is not state_dtype:
                self._get_state(param)

    @property
    def state_dtypes(self) -> dict[Tensor, dtypes.dtype]:
        """The dtype that each parameter had when its state was last created or converted."""
        return self._state_dtypes

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set the gradient of every parameter to None, or to zeros if not `set_to_none`."""
        for group in self.param_groups:
            clear_grads(group["params"], set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        """Add `param_group`: `{"params": ...}` and any hyperparameters that override defaults."""
        entries = param_group["params"]
        entries = [entries] if isinstance(entries, Tensor) else _convert_to_list(entries)
        tensors = [entry[1] if isinstance(entry, tuple) else entry for entry in entries]
        for param in tensors:
            if not isinstance(param, Tensor):
                raise TypeError(
                    f"An optimizer updates tensors, not a {type(param).__name__}. "
                    "Pass model.parameters()."
                )
            if not param.is_leaf:
                raise ValueError(
                    "An optimizer cannot update a non-leaf tensor, one computed from others. "
                    "Call .detach().requires_grad_() after the arithmetic that made it."
                )
            if param in self._state_dtypes:
                raise ValueError("A parameter is in more than one group. Keep it in only one.")
        params = list(dict.fromkeys(tensors))  # a duplicate is updated once
        group = {**param_group, "params": params}
        group |= {name: value for name, value in self.defaults.items() if name not in group}
        if unset := [name for name, value in group.items() if value is required]:
            raise ValueError(f"This optimizer has no default for {unset[0]}. Pass a value.")
        # A lazy layer's parameters are still empty, and get their state at the first step.
        states = {param: self.init_state(param, group) for param in params if param.numel()}
        self.state.update((param, VersionedDict(state)) for param, state in states.items() if state)
        self._state_dtypes.update((param, param.dtype) for param in params)
        self.param_groups.append(group)

    def state_dict(self) -> dict[str, Any]:
        """Return the state and the groups, with parameters as indices. No tensor is copied."""
        params = [param for group in self.param_groups for param in group["params"]]
        indices = {param: index for index, param in enumerate(params)}
        return {
            "state": {
                indices[p]: dict(self.state[p])
                for p in params
                if _is_state_modified(self.state.get(p))
            },
            "param_groups": [
                _get_hyperparameters(group)
                | {"params": [indices[param] for param in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy `state_dict` into this optimizer. On a mismatch the optimizer is unchanged."""
        saved = copy.deepcopy(state_dict)
        saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
        if saved_sizes != (group_sizes := [len(group["params"]) for group in self.param_groups]):
            raise ValueError(
                f"The state_dict has groups of {saved_sizes} parameters, but this optimizer has "
                f"{group_sizes}. Build the model and the optimizer as they were when saved."
            )
        groups, states = [], {}
        for group, saved_group in zip(self.param_groups, saved["param_groups"]):
            if saved_group.keys() - group.keys():
                _check_missing_keys(self.defaults.keys() - saved_group.keys())
            groups.append(group | saved_group | {"params": group["params"]})
            for param, index in zip(group["params"], saved_group["params"]):
                initial_state = self.init_state(param, groups[-1])
                saved_state = dict(saved["state"].get(index, {}))
                _check_saved_state(initial_state, saved_state, index)
                if saved_state and "step" in initial_state:  # PyTorch's SGD saves no step count
                    saved_state.setdefault("step", 1)
                states[param] = initial_state | saved_state
        for group, hyperparameters in zip(self.param_groups, groups):
            group.update(hyperparameters)
        with no_grad():
            for param, values in states.items():
                state = self._get_state(param)
                for name, value in values.items():
                    current = state.get(name)
                    if isinstance(current, Tensor) and current.shape == _get_shape(value):
                        values[name] = current.copy_(value)
                state.clear()
                state.update(values)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for index, group in enumerate(self.param_groups):
            lines += [""] * bool(index) + [f"Parameter Group {index}"]
            lines += [f"    {name}: {group[name]}" for name in sorted(_get_hyperparameters(group))]
        return "\n".join([*lines, ")"])


def make_zero_state(param: Tensor, *names: str) -> State:
    """Return a state with a zero step count, and zeros like `param` for each of `names`."""
    zeros = {name: param.new_zeros(param.shape) for name in names}
    return {"step": param.new_zeros((), dtype=dtypes.float64), **zeros}


def compute_descent_gradient(param: Tensor, grad: Tensor, hyper: Group) -> Tensor:
    """Return `grad` with the `maximize` and `weight_decay` of `hyper` applied."""
    grad = -grad if hyper["maximize"] else grad
    if hyper["weight_decay"] and not hyper.get("decoupled_weight_decay"):
        return param * hyper["weight_decay"] + grad
    return grad


def check_non_negative(**hyperparameters: Any) -> Group:
    """Return `hyperparameters`, after checking that none is negative or NaN."""
    for name, value in hyperparameters.items():
        if not value >= 0:
            raise ValueError(f"{name} must be zero or more, not {value}.")
    return hyperparameters


def check_betas(betas: tuple[float, float]) -> tuple[float, ...]:
    """Return `betas` as a tuple, after checking that they are two decay factors."""
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers, at least 0 and below 1, not {betas}.")
    return tuple(betas)


def resolve_hints(hints: Group, *names: str) -> Group:
    """Validate `hints`, PyTorch's implementation flags, and fill in the defaults for `names`."""
    if unknown := hints.keys() - set(names):
        raise TypeError(f"This optimizer has no option {min(unknown)!r}. Check its spelling.")
    if hints.get("differentiable"):
        raise ValueError(
            "differentiable=True is not supported. To differentiate through an update, write it "
            "with autograd.grad(create_graph=True)."
        )
    return {
        name: hints.get(name, None if name in ("foreach", "fused") else False) for name in names
    }


def _convert_to_list(params: Any) -> list[Any]:
    if isinstance(params, Tensor | set) or not isinstance(params, Iterable):
        raise TypeError(
            f"An optimizer takes an ordered iterable of tensors, not a {type(params).__name__}. "
            "Pass model.parameters(), or a list."
        )
    return list(params)


def _get_hyperparameters(group: Group) -> Group:
    return {name: value for name, value in group.items() if name != "params"}


def _is_state_modified(state: State | None) -> bool:
    """Return whether `state` is more than initial zeros, which PyTorch's state_dict omits."""
    if not state or "step" not in state:
        return bool(state)
    return any(not isinstance(value, Tensor) or value.array.any() for value in state.values())


def _get_shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def _check_saved_state(initial_state: State, saved_state: State, index: int) -> None:
    for name in initial_state.keys() & saved_state.keys():
        if _get_shape(saved_state[name]) != _get_shape(initial_state[name]):
            raise ValueError(
                f"The saved {name} of parameter {index} has shape {_get_shape(saved_state[name])}, "
                f"not {_get_shape(initial_state[name])}. Build the model as it was when saved."
            )
    if saved_state:
        _check_missing_keys(initial_state.keys() - saved_state.keys() - {"step", "momentum_buffer"})


def _check_missing_keys(missing: set[str]) -> None:
    if missing:
        raise ValueError(
            f"The state_dict has no {', '.join(sorted(missing))}. "
            "It was saved by another kind of optimizer: use the same class."
        )
