"""Layered graph layout, with the result at the bottom. Barycenter ordering reduces crossings."""

from dataclasses import dataclass, field

COLUMN_GAP, ROW_GAP = 16.0, 30.0
Point = tuple[float, float]


@dataclass(eq=False)
class Cell:
    """A box, or a zero-size waypoint where an arrow crosses a row. (x, y) is its center."""

    width: float = 0
    height: float = 0
    inputs: list[Cell] = field(default_factory=list)
    x: float = 0
    y: float = 0


def compute_layout(cells: list[Cell]) -> tuple[list[tuple[Cell, Cell, list[Point]]], Point]:
    """Set each cell's position. Return the route of each arrow, and the total size.

    `cells` is in topological order, so the result is last.
    """
    level = dict.fromkeys(cells, 0)
    for cell in reversed(cells):
        for source in cell.inputs:
            level[source] = max(level[source], level[cell] + 1)
    rows: list[list[Cell]] = [[] for _ in range(max(level.values()) + 1)]
    for cell in cells:
        rows[level[cell]].append(cell)

    consumers: dict[Cell, list[tuple[Cell, float]]] = {cell: [] for cell in cells}
    chains = []
    for cell in cells:
        for source, side in _assign_sides(cell, level):
            chain = [cell]
            for row in range(level[cell] + 1, level[source] + 1):
                chain.append(source if row == level[source] else Cell())
                if chain[-1] is not source:
                    rows[row].append(chain[-1])
                consumers.setdefault(chain[-1], []).append(
                    (chain[-2], side if len(chain) == 2 else 0)
                )
            chains.append(chain[::-1])

    for row_cells in rows[1:]:
        target_x = {
            cell: sum(consumer.x + side for consumer, side in consumers[cell])
            / len(consumers[cell])
            for cell in row_cells
        }
        _resolve_overlaps(sorted(row_cells, key=target_x.__getitem__), target_x)
    all_cells = [cell for row_cells in rows for cell in row_cells]
    left, top = min(cell.x - cell.width / 2 for cell in all_cells), 0.0
    for row_cells in reversed(rows):
        height = max(cell.height for cell in row_cells)
        for cell in row_cells:
            cell.x, cell.y, cell.height = cell.x - left, top + height / 2, height
        top += height + ROW_GAP
    size = max(cell.x + cell.width / 2 for cell in all_cells), top - ROW_GAP
    return [(chain[0], chain[-1], _compute_route(chain)) for chain in chains], size


def _assign_sides(cell: Cell, level: dict[Cell, int]) -> list[tuple[Cell, float]]:
    """Return each input's offset: 0 for the main path, and alternating signs for the others."""
    ranked = sorted(cell.inputs, key=lambda source: (not source.inputs, level[source]))
    return [(source, (-1) ** index * ((index + 1) // 2)) for index, source in enumerate(ranked)]


def _resolve_overlaps(row: list[Cell], target_x: dict[Cell, float]) -> None:
    """Separate overlapping cells. Leaves have a low weight, so the main path stays straight."""
    offsets, right_edge = {}, 0.0
    for cell in row:
        offsets[cell] = right_edge + cell.width / 2
        right_edge += cell.width + COLUMN_GAP

    def compute_shift(block: list[Cell]) -> float:
        weights = [1000 if cell.inputs else 1 for cell in block]
        return sum(w * (target_x[c] - offsets[c]) for w, c in zip(weights, block)) / sum(weights)

    blocks: list[list[Cell]] = []
    for cell in row:
        blocks.append([cell])
        while len(blocks) > 1 and compute_shift(blocks[-2]) > compute_shift(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    for block in blocks:
        start = compute_shift(block)
        for cell in block:
            cell.x = start + offsets[cell]


def _compute_route(chain: list[Cell]) -> list[Point]:
    def get_port_x(cell: Cell, neighbor: Cell) -> float:
        max_offset = cell.width * 0.35
        return cell.x + max(-max_offset, min(max_offset, (neighbor.x - cell.x) * 0.3))

    first, *middle, last = chain
    waypoints = [(cell.x, cell.y + side * cell.height / 2) for cell in middle for side in (-1, 1)]
    start = get_port_x(first, chain[1]), first.y + first.height / 2
    return [start, *waypoints, (get_port_x(last, chain[-2]), last.y - last.height / 2)]
