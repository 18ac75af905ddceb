"""The network of an MLP estimator, with its input and output scaling."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from .. import dtypes, nn
from ..autograd import Tensor, no_grad
from ..creation import from_numpy
from ..execution import compile
from ..random import get_current_generator
from ..random.draws import draw_uniform
from ..runtime.eager_kernels import KernelInterpreter
from .scaling import Rescale

ACTIVATIONS = {
    "identity": "Identity",
    "logistic": "Sigmoid",
    "tanh": "Tanh",
    "relu": "ReLU",
    "leaky_relu": "LeakyReLU",
    "elu": "ELU",
    "gelu": "GELU",
    "silu": "SiLU",
    "softplus": "Softplus",
    "softsign": "Softsign",
}
BLOCK_ROW_COUNT = 2048  # rows predicted at a time, so that the activations stay in the CPU cache
MIN_COMPILED_BLOCK_COUNT = 16  # for fewer blocks, tracing costs more than it saves
# Limit on the root mean square of a rescaled column's weights, in units of Glorot's bound.
MAX_WEIGHT_GAIN = 2.0


class Network(nn.Module):
    """Maps unscaled inputs to logits, or to unscaled targets.

    Attributes:
        inputs, outputs: the `Rescale` modules before and after `layers`.
        layers: the `Sequential` that is trained, on standardized data.
    """

    def __init__(
        self, widths: Sequence[int], activations: Sequence[str], dropout: float, dtype: Any
    ) -> None:
        super().__init__()
        self.widths, self.activations = list(widths), list(activations)
        self.dropout, self.dtype = dropout, np.dtype(dtype)
        layers: list[nn.Module] = []
        for (fan_in, fan_out), name in zip(pairwise(widths), [*activations, None]):
            linear = nn.Linear(fan_in, fan_out, dtype=dtypes.DTYPE_BY_NUMPY[self.dtype])
            bound = math.sqrt(6 / (fan_in + fan_out))  # Glorot initialization
            for array in _get_arrays(linear):
                fractions = draw_uniform(get_current_generator(), array.shape, self.dtype)
                array[...] = fractions.astype(float) * (2 * bound) - bound
            layers.append(linear)
            if name is not None:
                layers.append(getattr(nn, ACTIVATIONS[name])())
                layers += [nn.Dropout(dropout)] if dropout else []
        self.inputs = Rescale(widths[0], dtype)
        self.layers = nn.Sequential(*layers)
        self.outputs = Rescale(widths[-1], dtype, inverse=True)
        self.eval()

    def forward(self, input: Tensor) -> Tensor:
        return self.outputs(self.layers(self.inputs(input)))

    @property
    def linears(self) -> list[nn.Linear]:
        return [layer for layer in self.layers if isinstance(layer, nn.Linear)]

    def to_tensor(self, X: np.ndarray) -> Tensor:
        return from_numpy(np.array(X, self.dtype, order="C"))

    def predict(self, X: np.ndarray, postprocess: Callable[[Tensor], Tensor]) -> np.ndarray:
        """Return `postprocess(self(X))`, computed in blocks of rows. Thread-safe."""
        return predict_in_blocks(lambda rows: postprocess(self.forward(rows)), X, self.dtype)

    def compute_hidden_outputs(self, X: np.ndarray) -> list[np.ndarray]:
        layer_inputs = []
        with no_grad():
            activation = self.inputs(self.to_tensor(X))
            for layer in self.layers:
                if isinstance(layer, nn.Linear):
                    layer_inputs.append(activation.numpy())
                activation = layer(activation)
        return layer_inputs[1:]

    def rescale_inputs(self, mean: np.ndarray, scale: np.ndarray, was_constant: np.ndarray) -> None:
        """Follow a drift in the inputs' `mean` and `scale`, and compensate in the first layer.

        The function is unchanged, except along a column whose weights reach `MAX_WEIGHT_GAIN` or
        which `was_constant` until now. There it keeps its value at the previous mean.
        """
        if drift := self.inputs.follow_drift(mean, scale):
            (ratio, shift), layer = drift, self.linears[0]
            weight, bias = _get_arrays(layer)
            weight = weight * np.where(was_constant, 1, _limit_gain(ratio, weight, axis=0))
            self._set_arrays(layer, weight, bias + weight @ shift)

    def rescale_outputs(
        self, mean: np.ndarray, scale: np.ndarray, was_constant: np.ndarray
    ) -> None:
        """Like `rescale_inputs`, for the targets and the last layer."""
        if drift := self.outputs.follow_drift(mean, scale):
            (ratio, shift), layer = drift, self.linears[-1]
            weight, bias = _get_arrays(layer)
            gain = np.where(was_constant, 1, _limit_gain(1 / ratio, weight, axis=1))
            self._set_arrays(layer, weight * gain[:, None], bias * gain - shift)

    def get_unscaled_parameters(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return each layer's (fan_in, fan_out) weights and its biases, for unscaled data."""
        weights = [layer.weight.detach().numpy().T.copy() for layer in self.linears]
        biases = [layer.bias.detach().numpy().copy() for layer in self.linears]
        weights[0] /= self.inputs.scale.numpy()[:, None]
        biases[0] -= self.inputs.mean.numpy() @ weights[0]
        weights[-1] *= self.outputs.scale.numpy()
        biases[-1] = biases[-1] * self.outputs.scale.numpy() + self.outputs.mean.numpy()
        for array in weights + biases:
            array.flags.writeable = False  # they are copies, so a write would be lost
        return weights, biases

    def set_unscaled_parameters(self, weights: Sequence[Any], biases: Sequence[Any]) -> None:
        """Load `weights` and `biases` in the format of `get_unscaled_parameters`."""
        weights = [np.array(weight, float) for weight in weights]
        biases = [np.array(bias, float) for bias in biases]
        expected = [*pairwise(self.widths), *((width,) for width in self.widths[1:])]
        if (actual := [array.shape for array in (*weights, *biases)]) != expected:
            raise ValueError(f"The weights and biases must have shapes {expected}, not {actual}.")
        biases[-1] = (biases[-1] - self.outputs.mean.numpy()) / self.outputs.scale.numpy()
        weights[-1] /= self.outputs.scale.numpy()
        biases[0] += self.inputs.mean.numpy() @ weights[0]
        weights[0] *= self.inputs.scale.numpy()[:, None]
        for layer, weight, bias in zip(self.linears, weights, biases):
            self._set_arrays(layer, weight.T, bias)

    def _set_arrays(self, layer: nn.Linear, weight: np.ndarray, bias: np.ndarray) -> None:
        with no_grad():
            layer.weight.copy_(self.to_tensor(weight))
            layer.bias.copy_(self.to_tensor(bias))


