"""The HTML page that steps through a forward and a backward pass. `page.html` is its template."""

from html import escape
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from .drawing import render_picture
from .formulas import Formula, format_values
from .steps import ExplanationStep, GraphDescription
from .typesetting import Typesetter, make_name_formula

MAX_PRINTED_SIZE = 64  # a larger array shows only its corners


def _make_typesetter(step: ExplanationStep, loss_name: str) -> Typesetter:
    return Typesetter(loss_name, any(flow.grad.ndim for flow in step.flows))


def typeset_forward(step: ExplanationStep, loss_name: str, is_backward: bool = True) -> str:
    """Return the forward formula of `step` and the definitions that this pass needs."""
    equations = [(make_name_formula(step.name), step.formula)]
    equations += [
        (Formula(symbol), formula)
        for symbol, formula in step.definitions.items()
        if is_backward or "d_0_" not in formula.template
    ]
    lines = [_make_typesetter(step, loss_name).write_equation(*sides) for sides in equations]
    lines += [f"<small>{escape(step.note)}</small>"] * bool(step.note)
    return "".join(f'<div style="margin:6px 0">{line}</div>' for line in lines)


def typeset_rules(step: ExplanationStep, loss_name: str) -> list[str]:
    """Return the rule of each flow of `step`."""
    write_equation = _make_typesetter(step, loss_name).write_equation
    return [
        write_equation(make_name_formula(f.name, True), f.formula, "+=" if f.path > 1 else "=")
        for f in step.flows
    ]


def _write_array(name: str, array: np.ndarray) -> str:
    formatter: Any = {"all": lambda value: format_values(np.asarray(value)).rjust(10)}
    text = np.array2string(array, 200, formatter=formatter, threshold=MAX_PRINTED_SIZE)
    summary = f", shape {array.shape}, {format_values(array, 0)}" if array.ndim else ""
    return f"<p><code>{escape(name)}</code>{summary}</p><pre>{text}</pre>"


def write_page(graph: GraphDescription) -> str:
    """Return the page. Each frame is a `section`, which names the boxes that it highlights."""
    picture, box_indices = render_picture(graph, dual=False, shows_values=False)
    values = graph.sources | {step.name: step.value for step in graph.steps}
    forward_frames, backward_frames = [], []

    def write_frame(direction: str, title: str, name: str, inputs: list[str], body: str) -> str:
        indices = " ".join(str(box_indices[other]) for other in inputs if other in box_indices)
        return (
            f'<section hidden class="{direction}" data-box="{box_indices.get(name, "")}" '
            f'data-inputs="{indices}"><h2>{escape(title)}</h2>{body}</section>'
        )

    for step in graph.steps:
        value = f"<h3>Value</h3>{_write_array(step.name, step.value)}"
        inputs = "".join(_write_array(name, values[name]) for name in step.inputs)
        body = f"{typeset_forward(step, graph.name, False)}{value}<h3>Inputs</h3>{inputs}"
        title = f"Forward: {step.location}"
        forward_frames.append(write_frame("forward", title, step.name, step.inputs, body))
        if step.grad is None:
            continue
        rules = typeset_rules(step, graph.name)
        body = typeset_forward(step, graph.name) + "<h3>Rule</h3>"
        body += "".join(f"<p>{rule}</p>" for rule in rules)
        body += f"<h3>Gradient in</h3>{_write_array(f'd_{step.name}', step.grad)}"
        body += "<h3>Gradient out</h3>"
        for flow in step.flows:
            body += _write_array(f"d_{flow.name}", flow.grad) + f"<small>{flow.remark}</small>"
        title, targets = f"Backward: {step.location}", [flow.name for flow in step.flows]
        backward_frames.append(write_frame("backward", title, step.name, targets, body + value))
    body = "".join(_write_array(f"d_{name}", grad) for name, grad in graph.gradients.items())
    last_frame = write_frame("backward", "The leaves' gradients", "", [*graph.gradients], body)
    return Template(files(__package__).joinpath("page.html").read_text("utf-8")).substitute(
        title=escape(f"{graph.name} = {graph.value:.4g}"),
        graph=picture.svg,
        frames="\n".join([*reversed(forward_frames), *backward_frames, last_frame]),
    )
