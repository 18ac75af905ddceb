"""`summary`: a model's layers, with their sizes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import dtypes
from ..autograd import Tensor, no_grad
from ..nn import Module
from ..random import Generator, use_generator
from ..training.data import TrainingData
from .display import TextRepr, format_html_table, format_text_table


class LayerSummary(NamedTuple):
    name: str
    kind: str
    output: tuple[int, ...] | None
    shapes: dict[str, tuple[int, ...]]  # of its own parameters
    parameters: int  # the element count, excluding those that an earlier layer shares


@dataclass(repr=False)
class Summary(TextRepr):
    """The result of `summary`. A shared parameter counts once."""

    layers: list[LayerSummary]
    parameters: int
    trainable: int
    bytes: int

    def _build_table(self) -> tuple[list[str], list[list[str]]]:
        rows = [
            [
                "  " * layer.name.count(".") + (layer.name or "(model)"),
                layer.kind,
                "" if layer.output is None else str(layer.output),
                ", ".join(f"{name} {shape}" for name, shape in layer.shapes.items()),
                f"{layer.parameters:,}" if layer.shapes else "",
            ]
            for layer in self.layers
        ]
        table = [["layer", "type", "output", "parameters", "count"], *rows]
        if all(layer.output is None for layer in self.layers):
            table = [row[:2] + row[3:] for row in table]
        return table[0], table[1:]

    def _format_totals(self) -> str:
        return f"{self.parameters:,} parameters, {self.trainable:,} trainable, {self.bytes:,} bytes"

    def __str__(self) -> str:
        header, rows = self._build_table()
        return (
            f"{format_text_table(header, rows, numeric=[len(header) - 1])}\n{self._format_totals()}"
        )

    def _repr_html_(self) -> str:
        return format_html_table(*self._build_table(), self._format_totals())


def summary(model: Module, x: Any = None) -> Summary:
    """List the layers of `model` with their parameters and, for a batch `x`, output shapes.

    >>> from tinygrad_mlp import nn
    >>> summary(nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)))
    layer  type    parameters                count
    -----  ------  ------------------------  -----
    0      Linear  weight (8, 2), bias (8,)     24
    1      Tanh
    2      Linear  weight (1, 8), bias (1,)      9
    33 parameters, 33 trainable, 132 bytes
    """
    if not isinstance(model, Module):
        raise TypeError(f"summary takes an nn.Module, not a {type(model).__name__}.")
    outputs = {} if x is None else collect_layer_outputs(model, x)
    layers, seen = [], set[Tensor]()
    for name, module in model.named_modules():
        own_parameters = dict(module.named_parameters(recurse=False))
        count = sum(parameter.numel() for parameter in set(own_parameters.values()) - seen)
        seen.update(own_parameters.values())
        if name or own_parameters or not list(module.children()):
            shapes = {key: tuple(parameter.shape) for key, parameter in own_parameters.items()}
            output = tuple(outputs[name].shape) if name in outputs else None
            layers.append(LayerSummary(name, type(module).__name__, output, shapes, count))
    trainable = sum(parameter.numel() for parameter in seen if parameter.requires_grad)
    byte_count = sum(parameter.array.nbytes for parameter in seen)
    return Summary(layers, sum(parameter.numel() for parameter in seen), trainable, byte_count)


def collect_layer_outputs(model: Module, x: Any) -> dict[str, Tensor]:
    """Return each module's output for `x` in eval mode, by name. `model` is unchanged."""
    float_dtypes = (p.dtype for p in model.parameters() if p.is_floating_point())
    data = TrainingData(x, (), model, None, next(float_dtypes, dtypes.get_default_dtype()))
    names, outputs = {id(module): name for name, module in model.named_modules()}, {}

    def record_output(module: Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            outputs[names[id(module)]] = output

    modes = [(module, module.training) for module in model.modules()]
    handles = [module.register_forward_hook(record_output) for module in model.modules()]
    try:
        model.eval()
        with no_grad(), use_generator(Generator()):
            model(*(source.load_rows(None) for source in data.inputs))
    finally:
        for handle, (module, training) in zip(handles, modes):
            handle.remove()
            module.training = training
    return outputs
