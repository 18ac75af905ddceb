"""`draw`: the graph, and beside it the dual network that the gradients flow through."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..autograd import Tensor
from .folding import fold_nodes
from .formulas import OPAQUE_RULE, format_values
from .layout import Cell, compute_layout
from .picture import CHARACTER_WIDTH, FONT_SIZE, LINE_HEIGHT, Picture
from .steps import GraphDescription, describe_graph

MARGIN, HEADING_HEIGHT, PANEL_GAP = 16.0, 40.0, 48.0
MAX_LINE_LENGTH, MAX_FORMULA_COUNT = 44, 4  # in one box
MAX_LEAF_COUNT = 3  # beside one group
# The fill and the border of each kind of box.
COLORS = {
    "op": ("#e3effa", "#2f6fab"),
    "leaf": ("#e4f4e4", "#38843c"),
    "data": ("#f2f2f2", "#8a8f96"),
    "gradient": ("#fdebdd", "#c8551b"),
}


@dataclass(eq=False)
class Box(Cell):
    """One value: its lines in the graph, and those of its gradient in the dual network."""

    kind: str = "op"
    name: str = ""
    shape: tuple[int, ...] = ()
    formulas: list[str] = field(default_factory=list)
    value: np.ndarray | None = None
    rules: list[str] = field(default_factory=list)
    grad: np.ndarray | None = None

    def get_lines(self, dual: bool) -> list[str]:
        name, array = (f"d_{self.name}", self.grad) if dual else (self.name, self.value)
        addends = [f"+ {rule.removeprefix('= ')}" for rule in self.rules[1:]]
        formulas = self.rules[:1] + addends if dual else list(self.formulas)
        if len(formulas) > MAX_FORMULA_COUNT:
            count = MAX_FORMULA_COUNT - 1
            formulas[count:] = [f"and {len(formulas) - count} more"]
        lines = [f"{name} {self.shape}" if self.shape else name, *formulas]
        if array is not None:
            digits = 4 if array.size == 1 else 3
            lines.append(format_values(array, 2, digits).removeprefix("from "))
        return [s if len(s) <= MAX_LINE_LENGTH else s[: MAX_LINE_LENGTH - 1] + "…" for s in lines]


def draw(
    loss: Tensor,
    names: Mapping[str, Any] | None = None,
    *,
    dual: bool = True,
    fold: bool | None = None,
) -> Picture:
    """Draw the graph of `loss`, with names, shapes, values and gradients.

    >>> import tinygrad_mlp as tg
    >>> w = tg.tensor(3.0, requires_grad=True)
    >>> draw(w * w.sin())
    <Picture of 6 boxes; .save('graph.svg') writes it to a file>

    After `backward`, the freed values of a small graph are recomputed from its leaves.

    Args:
        loss: a scalar tensor.
        names: additional names for tensors, as for `explain`.
        dual: also draw the dual network: the same graph with its arrows reversed, where each fork
            has become a sum. Without it, each box shows its own gradient.
        fold: True shows each layer as one box, and False shows every op. By default only the
            smallest graphs are shown unfolded.
    """

    def group_nodes(nodes: Any, name_table: Any, writer: Any) -> Any:
        return (
            (g, writer.write_formulas(g)) for g in fold_nodes(nodes, name_table.module_paths, fold)
        )

    return render_picture(describe_graph(loss, names, group_nodes), dual)[0]


def _make_boxes(graph: GraphDescription, shows_values: bool) -> list[Box]:
    """Return a box for each step and for each source that is shown, in topological order."""
    boxes: dict[str, Box] = {}

    def add_box(kind: str, name: str, value: np.ndarray, grad: np.ndarray | None) -> Box:
        arrays: Any = {"value": value, "grad": grad} if shows_values else {}
        return boxes.setdefault(name, Box(kind=kind, name=name, shape=value.shape, **arrays))

    for step in reversed(graph.steps):
        inputs = [boxes[name] for name in step.inputs if name not in graph.sources]
        for kind in ("leaf", "data"):
            sources = [n for n in step.inputs if n in graph.sources]
            sources = [n for n in sources if (n in graph.gradients) == (kind == "leaf")]
            if step.op_count > 1 and len(sources) > MAX_LEAF_COUNT:
                count = sum(graph.sources[name].size for name in sources)
                name = f"{sources[0]} and {len(sources) - 1} more"
                summary = Box(kind=kind, name=name, formulas=[f"{count:,} numbers"])
                inputs.append(boxes.setdefault(name, summary))
            else:
                inputs += [
                    add_box(kind, n, graph.sources[n], graph.gradients.get(n)) for n in sources
                ]
        box = add_box("op", step.name, step.value, step.grad)
        box.inputs = [*inputs]
        box.formulas = [f"= {step.op if step.op_count > 1 else step.formula}"]
    for step in graph.steps:
        for flow in step.flows:
            is_short = len(flow.formula) + 2 <= MAX_LINE_LENGTH and not step.definitions
            is_written = step.op_count == 1 or (is_short and flow.formula.template != OPAQUE_RULE)
            if flow.name in boxes:
                rule = f"= {flow.formula}" if is_written else f"back through {step.op}"
                boxes[flow.name].rules.append(rule)
    if not boxes:
        add_box("leaf", graph.name, graph.sources[graph.name], graph.gradients[graph.name])
    return list(boxes.values())


def render_picture(
    graph: GraphDescription, dual: bool, shows_values: bool = True
) -> tuple[Picture, dict[str, int]]:
    """Return the picture of `graph`, and the index of each name's box in it."""
    boxes = _make_boxes(graph, shows_values)
    texts = {box: [box.get_lines(False), box.get_lines(True)] for box in boxes}
    for box, sides in texts.items():
        if not dual:
            sides[:] = [sides[0] + [f"grad {sides[1][-1]}"] * (box.grad is not None)]
        elif box.kind == "data":
            sides.pop()
        box.width = CHARACTER_WIDTH * max(4, *(len(line) for side in sides for line in side)) + 20
        box.height = LINE_HEIGHT * max(map(len, sides)) + 10
    arrows, (width, height) = compute_layout(list(boxes))
    headings = ["The graph: values flow down", "Its dual: gradients flow up"][: 1 + dual]
    panel = max(width, 1.25 * CHARACTER_WIDTH * len(headings[0]))
    top, center_x = MARGIN + HEADING_HEIGHT, MARGIN + panel / 2
    picture = Picture(2 * MARGIN + panel + dual * (PANEL_GAP + panel), top + height + MARGIN)
    for side, heading in enumerate(headings):
        x = center_x + side * (panel + PANEL_GAP)
        left = x - width / 2
        picture.add_heading((x, MARGIN + FONT_SIZE / 2), heading)
        visible_texts = {box: sides[side] for box, sides in texts.items() if side < len(sides)}
        for box, lines in visible_texts.items():
            kind = "gradient" if side and box.kind == "op" else box.kind
            center = left + box.x, top + box.y
            picture.add_box(center, (box.width, box.height), COLORS[kind], lines)
        for source, _, route in arrows:
            if source in visible_texts:
                points = [(left + x, top + y) for x, y in (route[::-1] if side else route)]
                picture.add_arrow(points, COLORS["gradient" if side else "op"][1])
    return picture, {box.name: index for index, box in enumerate(boxes)}