def predict_in_blocks(
    forward: Callable[[Tensor], Tensor],
    X: np.ndarray,
    dtype: Any,
    min_compiled_block_count: int = MIN_COMPILED_BLOCK_COUNT,
) -> np.ndarray:
    """Return `forward` of `X` in `dtype`, computed in blocks of rows. Thread-safe."""

    def to_tensor(rows: np.ndarray) -> Tensor:
        return from_numpy(np.array(rows, dtype, order="C"))

    # Deferred execution would change the last bits of a prediction once it has recurred.
    with no_grad(), KernelInterpreter():
        if len(X) <= BLOCK_ROW_COUNT:
            return forward(to_tensor(X)).numpy()
        should_compile = len(X) >= BLOCK_ROW_COUNT * min_compiled_block_count
        predict_block = compile(forward) if should_compile else forward
        result = None
        # The last block overlaps the previous one, so that all blocks share one trace.
        for start in (
            *range(0, len(X) - BLOCK_ROW_COUNT, BLOCK_ROW_COUNT),
            len(X) - BLOCK_ROW_COUNT,
        ):
            block = predict_block(to_tensor(X[start : start + BLOCK_ROW_COUNT])).numpy()
            if result is None:
                result = np.empty((len(X), *block.shape[1:]), block.dtype)
            result[start : start + BLOCK_ROW_COUNT] = block
    assert result is not None
    return result


def _get_arrays(layer: nn.Linear) -> tuple[np.ndarray, np.ndarray]:
    return layer.weight.detach().numpy(), layer.bias.detach().numpy()


def _limit_gain(gain: np.ndarray, weight: np.ndarray, axis: int) -> np.ndarray:
    """Clip the factors `gain` for the columns (`axis=0`) or rows (`axis=1`) of `weight`.

    Exact compensation for a thousandfold change of scale would give weights that the optimizer,
    whose steps are about as large as the learning rate, could not correct.
    """
    max_magnitude = MAX_WEIGHT_GAIN * math.sqrt(6 / sum(weight.shape))
    magnitude = np.maximum(np.sqrt(np.square(weight).mean(axis)), 1e-30)
    return np.minimum(gain, np.maximum(1, max_magnitude / magnitude))
