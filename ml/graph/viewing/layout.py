"""Place the boxes of a directed graph in rows, top to bottom, so that no edge crosses a box.

This is a layered (Sugiyama) layout. Each box goes in a row below those that feed it. An edge that
spans several rows gets a *waypoint* in each: a box of no size, which keeps a gap open for the edge.
Then the boxes of each row are moved sideways, toward their neighbours in the adjacent rows.

Many long edges would need a quadratic number of waypoints. So their number is limited, and the
longest edges get none. `svg` draws those round by the left margin.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

# These distances are in pixels.
BOX_GAP = 16.0
ROW_GAP = 44.0
MARGIN = 12.0

# A drawing may have this many waypoints for each box, and this many more.
_WAYPOINTS_PER_BOX = 4
_EXTRA_WAYPOINTS = 2000


@dataclass(eq=False)
class LayoutBox:
    """A box or a waypoint. The caller gives its size, and `arrange` sets the other fields.

    `x` is its centre and `y` its top. `above` and `below` are the boxes in the adjacent rows to
    which an edge connects it.
    """

    width: float = 0.0
    height: float = 0.0
    x: float = 0.0
    y: float = 0.0
    row: int = 0
    row_bottom: float = 0.0
    above: list["LayoutBox"] = field(default_factory=list)
    below: list["LayoutBox"] = field(default_factory=list)


Edge = tuple[LayoutBox, LayoutBox]  # It leads from a source to a target.
Route = list[LayoutBox]  # These are the boxes that an edge passes, with both its ends.


def arrange(boxes: Sequence[LayoutBox], edges: Sequence[Edge]) -> list[Route]:
    """Place the boxes, which must be in topological order, and return each edge's route."""
    rows = _assign_rows(boxes, edges)
    routes = _route_edges(edges, rows, _sources_with_waypoints(len(boxes), edges))
    _align_rows(rows)
    _set_coordinates(rows)
    return routes


def _assign_rows(boxes: Sequence[LayoutBox], edges: Sequence[Edge]) -> list[list[LayoutBox]]:
    """Put each box below all that feed it, and return the rows."""
    sources = defaultdict(list)
    targets = defaultdict(list)
    for source, target in edges:
        sources[target].append(source)
        targets[source].append(target)
    for box in boxes:
        box.row = max((source.row + 1 for source in sources[box]), default=0)
    # A box that nothing feeds moves down to just above its first target, to shorten its edges.
    for box in boxes:
        if not sources[box]:
            box.row = min((target.row - 1 for target in targets[box]), default=0)

    rows: list[list[LayoutBox]] = [[] for _ in range(max(box.row for box in boxes) + 1)]
    for box in boxes:
        rows[box.row].append(box)
    return rows


def _sources_with_waypoints(box_count: int, edges: Sequence[Edge]) -> set[LayoutBox]:
    """Return the boxes whose edges get waypoints: those that need the fewest, up to the limit."""
    needed: dict[LayoutBox, int] = defaultdict(int)
    for source, target in edges:
        needed[source] = max(needed[source], target.row - source.row - 1)
    remaining = _WAYPOINTS_PER_BOX * box_count + _EXTRA_WAYPOINTS
    chosen = set()
    for source in sorted(needed, key=lambda box: needed[box]):
        remaining -= needed[source]
        if remaining < 0:
            break
        chosen.add(source)
    return chosen


def _route_edges(
    edges: Sequence[Edge], rows: list[list[LayoutBox]], with_waypoints: set[LayoutBox]
) -> list[Route]:
    """Add waypoints to the rows, link the boxes of adjacent rows, and return each edge's route.

    The edges from one box share their waypoints. So they are routed from the shortest to the
    longest, and each one's route starts at the last waypoint of the one before.
    """
    last_waypoints: dict[LayoutBox, LayoutBox] = {}
    routes: list[Route] = [[] for _ in edges]
    target_rows = [target.row for _, target in edges]
    for index in sorted(range(len(edges)), key=lambda index: target_rows[index]):
        source, target = edges[index]
        route = [last_waypoints.get(source, source)]
        if source in with_waypoints:
            for row in range(route[0].row + 1, target.row):
                waypoint = LayoutBox(row=row)
                route.append(waypoint)
                rows[row].append(waypoint)
        last_waypoints[source] = route[-1]
        route.append(target)
        routes[index] = route
        for upper, lower in pairwise(route):
            if lower.row == upper.row + 1:
                upper.below.append(lower)
                lower.above.append(upper)
    return routes


def _align_rows(rows: list[list[LayoutBox]]) -> None:
    """Sweep down, up and down again, and move each box toward its neighbours in the row before."""
    for downward in (True, False, True):
        sweep = rows if downward else rows[::-1]
        for row in sweep:
            _place_row(row, {box: _preferred_x(box, downward) for box in row})


def _preferred_x(box: LayoutBox, downward: bool) -> float:
    neighbours = box.above if downward else box.below
    return fmean([neighbour.x for neighbour in neighbours]) if neighbours else box.x


def _place_row(row: list[LayoutBox], preferred_x: dict[LayoutBox, float]) -> None:
    """Sort a row, and move its boxes as near to their preferred x as they can be with no overlap.

    Each box is shifted from where it would be if the row were packed tight. No two overlap if the
    shifts never decrease along the row, and isotonic regression finds the nearest such shifts.
    """
    row.sort(key=lambda box: preferred_x[box])
    packed_x = []
    left = 0.0
    for box in row:
        packed_x.append(left + box.width / 2)
        left += box.width + BOX_GAP
    shifts = [preferred_x[box] - x for box, x in zip(row, packed_x, strict=True)]
    if shifts != sorted(shifts):
        # SciPy is slow to import, and only a crowded drawing needs it.
        from scipy.optimize import isotonic_regression

        shifts = isotonic_regression(shifts).x.tolist()
    for box, x, shift in zip(row, packed_x, shifts, strict=True):
        box.x = x + shift


def _set_coordinates(rows: list[list[LayoutBox]]) -> None:
    """Stack the rows, and move the whole drawing so that it starts at the margins."""
    left = min(box.x - box.width / 2 for row in rows for box in row)
    top = MARGIN
    for row in rows:
        bottom = top + max((box.height for box in row), default=0)
        for box in row:
            box.x = box.x - left + MARGIN
            box.y = top
            box.row_bottom = bottom
        top = bottom + ROW_GAP
