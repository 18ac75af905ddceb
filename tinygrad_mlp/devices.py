"""Device identifiers. Tensors are always on the CPU."""

from typing import Any

from .errors import NO_GPU


class device:
    """A device `type` and optional `index`. Any can be constructed, but only "cpu" is usable.

    >>> device("cpu"), str(device("cuda", 0))
    (device(type='cpu'), 'cuda:0')
    """

    def __init__(self, type: str | int | device, index: int | None = None) -> None:
        name = f"cuda:{type}" if isinstance(type, int) else str(type)
        self.type, _, index_text = name.partition(":")
        self.index = int(index_text) if index_text else index

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __enter__(self) -> device:
        check_device(self)
        return self

    def __exit__(self, *exception: object) -> None:
        """The default device is always the CPU, so there is nothing to restore."""


CPU = device("cpu")
Device = device | str | int | None


def check_device(requested: Any) -> None:
    """Raise RuntimeError unless `requested` is the CPU, or None for the default device."""
    if requested is not None and requested is not CPU and device(requested).type != "cpu":
        raise RuntimeError(f"There is no device {str(requested)!r}. {NO_GPU}")


def get_default_device() -> device:
    return CPU


def set_default_device(device: Device) -> None:
    check_device(device)
