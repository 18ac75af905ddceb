"""Valid calls of every primitive op, for the checks that are driven from the list of ops.

`CASES[op]` is a strategy for `(inputs, options)`, to be run as
`apply(op, *as_tensors(inputs), **options)`. Inputs are float64, int64 or bool arrays, in any memory
layout, or Python numbers. They lie inside the op's domain, where it is differentiable.
"""

import math

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tinygrad_mlp as tg
from tinygrad_mlp import ops

sizes = st.integers(1, 4)
DTYPES = [np.dtype(name) for name in ("float64", "float32", "int64", "bool")]


def as_tensors(inputs, requires_grad=False):
    """Arrays as tensors on the same memory. Python numbers stay as they are."""
    return [
        tg.from_numpy(operand).requires_grad_(requires_grad and operand.dtype.kind == "f")
        if isinstance(operand, np.ndarray)
        else operand
        for operand in inputs
    ]


def shapes(min_dims=0, max_dims=3):
    return hnp.array_shapes(min_dims=min_dims, max_dims=max_dims, min_side=1, max_side=3)


def sample_positive(rng, shape):
    """Between 0.1 and 1.9, and away from the discontinuities of floor and round."""
    return rng.integers(0, 4, shape) / 2 + rng.uniform(0.1, 0.4, shape)


def sample_signed(rng, shape):
    return sample_positive(rng, shape) * rng.choice([-1, 1], shape)


def sample_integers(rng, shape):
    return rng.integers(-2, 3, shape)


def sample_with_ties(rng, shape):
    return sample_integers(rng, shape) / 2


def sample_bools(rng, shape):
    return rng.random(shape) < 0.5


@st.composite
def arrays(draw, shape, values=sample_signed, salt=0):
    """An array that is contiguous, or is transposed, stepped and reversed in memory.

    Arrays with different salts have different values, even where hypothesis repeats a seed.
    """
    data = np.array(values(np.random.default_rng([draw(st.integers(0, 2**16)), salt]), shape))
    if not shape or draw(st.booleans()):
        return data
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 2, -1, -2])) for _ in shape]
    memory = np.zeros([shape[d] * abs(steps[d]) for d in order], data.dtype)
    view = memory.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    view[...] = data
    return view


@st.composite
def broadcastable_to(draw, shape):
    trailing = shape[draw(st.integers(0, len(shape))) :]
    return tuple(draw(st.sampled_from([size, size, 1])) for size in trailing)


@st.composite
def elementwise(draw, *samplers, numbers=()):
    """One input from each sampler, all broadcastable. One of `numbers` may be a Python scalar."""
    shape = draw(shapes())
    full = draw(st.integers(0, len(samplers) - 1))
    inputs = [
        draw(arrays(shape if i == full else draw(broadcastable_to(shape)), sampler, salt=i))
        for i, sampler in enumerate(samplers)
    ]
    if (scalar_index := draw(st.sampled_from([None, None, *numbers]))) is not None:
        inputs[scalar_index] = inputs[scalar_index].flat[0].item()
    return inputs, {}


def binary(first=sample_signed, second=sample_signed):
    return elementwise(first, second, numbers=(0, 1))


def weighted_choice(common, *rare):
    return st.sampled_from([common] * 2 * len(rare) + list(rare)).flatmap(lambda chosen: chosen)


@st.composite
def integer_power(draw):
    return [draw(arrays(draw(shapes()))), draw(st.integers(-2, 4))], {}


@st.composite
def copy(draw):
    x = draw(
        arrays(
            draw(shapes()),
            draw(st.sampled_from([sample_signed, sample_signed, sample_integers, sample_bools])),
        )
    )
    return [x], {"dtype": draw(st.sampled_from([DTYPES[0], *DTYPES]))}


@st.composite
def full(draw):
    dtype = draw(st.sampled_from(DTYPES))
    value = draw(st.sampled_from([0, 1, -2.5, 0.1] if dtype.kind == "f" else [0, 1]))
    return [], {"shape": draw(shapes()), "value": value, "dtype": dtype}


@st.composite
def reshape(draw):
    x = draw(arrays(draw(shapes())))
    new = draw(st.permutations([*x.shape, *[1] * draw(st.integers(0, 1))]))
    if new and (merged := draw(st.integers(0, len(new)))):
        new[:merged] = [draw(st.sampled_from([math.prod(new[:merged]), -1]))]
    return [x], {"shape": tuple(new)}


