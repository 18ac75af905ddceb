"""`backprop_source`: the backward pass that autograd derived, as NumPy source."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..nn import Module
from .loss_guards import find_assumptions
from .model_trace import ModelTrace, Objective, ReferencePass, is_close
from .numpy_printer import RenderError
from .source_writer import SourceWriter
from .symbolic import SymbolicInt, guess_formula, make_affine_size

# Small and large row counts to trace. Guessing formulas needs primes unlike any usual constant.
_ROW_COUNTS = (7, 11, 13, 17, 19, 23), (43, 53, 71, 83, 89, 107)
# What a model raises if it does not accept a row count.
_SIZE_ERRORS = RuntimeError, ValueError, IndexError, AssertionError, TypeError


class Source(str):
    """Python source. It is an ordinary string, which a notebook shows as code."""

    def _repr_markdown_(self) -> str:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", self))])
        return f"{fence}python\n{self}{fence}"


def backprop_source(model: Module, loss_fn: Callable[..., Any], x: Any, y: Any) -> Source:
    """Return NumPy source for `backprop(params, x, y)`, which returns the loss and the gradients.

    `params` maps the names of `model.named_parameters()` to arrays, and the gradients come back
    under the same names. The function takes any number of rows. Like a textbook, it leaves out a
    loss's guards (ignored labels, the logarithm of 0) unless this batch triggers them.

    >>> from tinygrad_mlp import nn
    >>> print(backprop_source(nn.Linear(2, 1), nn.MSELoss(), [[1.0, 2.0]], [[3.0]]))
    import numpy as np
    <BLANKLINE>
    <BLANKLINE>
    def backprop(params, x, y):
        W1, b1 = params['weight'], params['bias']
        n = len(x)
    <BLANKLINE>
        # Forward
        z1 = x @ W1.T + b1  # Linear
        error = z1 - y  # MSELoss
        loss = (error ** 2).sum() / n
    <BLANKLINE>
        # Backward: d_v is the gradient of the loss by v
        d_z1 = 2 * error / n  # MSELoss
        d_W1 = d_z1.T @ x  # Linear
        d_b1 = d_z1.sum(axis=0)
        return loss, {'weight': d_W1, 'bias': d_b1}
    <BLANKLINE>

    Args:
        model: the module to differentiate. It is not changed.
        loss_fn: `loss_fn(model(x), y)` returns a scalar tensor.
        x, y: one batch of inputs and targets, as for `fit`.

    Raises:
        ValueError: the model does something that straight-line NumPy cannot, such as branching on
            a value.
    """
    objective = Objective(model, loss_fn, x, y)
    reference = ReferencePass(objective)
    if reference.host_read:
        raise ValueError(
            f"{reference.host_read}, so the source would be correct for this batch only. Use "
            "tensor operations, such as where and clamp."
        )
    try:
        for source in _generate_candidates(objective, reference):
            if _matches_reference(source, objective, reference):
                return Source(source)
    except RenderError as error:
        raise ValueError(
            f"This model cannot be written as NumPy source, because {error}. Write that step with "
            "out-of-place tensor operations, or as an Op whose forward is one NumPy expression."
        ) from None
    raise ValueError(
        "This model cannot be written as NumPy source: some of its work is not done by tensor "
        "operations. Look for NumPy calls on a tensor's memory."
    )


def _generate_candidates(objective: Objective, reference: ReferencePass) -> Iterator[str]:
    """Yield source for any row count, if there is such source, and then for the given one only.

    A size that has lost its formula appears as a constant, so a second row count must give the
    same text. The model may branch on the size, so a distant one must agree too.
    """
    assumptions = find_assumptions(reference.expressions)
    widths = {size for parameter in objective.parameters.values() for size in parameter.shape}
    widths |= {size for array in objective.inputs + objective.targets for size in array.shape[1:]}

    def rank_ambiguity(row_count: int) -> tuple[bool, bool]:
        guesses = (guess_formula(width, make_affine_size(row_count)) for width in widths)
        return row_count in widths, any(isinstance(guess, SymbolicInt) for guess in guesses)

    def trace_general(row_count: int, guesses_formulas: bool) -> ModelTrace:
        size = make_affine_size(row_count)
        return ModelTrace(objective, size, guesses_formulas, bool(assumptions))

    def write_source(trace: ModelTrace) -> str:
        return SourceWriter(objective, trace, is_general=True).write_module(assumptions)

    def is_correct_at(source: str, row_count: int) -> bool:
        try:
            other = ReferencePass(objective, row_count)
        except _SIZE_ERRORS:
            return True
        return _matches_reference(source, objective, other)

    small, large = (sorted(counts, key=rank_ambiguity) for counts in _ROW_COUNTS)
    for *counts, distant_count, guesses in (
        (small[0], large[0], None, False),
        (large[0], large[1], small[0], True),
        (small[0], small[1], large[0], False),  # for a model that limits its row count
    ):
        with contextlib.suppress(*_SIZE_ERRORS):
            first, second = (trace_general(count, guesses) for count in counts)
            source = write_source(first)
            if first.signature == second.signature or source == write_source(second):
                if distant_count is None or is_correct_at(source, distant_count):
                    yield source
    trace = ModelTrace(objective, objective.row_count)
    yield SourceWriter(objective, trace, is_general=False).write_module([])


def _matches_reference(source: str, objective: Objective, reference: ReferencePass) -> bool:
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    if reference.is_random:
        return True
    with np.errstate(all="ignore"):
        _, gradients = namespace["backprop"](*objective.copy_arguments(reference.row_count))
    scale, expected = reference.estimate_scale(), reference.gradients
    return all(is_close(np.asarray(gradients[name]), expected[name], scale) for name in expected)
