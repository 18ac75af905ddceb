"""Cases for optimizers, schedulers, data loaders, higher derivatives and serialization."""

import io
import time
from functools import partial
from typing import Any

from .tensors import Call, Run

OPTIMIZERS: dict[str, Call] = {
    **{
        name: lambda optim, params, name=name: getattr(optim, name)(params, lr=1e-3)
        for name in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Rprop")
    },
    "SGD(momentum)": lambda optim, params: optim.SGD(params, 1e-3, 0.9, weight_decay=1e-4),
}
SCHEDULERS: dict[str, dict[str, Any]] = {
    "StepLR": {"step_size": 10, "gamma": 0.999},
    "MultiStepLR": {"milestones": [30, 80]},
    "ExponentialLR": {"gamma": 0.999},
    "LinearLR": {"total_iters": 10**9},
    "LambdaLR": {"lr_lambda": lambda index: 1 / (1 + index)},
    "CosineAnnealingLR": {"T_max": 100},
    "OneCycleLR": {"max_lr": 0.1, "total_steps": 10**9},
    "ReduceLROnPlateau": {},
}


def _build_network(library: Any, *widths: int) -> Any:
    """Build a three-layer network with a random gradient on each parameter."""
    first, second, third = map(library.nn.Linear, widths, widths[1:], strict=False)
    model = library.nn.Sequential(first, library.nn.Tanh(), second, library.nn.Tanh(), third)
    for param in model.parameters():
        param.grad = library.randn_like(param)
    return model


def make_optimizer_case(factory: Call, library: Any, size: int) -> Run:
    step = factory(library.optim, _build_network(library, 8, size, size, 1).parameters()).step
    end = time.perf_counter() + 0.15
    while time.perf_counter() < end:  # warm up until the step is compiled
        step()
    return step


def make_lbfgs_case(library: Any, size: int) -> Run:
    scales = library.linspace(1, 100, size * size)

    def run() -> None:
        x = library.ones(size * size, requires_grad=True)
        optimizer = library.optim.LBFGS([x], max_iter=5)

        def closure() -> Any:
            optimizer.zero_grad()
            (loss := (x * x * scales).mean()).backward()
            return loss

        optimizer.step(closure)

    return run


def make_scheduler_case(name: str, library: Any, size: int) -> Run:
    """Step scheduler `name` over `size // 16` parameter groups."""
    groups = [{"params": [library.zeros(1, requires_grad=True)]} for _ in range(size // 16)]
    optimizer = library.optim.SGD(groups, 0.1, 0.9)
    step = getattr(library.optim.lr_scheduler, name)(optimizer, **SCHEDULERS[name]).step
    optimizer.step()
    return partial(step, 1.0) if name == "ReduceLROnPlateau" else step


def make_clipping_case(name: str, library: Any, size: int) -> Run:
    return partial(
        getattr(library.nn.utils, name),
        list(_build_network(library, 8, size, size, 1).parameters()),
        1.0,
    )


class RowDataset:
    """A minimal user-defined map-style dataset."""

    def __init__(self, x: Any, y: Any) -> None:
        self.x, self.y = x, y

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        return self.x[row], self.y[row]

    def __len__(self) -> int:
        return len(self.x)


def make_loader_case(make_dataset: Call, library: Any, size: int) -> Run:
    x, y = library.randn(4 * size, size), library.randint(10, (4 * size,))
    loader = library.utils.data.DataLoader(make_dataset(library, x, y), batch_size=32, shuffle=True)
    return lambda: sum(1 for _ in loader)


def make_physics_case(library: Any, size: int) -> Run:
    """Backpropagate a loss that contains a second derivative."""
    model, t = _build_network(library, 1, size, size, 1), library.rand(size, 1, requires_grad=True)

    def run() -> None:
        model.zero_grad()
        (velocity,) = library.autograd.grad((u := model(t)).sum(), t, create_graph=True)
        (acceleration,) = library.autograd.grad(velocity.sum(), t, create_graph=True)
        (acceleration + u).square().mean().backward()

    return run


def make_derivative_case(name: str, output_count: int, library: Any, size: int) -> Run:
    model = _build_network(library, 8, size, size, output_count)
    return partial(getattr(library.autograd.functional, name), model, library.randn(8))


def make_save_case(library: Any, size: int) -> Run:
    state = _build_network(library, 8, size, size, 1).state_dict()
    return lambda: library.save(state, io.BytesIO())


def make_load_case(library: Any, size: int) -> Run:
    library.save(_build_network(library, 8, size, size, 1).state_dict(), file := io.BytesIO())
    return lambda: library.load(io.BytesIO(file.getvalue()))


GROUPS: dict[str, dict[str, Any]] = {
    "optimizers": {
        **{name: partial(make_optimizer_case, factory) for name, factory in OPTIMIZERS.items()},
        **{
            name: partial(make_clipping_case, name)
            for name in ("clip_grad_norm_", "clip_grad_value_")
        },
        "LBFGS": make_lbfgs_case,
    },
    "schedulers": {name: partial(make_scheduler_case, name) for name in SCHEDULERS},
    "loaders": {
        "TensorDataset": partial(
            make_loader_case, lambda library, x, y: library.utils.data.TensorDataset(x, y)
        ),
        "Dataset(tensors)": partial(make_loader_case, lambda library, x, y: RowDataset(x, y)),
        "Dataset(arrays)": partial(
            make_loader_case, lambda library, x, y: RowDataset(x.numpy(), y.tolist())
        ),
    },
    "derivatives": {
        "physics": make_physics_case,
        "jacobian": partial(make_derivative_case, "jacobian", 10),
        "hessian": partial(make_derivative_case, "hessian", 1),
    },
    "files": {"save": make_save_case, "load": make_load_case},
}