@st.composite
def permute(draw):
    x = draw(arrays(draw(shapes())))
    return [x], {"dims": tuple(draw(st.permutations(range(x.ndim))))}


@st.composite
def expand(draw):
    shape = draw(shapes())
    return [draw(arrays(draw(broadcastable_to(shape))))], {"shape": shape}


@st.composite
def cat(draw):
    shape = draw(shapes(min_dims=1))
    dim = draw(st.integers(0, len(shape) - 1))
    lengths = draw(st.lists(st.integers(1, 2), min_size=1, max_size=3))
    return [draw(arrays((*shape[:dim], n, *shape[dim + 1 :]))) for n in lengths], {"dim": dim}


@st.composite
def keys(draw, shape):
    """Integers, slices, None and one Ellipsis, selecting at least one element."""

    def draw_part(size):
        start = draw(st.integers(-size, size - 1))
        step = draw(st.sampled_from([None, 2, -1]))
        candidates = [slice(start, None, step), slice(None, start % size + 1), slice(None), start]
        return draw(st.sampled_from(candidates))

    key = [draw_part(size) for size in shape]
    start = draw(st.integers(0, len(key)))
    key[start : draw(st.integers(start, len(key)))] = [...]
    if draw(st.booleans()):
        key.insert(draw(st.integers(0, len(key))), None)
    return tuple(key)


@st.composite
def sliced(draw, writes):
    x = draw(arrays(draw(shapes())))
    key = draw(keys(x.shape))
    values = [draw(arrays(draw(broadcastable_to(x[key].shape))))] if writes else []
    return [x, *values], {"key": key}


@st.composite
def select(draw):
    x = draw(arrays(draw(shapes(min_dims=1))))
    return [x, np.array(draw(st.integers(-len(x), len(x) - 1)))], {}


@st.composite
def take(draw):
    """Indices for the leading dims. They broadcast, repeat, and may count from the end."""
    x, index_shape = draw(arrays(draw(shapes(min_dims=1)))), draw(shapes(max_dims=2))
    indices = [
        draw(
            arrays(draw(broadcastable_to(index_shape)), lambda rng, s, n=n: rng.integers(-n, n, s))
        )
        for n in x.shape[: draw(st.integers(1, x.ndim))]
    ]
    return [x, *indices], {}


@st.composite
def scatter_add(draw):
    (x, *indices), _ = draw(take())
    return [draw(arrays(x[tuple(indices)].shape)), *indices], {"shape": x.shape}


@st.composite
def put(draw):
    """No index is written twice, since the order of writes is undefined."""
    x = draw(arrays(draw(shapes(min_dims=1))))
    leading = x.shape[: draw(st.integers(1, x.ndim))]
    flat_indices = draw(st.lists(st.integers(0, math.prod(leading) - 1), min_size=1, unique=True))
    indices = [
        index - size * draw(st.booleans())
        for index, size in zip(np.unravel_index(flat_indices, leading), leading)
    ]
    return [x, draw(arrays(draw(broadcastable_to(x[tuple(indices)].shape)))), *indices], {}


@st.composite
def check_range(draw):
    options = {"low": -2, "high": 2, "ignore": None, "message": "{value} is out of range"}
    sampler = draw(st.sampled_from([sample_signed, sample_signed, sample_integers]))
    if sampler is sample_integers:
        options.update(low=-1, ignore=-2)
    return [draw(arrays(draw(shapes()), sampler))], options


@st.composite
def reduction(draw, samplers):
    x = draw(arrays(draw(shapes()), draw(st.sampled_from(samplers))))
    dims = draw(st.sets(st.integers(0, x.ndim - 1), min_size=1)) if x.ndim else ()
    return [x], {"dims": tuple(sorted(dims)), "keepdim": draw(st.booleans())}


@st.composite
def argmax(draw):
    x = draw(
        arrays(
            draw(shapes()),
            draw(st.sampled_from([sample_signed, sample_with_ties, sample_integers])),
        )
    )
    return [x], {
        "dim": draw(st.sampled_from([*range(x.ndim), None])),
        "keepdim": draw(st.booleans()),
    }


