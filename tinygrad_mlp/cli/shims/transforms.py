"""`torchvision.transforms`, for grayscale images.

`transform_batch` does the work of `__call__` for a NumPy array of shape (rows, 1, height, width).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import dtypes
from ...autograd import Tensor
from ...core import wrap_array
from ...creation import as_tensor


@dataclass(eq=False)
class Compose:
    """Applies `transforms` in order."""

    transforms: Sequence[Callable[[Any], Any]]

    def __call__(self, image: Any) -> Any:
        for transform in self.transforms:
            image = transform(image)
        return image


@dataclass(eq=False)
class Lambda:
    """Applies the function `lambd`."""

    lambd: Callable[[Any], Any]

    def __call__(self, image: Any) -> Any:
        return self.lambd(image)


@dataclass(eq=False)
class ToImage:
    """Converts a PIL image or an array of shape (height, width[, channels]) to channels first."""

    def __call__(self, image: Any) -> Tensor:
        pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()
        return wrap_array(self.transform_batch(pixels))

    def transform_batch(self, images: np.ndarray) -> np.ndarray:
        return images


class ToTensor(ToImage):
    """Like `ToImage`, and scales bytes to floats in [0, 1]."""

    def transform_batch(self, images: np.ndarray) -> np.ndarray:
        if images.dtype != np.uint8:
            return images
        return np.divide(images, 255, dtype=dtypes.get_default_dtype().numpy)


@dataclass(eq=False)
class ToDtype:
    """Converts to the float `dtype`. With `scale`, bytes are scaled to [0, 1]."""

    dtype: dtypes.dtype
    scale: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in (dtypes.float32, dtypes.float64):
            raise ValueError(f"ToDtype supports float32 and float64, not dtype={self.dtype}.")

    def __call__(self, image: Tensor) -> Tensor:
        return wrap_array(self.transform_batch(image.numpy()))

    def transform_batch(self, images: np.ndarray) -> np.ndarray:
        factor = 1 / 255 if self.scale and images.dtype == np.uint8 else 1
        return np.multiply(images, factor, dtype=self.dtype.numpy)


@dataclass(eq=False)
class Normalize:
    """Computes `(image - mean) / std`, with one `mean` and `std` for each channel."""

    mean: Any
    std: Any
    inplace: bool = False

    def __call__(self, image: Tensor) -> Tensor:
        if not isinstance(image, Tensor):
            raise TypeError(f"Normalize takes a tensor, not {type(image)}. Put ToTensor() first.")
        mean, std = map(as_tensor, self._get_statistics(image.shape, image.dtype.numpy))
        return (image if self.inplace else image.clone()).sub_(mean).div_(std)

    def transform_batch(self, images: np.ndarray) -> np.ndarray:
        mean, std = self._get_statistics(images.shape, images.dtype)
        return np.divide(np.subtract(images, mean, out=images), std, out=images)

    def _get_statistics(self, shape: tuple[int, ...], dtype: np.dtype) -> list[np.ndarray]:
        mean, std = (np.asarray(value, dtype).reshape(-1, 1, 1) for value in (self.mean, self.std))
        if len(shape) < 3 or dtype.kind != "f" or {len(mean), len(std)} - {1, shape[-3]}:
            raise ValueError(
                f"Normalize takes floats of shape (..., channels, height, width) with one mean and "
                f"std per channel, not {dtype} of shape {tuple(shape)} with mean={self.mean}."
            )
        if not std.all():
            raise ValueError(f"Normalize divides by std={self.std}, which must not be zero.")
        return [mean, std]


def split_transform(transform: Any) -> tuple[list[Any], list[Any]]:
    """Return the leading steps of `transform` that have `transform_batch`, and the other steps."""
    steps, count = _list_steps(transform), 0
    for step in steps:
        if type(step) not in ((ToDtype, Normalize) if count else (ToImage, ToTensor)):
            break
        count += 1
    return steps[:count], steps[count:]


def _list_steps(transform: Any) -> list[Any]:
    if type(transform) is Compose:
        return [step for part in transform.transforms for step in _list_steps(part)]
    return [] if transform is None else [transform]
