"""`torch.utils.tensorboard`, on tensorboardX."""

import os
import warnings
from typing import Any, Self

lazy import tensorboardX

from ...autograd import Tensor
from ...errors import require_module


class SummaryWriter:
    """Writes event files to `log_dir`. Other arguments and methods are those of tensorboardX."""

    def __init__(
        self, log_dir: str | os.PathLike[str] | None = None, *args: Any, **kwargs: Any
    ) -> None:
        require_module("tensorboardX", "tensorboard")
        self._writer = tensorboardX.SummaryWriter(log_dir and os.fspath(log_dir), *args, **kwargs)
        self.log_dir = self._writer.logdir

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(object.__getattribute__(self, "_writer"), name)
        if not callable(attribute):
            return attribute
        return lambda *args, **kwargs: attribute(*map(_to_numpy, args), **_to_numpy(kwargs))

    def get_logdir(self) -> str:
        return self.log_dir

    def add_graph(self, *args: Any, **kwargs: Any) -> None:
        warnings.warn("add_graph writes nothing, since it needs TorchScript.", stacklevel=2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _to_numpy(value: Any) -> Any:
    """Convert the tensors in `value`, which tensorboardX does not recognize."""
    if isinstance(value, dict):
        return {key: _to_numpy(item) for key, item in value.items()}
    if isinstance(value, Tensor):
        return value.read_array("SummaryWriter").copy() if value.ndim else value.item()
    return value
