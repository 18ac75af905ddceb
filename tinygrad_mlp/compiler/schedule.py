"""The records of how a graph's values are split into tiles. `V` is the type of the values."""

from dataclasses import dataclass, field

from .strides import divide_up


@dataclass
class TiledLoop[V]:
    """A loop over the tiles of one axis. Threads share the tiles."""

    length: int
    tile_size: int
    thread_count: int = 1
    tiled_dims: dict[V, int] = field(default_factory=dict)  # the loop's values, in order

    @property
    def tile_count(self) -> int:
        return divide_up(self.length, self.tile_size)


@dataclass
class BatchAxis[V]:
    """The axis along which activations are vectorized and tiled.

    Attributes:
        is_contiguous: whether activations are stored with a stride of 1 along it.
        dims: its index in the iteration shape of each value that has it.
        token_dims: each value's other dims along which a matmul reuses its weights, such as the
            positions of a sequence. They are stored next to the batch, so that kernels merge them.
    """

    size: int = 0
    tile_size: int = 1
    is_contiguous: bool = False
    dims: dict[V, int] = field(default_factory=dict)
    token_dims: dict[V, list[int]] = field(default_factory=dict)

    def get_dim(self, value: V) -> int | None:
        return self.dims.get(value)

    def sort_dims(self, value: V, rank: int) -> list[int]:
        """Return the first `rank` iteration dims of `value` in memory order, outermost first."""
        batch_dim, token_dims = self.dims.get(value), self.token_dims.get(value, ())
        return sorted(
            range(rank),
            key=lambda dim: (dim == batch_dim, dim in token_dims),
            reverse=not self.is_contiguous,
        )