@st.composite
def matmul(draw):
    rows, inner, columns = draw(sizes), draw(sizes), draw(sizes)
    batch = draw(st.sampled_from([(), (), (2,), (2, 2)]))
    return [
        draw(arrays(draw(broadcastable_to(batch)) + matrix))
        for matrix in ((rows, inner), (inner, columns))
    ], {}


@st.composite
def linear(draw):
    rows, inner, outputs = draw(sizes), draw(sizes), draw(sizes)
    return [draw(arrays(shape)) for shape in ((rows, inner), (outputs, inner), (outputs,))], {}


@st.composite
def along_dim(draw, samplers, **options):
    x = draw(arrays(draw(shapes(min_dims=1)), draw(st.sampled_from(samplers))))
    return [x], {"dim": draw(st.integers(0, x.ndim - 1))} | draw(st.fixed_dictionaries(options))


@st.composite
def prod(draw):
    sampler = draw(
        st.sampled_from([sample_signed, sample_with_ties, sample_integers])
    )  # the second has zeros
    return [draw(arrays(draw(shapes(min_dims=1)), sampler))], {}


@st.composite
def diagonal(draw):
    x = draw(arrays(draw(shapes(min_dims=2))))
    first, second = draw(st.permutations(range(x.ndim)))[:2]
    offset = draw(st.integers(1 - x.shape[first], x.shape[second] - 1))
    return [x], {"offset": offset, "dims": (first, second)}


def sample_near_one(rng, shape):
    """A divisor of which no `sample_signed` value is an integer multiple."""
    return rng.uniform(0.99, 1.01, shape) * rng.choice([-1, 1], shape)


def _make_cases():
    def map_ops(names, strategy):
        return {getattr(ops, name): strategy for name in names.split()}

    integer_pairs, masks = (
        binary(sample_integers, sample_integers),
        elementwise(sample_bools, sample_bools),
    )
    return {
        **map_ops("add sub mul", weighted_choice(binary(), integer_pairs)),
        **map_ops("maximum minimum", weighted_choice(binary(), integer_pairs, masks)),
        **map_ops(
            "eq ne lt le",
            weighted_choice(binary(sample_with_ties, sample_with_ties), integer_pairs),
        ),
        **map_ops(
            "neg abs sign relu",
            weighted_choice(elementwise(sample_signed), elementwise(sample_integers)),
        ),
        **map_ops("floor round exp expm1 sin cos tanh sigmoid erf", elementwise(sample_signed)),
        **map_ops("log log1p log2 log10 sqrt", elementwise(sample_positive)),
        **map_ops("asinh lgamma", elementwise(sample_signed)),
        ops.polygamma: elementwise(lambda rng, shape: sample_positive(rng, shape) + 0.2),
        ops.acosh: elementwise(lambda rng, shape: sample_positive(rng, shape) + 1),
        **map_ops(
            "asin acos atan atanh", elementwise(lambda rng, shape: sample_signed(rng, shape) / 2.5)
        ),
        **map_ops("div atan2", binary()),
        **map_ops("floor_divide remainder fmod", binary(sample_signed, sample_near_one)),
        ops.argsort: along_dim(
            [sample_signed, sample_with_ties, sample_integers], descending=st.booleans()
        ),
        ops.argpartition: along_dim([sample_signed], rank=st.sampled_from([0, -1])),
        ops.cumprod: along_dim([sample_signed, sample_with_ties, sample_integers]),
        ops.cumsum: along_dim([sample_signed, sample_signed, sample_integers]),
        ops.bitwise: st.tuples(integer_pairs.map(lambda case: case[0]), st.just({"name": "xor"})),
        ops.prod: prod(),
        ops.diagonal: diagonal(),
        ops.pow: weighted_choice(binary(sample_positive), integer_power()),
        ops.where: elementwise(sample_bools, sample_signed, sample_signed, numbers=(1, 2)),
        ops.copy: copy(),
        ops.full: full(),
        ops.reshape: reshape(),
        ops.permute: permute(),
        ops.expand: expand(),
        ops.cat: cat(),
        ops.slice: sliced(writes=False),
        ops.with_slice: sliced(writes=True),
        ops.take: take(),
        ops.select: select(),
        ops.scatter_add: scatter_add(),
        ops.put: put(),
        ops.check_range: check_range(),
        **map_ops("sum amax", reduction([sample_signed, sample_signed, sample_integers])),
        ops.argmax: argmax(),
        ops.matmul: matmul(),
        ops.linear: linear(),
    }


CASES = _make_cases()
