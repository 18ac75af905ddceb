"""The transforms. Each flattens tuples, lists and dicts of tensors, and calls `autograd`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..autograd import Tensor
from ..autograd.batching import map_examples
from ..autograd.linearization import Linearization, concatenate_chunks
from ..methods.views import normalize_dim
from ..tracing.pytree import LEAF, TreeSpec, flatten_tree, unflatten_tree

type Function = Callable[..., Any]
type ArgNums = int | tuple[int, ...]


def _flatten(tree: Any) -> tuple[list[Any], TreeSpec]:
    leaves: list[Any] = []
    return leaves, flatten_tree(tree, leaves.append)


def _unflatten(tree_spec: TreeSpec, leaves: Iterable[Any]) -> Any:
    iterator = iter(leaves)
    return unflatten_tree(tree_spec, lambda _: next(iterator))


def _flatten_like(tree: Any, tree_spec: TreeSpec, name: str, is_prefix: bool = False) -> list[Any]:
    """A leaf of `tree` for each leaf of `tree_spec`. If `is_prefix`, one may cover a subtree."""
    cls, keys, children = tree_spec
    if not isinstance(tree, tuple | list | dict | frozendict):
        if cls is LEAF or is_prefix:
            return [tree] * len(_flatten(unflatten_tree(tree_spec, lambda _: 0))[0])
    elif cls is not LEAF and len(tree) == len(children):
        is_mapping = not isinstance(tree, tuple | list)
        if set(tree) == set(keys) if is_mapping and keys is not None else not (is_mapping or keys):
            pairs = zip(tree if keys is None else [tree[key] for key in keys], children)
            return [x for child, spec in pairs for x in _flatten_like(child, spec, name, is_prefix)]
    expected = unflatten_tree(tree_spec, lambda _: "*")
    raise ValueError(f"The structure of {name} does not match {expected!r}.")


def _check_chunk_size(chunk_size: int | None) -> None:
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be a positive integer or None, not {chunk_size}.")


def vmap(
    func: Function,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Function:
    """Turn `func`, a function of one example, into a function of a batch. It calls `func` once.

    >>> import tinygrad_mlp as tg
    >>> vmap(tg.dot, in_dims=(0, None))(tg.tensor([[1, 2], [3, 4]]), tg.tensor([10, 1]))
    tensor([12, 34])

    Args:
        in_dims: the batch dim of each positional argument, or None if all examples share it.
        out_dims: where the batch dim goes in each output.
        randomness: whether a random draw is an "error", the "same" for all examples or "different".
        chunk_size: compute this many examples at a time, to limit memory.
    """
    if randomness not in ("error", "same", "different"):
        raise RuntimeError(f"randomness is 'error', 'same' or 'different', not {randomness!r}.")
    if randomness == "same" and chunk_size is not None:
        raise ValueError("randomness='same' needs all examples at once. Omit chunk_size.")
    _check_chunk_size(chunk_size)

    def call_batched(*args: Any, **kwargs: Any) -> Any:
        leaves, input_spec = _flatten(args)
        dims = _flatten_like(in_dims, input_spec, "in_dims", is_prefix=True)
        leaves = [x if dim is None else _move_batch_dim(x, dim) for x, dim in zip(leaves, dims)]
        is_batched = [dim is not None for dim in dims]
        sizes = sorted({len(x) for x, flag in zip(leaves, is_batched) if flag})
        if len(sizes) != 1:
            raise ValueError(f"vmap needs inputs of one batch size, and in_dims selects {sizes}.")
        output_spec: Any = None

        def call_flat(*examples: Any) -> list[Any]:
            nonlocal output_spec
            outputs, output_spec = _flatten(func(*_unflatten(input_spec, examples), **kwargs))
            if others := [type(x).__name__ for x in outputs if not isinstance(x, Tensor)]:
                raise ValueError(f"The function of vmap must return tensors, not a {others[0]}.")
            return outputs

        chunks = [leaves]
        if chunk_size is not None and chunk_size < sizes[0]:
            chunks = [
                [
                    x[start : start + chunk_size] if flag else x
                    for x, flag in zip(leaves, is_batched)
                ]
                for start in range(0, sizes[0], chunk_size)
            ]
        results = [map_examples(call_flat, chunk, is_batched, randomness) for chunk in chunks]
        is_single = output_spec[0] is LEAF and isinstance(out_dims, tuple) and len(out_dims) == 1
        dims = _flatten_like(out_dims[0] if is_single else out_dims, output_spec, "out_dims", True)
        return _unflatten(output_spec, map(_restore_batch_dim, concatenate_chunks(results), dims))

    return call_batched


def _move_batch_dim(tensor: Any, dim: int) -> Tensor:
    if not (isinstance(tensor, Tensor) and -tensor.ndim <= dim < tensor.ndim):
        kind = f"{tensor.ndim}-d tensor" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ValueError(
            f"vmap cannot map over dim {dim} of a {kind}. Set its entry of in_dims to None."
        )
    dim %= tensor.ndim
    return tensor.permute(dim, *(d for d in range(tensor.ndim) if d != dim)) if dim else tensor


def _restore_batch_dim(batch: Tensor, dim: int | None) -> Tensor:
    if dim is None and len(batch) > 1 and batch.stride(0):
        raise ValueError("out_dims is None for an output that differs between examples.")
    if not dim:
        return batch[0] if dim is None else batch
    dim = normalize_dim(dim, batch.ndim)
    return batch.permute(*range(1, dim + 1), 0, *range(dim + 1, batch.ndim))


class _TreeLinearization(Linearization):
    """The linearization of `func(*args, **kwargs)` in the arguments at `argnums`."""

    def __init__(
        self, func: Function, args: Sequence[Any], kwargs: Any, argnums: ArgNums, has_aux: bool
    ) -> None:
        indices = [argnums] if isinstance(argnums, int) else list(argnums)
        valid_indices = {index % len(args) for index in indices if -len(args) <= index < len(args)}
        if len(valid_indices) != len(indices) or not indices:
            raise RuntimeError(
                f"argnums={argnums} must be distinct indices of {len(args)} positional arguments."
            )
        selected = tuple(args[index] for index in indices)
        leaves, self.input_spec = _flatten(selected[0] if isinstance(argnums, int) else selected)
        self._aux: list[Any] = []

        def call_flat(*variables: Tensor) -> list[Tensor]:
            tree = _unflatten(self.input_spec, variables)
            arguments = list(args)
            for index, value in zip(indices, [tree] if isinstance(argnums, int) else tree):
                arguments[index] = value
            result = func(*arguments, **kwargs)
            if has_aux:
                if not (isinstance(result, tuple) and len(result) == 2):
                    raise RuntimeError("With has_aux=True, func must return a pair (output, aux).")
                result, *self._aux = result
            outputs, self.output_spec = _flatten(result)
            return outputs

        super().__init__(call_flat, leaves)

    def get_aux(self) -> tuple[Any, ...]:
        """`(aux,)` if `has_aux`, and otherwise `()`."""
        leaves, tree_spec = _flatten(tuple(self._aux))
        return _unflatten(
            tree_spec,
            [
                x.detach() if isinstance(x, Tensor) and not self.has_outer_graph(x) else x
                for x in leaves
            ],
        )

    def get_output(self) -> Any:
        return _unflatten(self.output_spec, self.outputs)


def grad_and_value(func: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    """As `grad`, but the function returns `(gradient, value)`, or `(gradient, (value, aux))`."""

    def compute_grad_and_value(*args: Any, **kwargs: Any) -> Any:
        linearization = _TreeLinearization(func, args, kwargs, argnums, has_aux)
        value = linearization.get_output()
        if not isinstance(value, Tensor) or value.ndim:
            raise RuntimeError(
                "grad needs a function that returns a 0-d tensor. Reduce the output with .sum(), "
                "use jacrev for a Jacobian, or pass has_aux=True if it returns a pair."
            )
        grads = _unflatten(linearization.input_spec, linearization.compute_vjp(value.new_ones(())))
        return grads, (value, *linearization.get_aux()) if has_aux else value

    return compute_grad_and_value


def grad(func: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    """The function that computes the gradient of the scalar function `func`. No `.grad` changes.

    >>> import tinygrad_mlp as tg
    >>> grad(grad(lambda x: x**3))(tg.tensor(2.0))
    tensor(12.)

    Args:
        argnums: the index of the argument to differentiate, or a tuple of them.
        has_aux: `func` returns `(output, aux)`, and the result is `(gradient, aux)`.
    """

    def compute_grad(*args: Any, **kwargs: Any) -> Any:
        grads, value = grad_and_value(func, argnums, has_aux)(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return compute_grad


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)`, and a function from cotangents to a tuple of gradients for `primals`.

    With `has_aux`, `func` returns `(output, aux)`, and `aux` is a third result.
    """
    linearization = _TreeLinearization(func, primals, {}, tuple(range(len(primals))), has_aux)

    def compute_vjp(cotangents: Any) -> Any:
        vectors = _flatten_like(cotangents, linearization.output_spec, "cotangents")
        return _unflatten(linearization.input_spec, linearization.compute_vjp(*vectors))

    return linearization.get_output(), compute_vjp, *linearization.get_aux()


