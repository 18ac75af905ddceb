"""The networks of an MLP ensemble: one member, and the module that averages the members."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .. import nn
from ..autograd import Tensor
from ..creation import from_numpy, ones
from ..methods import cat
from ..nn import functional as F
from .scaling import Rescale


class Architecture(NamedTuple):
    """Everything but the arrays that defines an ensemble's function. It is saved in the state.

    Attributes:
        columns: the indices of the features, in the order in which the members read them: numbers,
            then binary features, then category indices.
        number_count: how many of `columns` are numbers with more than two values.
        cardinalities: the number of categories for each of the last `columns`.
        widths: the widths of the hidden layers and of the output.
        soft_clip_limit: the bound of the scaled features, in interquartile ranges.
    """

    columns: list[int]
    number_count: int
    cardinalities: list[int]
    widths: list[int]
    frequency_count: int = 6
    numeric_embedding_dim: int = 3
    categorical_embedding_dim: int = 8
    soft_clip_limit: float = 6.0

    @property
    def scaled_count(self) -> int:
        """The number of `columns` that are not category indices."""
        return len(self.columns) - len(self.cardinalities)


class Member(nn.Module):
    """Embeddings beside the scaled features, a learned scale for each, and an MLP with SiLU.

    `sigma` is that of the `PeriodicEmbedding`.
    """

    def __init__(self, architecture: Architecture, sigma: float) -> None:
        super().__init__()
        columns, self.number_count, cardinalities, widths, *_ = architecture
        self.scaled_count, self.embeddings = architecture.scaled_count, nn.ModuleDict()
        sources = list(range(self.scaled_count))
        if self.number_count:
            dim = architecture.numeric_embedding_dim
            self.embeddings["numbers"] = nn.PeriodicEmbedding(
                self.number_count, dim, architecture.frequency_count, sigma
            )
            sources += sorted([*range(self.number_count)] * dim)
        if cardinalities:
            dim = architecture.categorical_embedding_dim
            self.embeddings["categories"] = nn.CategoricalEmbedding(cardinalities, dim)
            sources += sorted([*range(self.scaled_count, len(columns))] * dim)
        self.source_columns = sources  # for each element of `scale`, the column that it comes from
        self.scale = nn.Parameter(ones(len(sources)))
        self.layers = nn.ModuleList(
            nn.Linear(*sizes) for sizes in pairwise([len(sources), *widths])
        )
        for layer in self.layers:
            gain = 0 if layer is self.layers[-1] else 1
            nn.init.normal_(layer.weight, std=gain / math.sqrt(layer.in_features))
            nn.init.normal_(layer.bias, std=gain)

    def forward(self, input: Tensor) -> Tensor:
        features = [input[:, : self.scaled_count]] if self.scaled_count else []
        if "numbers" in self.embeddings:
            features.append(self.embeddings["numbers"](input[:, : self.number_count]))
        if "categories" in self.embeddings:
            features.append(self.embeddings["categories"](input[:, self.scaled_count :].long()))
        first_layer, *other_layers = self.layers
        hidden = cat([feature.flatten(1) for feature in features], 1)
        hidden = F.linear(hidden, first_layer.weight * self.scale, first_layer.bias)
        for layer in other_layers:
            hidden = layer(F.silu(hidden))
        return hidden


class EnsembleNetwork(nn.Module):
    """Maps the preparer's float64 features to calibrated logits, or to unscaled targets.

    Attributes:
        members: the networks, whose outputs are averaged. They are float32 only in training.
        center, spread: the location and scale of each feature, in the order of `columns`.
        outputs: the `Rescale` of the average. For logits, it is the calibration.
        output_limits: the range of the standardized targets, to which the average is clamped.
    """

    dtype = np.dtype(np.float64)
    columns: Tensor
    center: Tensor
    spread: Tensor
    output_limits: Tensor

    def __init__(self, architecture: Architecture, member_count: int, sigma: float = 0.0) -> None:
        super().__init__()
        self.architecture, output_count = architecture, architecture.widths[-1]
        self.members = nn.ModuleList(
            Member(architecture, sigma) for _ in range(member_count)
        ).double()
        self.outputs = Rescale(output_count, self.dtype, inverse=True)
        self.register_buffer("columns", from_numpy(np.array(architecture.columns)), False)
        self.register_buffer("center", from_numpy(np.zeros(architecture.scaled_count)))
        self.register_buffer("spread", from_numpy(np.ones(architecture.scaled_count)))
        limits = np.outer([-np.inf, np.inf], np.ones(output_count))
        self.register_buffer("output_limits", from_numpy(limits))

    def fit_input_scaling(self, x: np.ndarray) -> None:
        """Use each feature's median and interquartile range, or half its range if that is 0."""
        columns = self.architecture.columns[: self.architecture.scaled_count]
        low, first, median, third, high = np.quantile(x[:, columns], np.linspace(0, 1, 5), axis=0)
        spread = np.where(third > first, third - first, (high - low) / 2)
        binary = slice(self.architecture.number_count, None)
        median[binary], spread[binary] = x[:, columns[binary]].mean(0), (high - low)[binary] / 2
        self.center.numpy()[:], self.spread.numpy()[:] = median, np.where(spread > 0, spread, 1)

    def scale_inputs(self, input: Tensor) -> Tensor:
        """Return the members' input. Outliers are bounded, and keep their order."""
        input, count = input[:, self.columns], self.architecture.scaled_count
        scores = ((input[:, :count] - self.center) / self.spread).clamp(-1e9, 1e9)
        scores = scores / ((scores / self.architecture.soft_clip_limit).square() + 1).sqrt()
        return cat([scores, input[:, count:]], 1)

    def scale_outputs(self, average: Tensor) -> Tensor:
        """Convert the `average` output of members to logits or targets."""
        return self.outputs(average.clamp(*self.output_limits))

    def forward(self, input: Tensor) -> Tensor:
        input = self.scale_inputs(input)
        total: Any = sum(member(input) for member in self.members)
        return self.scale_outputs(total / len(self.members))


def plan_architecture(x: np.ndarray, plans: Sequence[Any], widths: list[int]) -> Architecture:
    """Return the architecture for the features `x` of a preparer, whose `columns_` are `plans`."""
    feature_plans = [plan for plan in plans for _ in plan["features"]]
    is_indexed = np.array(["is_indexed" in plan for plan in feature_plans])
    is_number = ((x > x.min(0)) & (x < x.max(0))).any(0) & ~is_indexed
    columns = np.lexsort([~is_number, is_indexed]).tolist()
    cardinalities = [len(plan["categories"]) for plan in feature_plans if "is_indexed" in plan]
    return Architecture(columns, int(is_number.sum()), cardinalities, widths)
