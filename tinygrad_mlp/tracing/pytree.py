"""Flattens trees of tuples, lists and dicts into a hashable specification, and rebuilds them."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..autograd import Tensor
from ..errors import get_user_source_location, make_trace_error
from ..methods import Size

# (container type, dict keys or None, child specifications), or (LEAF, None, the leaf's description)
type TreeSpec = tuple[Any, Any, Any]

LEAF = sentinel("LEAF")
_IMMUTABLE_TYPES = {bool, int, float, complex, str, bytes, type(None), range}


def is_immutable(value: Any) -> bool:
    """Return whether `value` is a scalar that equality identifies. A subclass may have state."""
    cls = type(value)
    return cls in _IMMUTABLE_TYPES or (
        issubclass(cls, (np.generic, np.dtype)) and cls is not np.void
    )


def flatten_tree(tree: Any, describe_leaf: Callable[[Any], Any]) -> TreeSpec:
    """Return the specification of `tree`, with `describe_leaf(leaf)` for each leaf."""
    cls = type(tree)
    if (
        cls is tuple
        or cls is list
        or cls is Size
        or (isinstance(tree, tuple) and hasattr(cls, "_make"))
    ):
        return cls, None, tuple([flatten_tree(child, describe_leaf) for child in tree])
    if cls is dict or cls is OrderedDict or cls is frozendict:
        children = tuple([flatten_tree(child, describe_leaf) for child in tree.values()])
        return cls, tuple(tree), children
    return LEAF, None, describe_leaf(tree)


def unflatten_tree(tree_spec: TreeSpec, make_leaf: Callable[[Any], Any]) -> Any:
    """Build the tree of `tree_spec`, with `make_leaf(description)` for each leaf."""
    cls, keys, child_specs = tree_spec
    if cls is LEAF:
        return make_leaf(child_specs)
    children = [unflatten_tree(child_spec, make_leaf) for child_spec in child_specs]
    if keys is not None:
        return cls(zip(keys, children))
    return children if cls is list else tuple.__new__(cls, children)


def flatten_result(result: Any, tensors: list[Tensor]) -> TreeSpec:
    """Return the specification of a traced function's `result`, and append its `tensors`."""

    def describe_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            if leaf.is_weak_scalar:
                leaf.read_array("returning a float")
            tensors.append(leaf)
            return LEAF
        if is_immutable(leaf) or isinstance(leaf, int | float | str):
            return leaf
        raise make_trace_error(
            get_user_source_location(),
            f"the step returns a {type(leaf).__name__}, which a replay cannot construct.",
            "Return tensors, alone or in tuples, lists and dicts.",
        )

    return flatten_tree(result, describe_leaf)


def unflatten_result(tree_spec: TreeSpec, tensors: Iterator[Tensor]) -> Any:
    return unflatten_tree(tree_spec, lambda leaf: next(tensors) if leaf is LEAF else leaf)