def jvp(
    func: Function, primals: tuple[Any, ...], tangents: tuple[Any, ...], *, has_aux: bool = False
) -> tuple[Any, ...]:
    """`func(*primals)`, and its derivative in the direction `tangents`. `has_aux` is as in `vjp`.

    >>> import tinygrad_mlp as tg
    >>> jvp(lambda x: x**2, (tg.tensor([1.0, 3.0]),), (tg.ones(2),))
    (tensor([1., 9.]), tensor([2., 6.]))
    """
    if not isinstance(primals, tuple):
        raise RuntimeError(f"primals must be a tuple of arguments, not a {type(primals).__name__}.")
    linearization = _TreeLinearization(func, primals, {}, tuple(range(len(primals))), has_aux)
    vectors = _flatten_like(tangents, linearization.input_spec, "tangents")
    derivative = _unflatten(linearization.output_spec, linearization.make_jvp()(*vectors))
    return linearization.get_output(), derivative, *linearization.get_aux()


def _make_jacobian_function(
    func: Function, argnums: ArgNums, has_aux: bool, is_forward: bool, chunk_size: int | None
) -> Function:
    def compute_jacobian(*args: Any, **kwargs: Any) -> Any:
        linearization = _TreeLinearization(func, args, kwargs, argnums, has_aux)
        rows = linearization.compute_jacobians(is_forward, chunk_size)
        trees = [_unflatten(linearization.input_spec, row) for row in rows]
        jacobian = _unflatten(linearization.output_spec, trees)
        return (jacobian, *linearization.get_aux()) if has_aux else jacobian

    return compute_jacobian


def jacrev(
    func: Function, argnums: ArgNums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """The function that computes the Jacobian of `func` in reverse mode, which suits few outputs.

    `argnums` and `has_aux` are as in `grad`. `chunk_size` limits the rows computed at a time.
    """
    _check_chunk_size(chunk_size)
    return _make_jacobian_function(func, argnums, has_aux, False, chunk_size)


def jacfwd(func: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    """As `jacrev`, with `argnums` and `has_aux`, but in forward mode, which suits few inputs."""
    return _make_jacobian_function(func, argnums, has_aux, True, None)


def hessian(func: Function, argnums: ArgNums = 0) -> Function:
    """The function that computes the second derivatives of `func` in the arguments at `argnums`."""
    return jacrev(jacrev(func, argnums), argnums)
