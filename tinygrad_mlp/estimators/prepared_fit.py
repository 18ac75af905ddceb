"""The part of an MLP's `fit` that is the same for all hidden layer sizes."""

import copy
from collections.abc import Callable
from typing import Any

from ..training import History
from .losses import BatchLoss
from .mlp_base import BaseMLP


def supports_fit_many(estimator: Any) -> bool:
    """Whether `estimator.fit` is an MLP's own, and trains with `tinygrad_mlp.fit`."""
    return type(estimator).fit is BaseMLP.fit and estimator.solver not in ("lbfgs", "lm")


class PreparedFit:
    """`X`, `y` and `sample_weight`, validated and scaled once for the unfitted `estimator`.

    It takes ownership of `estimator`. A linear model and one with hidden layers scale their inputs
    differently, so they cannot share a PreparedFit.
    """

    def __init__(self, estimator: BaseMLP, X: Any, y: Any, sample_weight: Any = None) -> None:
        self._estimator, self._data = estimator, estimator._prepare_fit(X, y, sample_weight)

    def create_run(
        self, hidden_layer_sizes: Any
    ) -> tuple[dict[str, Any], Callable[[History], BaseMLP]]:
        """Return a run for `fit_many`, and a function from its History to the fitted estimator.

        That estimator equals the result of `fit` with `hidden_layer_sizes`.
        """
        source, data = self._estimator, self._data
        model = copy.copy(source)
        model.hidden_layer_sizes = hidden_layer_sizes
        model._prepare_network(data.samples.x, reset=True, seed=source._solver.seed)
        solver, network = model._solver, model.module_
        network.inputs, network.outputs = source.module_.inputs, source.module_.outputs
        solver.total_weight, model._statistics = source._solver.total_weight, source._statistics
        model._zero_constant_column_weights(data.samples.x)
        run = solver.build_fit_arguments(model, network, BatchLoss(model._get_loss()), data)
        return run | {"seed": solver.generator}, lambda history: model._record_history(
            history, data
        )
