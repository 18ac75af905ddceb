"""A canvas of boxes, arrows and text. It writes SVG itself, and other formats with matplotlib."""

import math
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any

lazy from matplotlib.figure import Figure
lazy from matplotlib.patches import FancyBboxPatch

from ..errors import require_module
from .layout import Point

FONT_SIZE, LINE_HEIGHT = 13.0, 17.0
CHARACTER_WIDTH = 0.61 * FONT_SIZE  # in a monospaced font
TEXT_COLOR = "#1f2933"
type Text = tuple[float, float, str, float, bool]  # the center, text, font size and boldness


class Picture:
    """The result of `draw`. A notebook shows it, and `save` writes it to a file."""

    def __init__(self, width: float, height: float) -> None:
        self.width, self.height = width, height
        self._boxes: list[tuple[float, float, float, float, str, str, list[Text]]] = []
        self._lines: list[tuple[list[Point], str]] = []
        self._arrowheads: list[tuple[list[Point], str]] = []
        self._headings: list[Text] = []

    def add_box(
        self, center: Point, size: Point, colors: tuple[str, str], lines: list[str]
    ) -> None:
        """Add a box with `colors` as its fill and border. The first of `lines` is bold."""
        (x, y), top = center, center[1] - LINE_HEIGHT * (len(lines) - 1) / 2
        lines = [
            line.translate({ord(c): " " for c in set(line) if not c.isprintable()})
            for line in lines
        ]
        texts = [(x, top + LINE_HEIGHT * i, line, FONT_SIZE, not i) for i, line in enumerate(lines)]
        self._boxes.append((x - size[0] / 2, y - size[1] / 2, *size, *colors, texts))

    def add_heading(self, center: Point, text: str) -> None:
        self._headings.append((*center, text, 1.25 * FONT_SIZE, True))

    def add_arrow(self, points: list[Point], color: str) -> None:
        (x0, y0), (x, y) = points[-2:]
        angle = math.atan2(y - y0, x - x0)
        left, back, right = [
            (x - length * math.cos(angle + delta), y - length * math.sin(angle + delta))
            for length, delta in ((10, 0.4), (8, 0), (10, -0.4))
        ]
        self._lines.append(([*points[:-1], back], color))
        self._arrowheads.append(([(x, y), left, right], color))

    @property
    def svg(self) -> str:
        """The picture as SVG text."""

        def format_points(points: list[Point]) -> str:
            return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)

        def format_texts(texts: list[Text]) -> str:
            return "".join(
                f'<text x="{x:.1f}" y="{y + 0.35 * size:.1f}" font-size="{size:g}"'
                + ' font-weight="bold"' * bold
                + f">{escape(text, quote=False)}</text>"
                for x, y, text, size, bold in texts
            )

        width, height = math.ceil(self.width), math.ceil(self.height)
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" style="max-width:100%;height:auto" '
            f'fill="{TEXT_COLOR}" '
            'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" text-anchor="middle">',
            '<rect width="100%" height="100%" fill="white"/>',
            *(
                f'<g><rect x="{x:.1f}" y="{y:.1f}" width="{w:.1f}" height="{h:.1f}" rx="6" '
                f'fill="{fill}" stroke="{border}"/>{format_texts(texts)}</g>'
                for x, y, w, h, fill, border, texts in self._boxes
            ),
            *(
                f'<polyline points="{format_points(line)}" fill="none" stroke="{c}" '
                'stroke-width="1.5"/>'
                for line, c in self._lines
            ),
            *(
                f'<polygon points="{format_points(head)}" fill="{c}"/>'
                for head, c in self._arrowheads
            ),
            format_texts(self._headings),
        ]
        return "\n".join([*parts, "</svg>\n"])

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return f"<Picture of {len(self._boxes)} boxes; .save('graph.svg') writes it to a file>"

    def save(self, path: str | PathLike[str], dpi: float = 144) -> None:
        """Write to `path` in the format of its suffix. All but `.svg` use matplotlib and `dpi`."""
        suffix = Path(path).suffix.lower()
        if suffix == ".svg":
            Path(path).write_text(self.svg, encoding="utf-8")
        elif suffix:
            self._build_figure().savefig(path, dpi=dpi)
        else:
            raise ValueError(f"{str(path)!r} names no format. End it with .svg, .png or .pdf.")

    def _build_figure(self) -> Any:
        require_module("matplotlib", "learn")
        figure = Figure(figsize=(self.width / 72, self.height / 72))  # so that a unit is a point
        ax = figure.add_axes((0, 0, 1, 1), xlim=(0, self.width), ylim=(self.height, 0))
        ax.set_axis_off()
        for x, y, w, h, fill, border, _ in self._boxes:
            ax.add_patch(
                FancyBboxPatch((x, y), w, h, "round,pad=0,rounding_size=6", fc=fill, ec=border)
            )
        for line, color in self._lines:
            ax.plot(*zip(*line), color=color, linewidth=1.5)
        for head, color in self._arrowheads:
            ax.fill(*zip(*head), color=color, linewidth=0)
        style: Any = {"family": "monospace", "ha": "center", "color": TEXT_COLOR}
        for x, y, text, size, bold in [*self._headings, *(t for b in self._boxes for t in b[-1])]:
            weight = "bold" if bold else None
            ax.text(x, y + 0.35 * size, text, size=size, weight=weight, parse_math=False, **style)
        return figure
