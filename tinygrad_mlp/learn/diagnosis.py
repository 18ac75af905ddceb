"""Explaining a wrong gradient, by finding the mistake that reproduces it."""

import numpy as np

from ..autograd import enable_grad, no_grad
from ..core import Edge, run_backward, wrap_array
from ..core.engine import find_required_edges
from .backward_steps import ExpressionTracer, collect_nodes, observe_backward
from .mistakes import MistakeSimulator
from .model_trace import Objective, ReferencePass, is_close
from .names import get_module_paths

MIN_FITTED_SIZE = 4  # elements; some factor fits a smaller gradient by chance


def diagnose_gradient(
    actual: np.ndarray,
    name: str,
    objective: Objective,
    reference: ReferencePass,
    final_params: dict[str, np.ndarray],
) -> str:
    """Describe the likely mistake behind `actual`, the first wrong gradient, of parameter `name`.

    `final_params` are the learner's arrays after the call, which may have updated them.
    """
    expected, scale = reference.gradients[name], reference.estimate_scale(name)
    parameter = objective.trainable[name]

    def fit_factor(scaled: np.ndarray, base: np.ndarray) -> float:
        """Return the number that turns `base` into `scaled`, or 0 if there is none."""
        factor = float(np.vdot(scaled, base) / (np.vdot(base, base) or np.inf))
        is_match = factor and is_close(scaled / factor, base, scale)
        return (
            factor if is_match and is_close(factor * base, scaled.astype(base.dtype), scale) else 0
        )

    if not np.isfinite(actual).all():
        return "a NaN or an infinity. Look for a log of 0, a division by 0 or an overflow in exp."
    for other, gradient in reference.gradients.items():
        if gradient.any() and is_close(actual, gradient, 0):
            return f"the wrong key or variable. This is the gradient of {other}."
    if is_close(actual.T, expected, scale) or (
        actual.ndim == 2 and actual.T.shape == expected.shape != actual.shape
    ):
        return "a transpose. A gradient has its parameter's layout, which is (outputs, inputs)."
    if actual.shape != expected.shape:
        return _describe_shape(actual.shape, expected.shape, objective.row_count)
    if not actual.any():
        return "a gradient of zeros. It was never filled in, or was rounded in an integer array."
    if is_close(-actual, expected, scale):
        return "a sign. Return the gradient, not the step, and check the order in output - target."
    is_large, factor = expected.size >= MIN_FITTED_SIZE, fit_factor(actual, expected)
    fallback = _describe_factor(factor, objective) if factor else ""
    if factor and "constant" not in fallback:
        return fallback
    if is_large and not factor and fit_factor(actual - parameter.array, expected):
        return "an update. This is the parameter after a step: return the gradient itself."
    if is_large and not factor and fit_factor(actual - expected, parameter.array):
        return "weight decay. A multiple of the parameter is added or missing, unlike in the loss."

    with ExpressionTracer(), enable_grad():  # the tracer undoes the side effects of this pass
        loss = objective.compute_loss(objective.make_batch())
        nodes, order = collect_nodes(loss)[1], list(reference.gradients)
        # The mistake is on a path to this parameter, and on none to those that are right.
        correct: set[Edge] = {objective.trainable[other] for other in order[: order.index(name)]}
        suspects = find_required_edges({parameter}, nodes) - find_required_edges(correct, nodes)
        simulator = MistakeSimulator(observe_backward(loss)[0], get_module_paths([objective.model]))
        simulator.add_parameters(objective.parameters, final_params)
        with no_grad():
            for description, edge, change in simulator.simulate_mistakes(suspects):
                # The backward pass is linear, so it is enough to propagate the change.
                seed = wrap_array(np.asarray(change, edge.dtype.numpy))
                effect = run_backward([(edge, seed)], {parameter}, True).get(parameter)
                if effect is None or not np.isfinite(wrong := expected + effect.array).all():
                    continue
                if is_close(actual, wrong, scale):
                    return description
                if is_large and not fallback and (factor := fit_factor(actual, wrong)):
                    fallback = f"{description} Besides that, {_describe_factor(factor, objective)}"
    return fallback or (
        "none of the usual ones. The gradients nearer the output are right, so compare your lines "
        f"for {', '.join(simulator.list_layers(suspects))} with learn.backprop_source."
    )


def _describe_shape(actual: tuple[int, ...], expected: tuple[int, ...], row_count: int) -> str:
    if actual[:1] == (row_count,) and row_count > 1:
        if actual[-len(expected) :] == expected:
            return "a missing sum over the rows. What was broadcast forward is summed backward."
        if len(expected) == 1:
            return "a sum over the wrong axis. Sum over the rows, axis 0, to leave one per unit."
    if not actual:
        return "a sum over all axes. Sum over the rows only, to leave one number per element."
    return f"the shape. A gradient has the shape of its parameter, {expected}."


def _describe_factor(factor: float, objective: Objective) -> str:
    row_count, size = objective.row_count, abs(factor)
    element_count = objective.targets[0].size if objective.targets else row_count
    large, small = f"It is {size:.4g} times too large", f"It is {1 / size:.4g} times too small"
    mean = f"the loss is a mean over n = {row_count} rows"
    mean += f" of {element_count // row_count} outputs each" if element_count > row_count else ""
    counts = row_count, element_count
    known_factors = [
        *((count, f"a missing 1/n. {large}, and {mean}.") for count in counts),
        *((1 / count, f"a 1/n too many. {small}: divide only once.") for count in counts),
        (0.5, "a missing 2. The derivative of error ** 2 is 2 * error."),
        (element_count / row_count, f"a missing 1/n for the outputs. {large}, and {mean}."),
        *((count / 2, f"a missing 1/n and a missing 2. {large}.") for count in counts),
        (size, f"a constant factor. {large if size > 1 else small}."),
    ]
    description = next(text for value, text in known_factors if np.isclose(size, value, rtol=1e-3))
    return description if factor > 0 else f"a sign, and {description}"
