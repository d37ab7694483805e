"""A model as an SVG drawing. It needs no Graphviz, and holds no script, style sheet or link.

Each input, node and output of the main graph becomes a box with a few lines of text and a tooltip.
`layout` places the boxes, and this module draws them and the edges between them.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from html import escape
from itertools import pairwise
from typing import NamedTuple
from unicodedata import east_asian_width

import onnx

from ndspark.ml.graph.editing.traversal import node_reads
from ndspark.ml.graph.model.describe import printable
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.graph.viewing.formatting import (
    attribute_text,
    load_with_inferred_types,
    operator_text,
    tensor_text,
    value_types,
)
from ndspark.ml.graph.viewing.layout import MARGIN, ROW_GAP, Edge, LayoutBox, Route, arrange

# These sizes are in pixels, for a monospaced font of `_FONT_SIZE`.
_FONT_SIZE = 11
_CHARACTER_WIDTH = 6.7
_LINE_HEIGHT = 14
_PADDING = 8
_ARROW_SPACING = 18
_ARROW_LENGTH = 7

# Text past these limits is cut from a box, and shown only in its tooltip.
_MAX_LINE_LENGTH = 44
_MAX_LINES = 7

_INPUT_FILL = "#dcfce7"
_OUTPUT_FILL = "#ffedd5"
_NODE_WITH_WEIGHTS_FILL = "#dbeafe"
_NODE_FILL = "#f1f5f9"
_BORDER_COLOUR = "#94a3b8"
_EDGE_COLOUR = "#64748b"
_HEADING_STYLE = 'fill="#0f172a" font-weight="bold"'
_DETAIL_STYLE = 'fill="#475569"'


class Svg(str):
    """SVG text, which a notebook shows as a picture."""

    def _repr_svg_(self) -> str:
        return str(self)


class _LabelledBox(NamedTuple):
    """A box with what is drawn in it. The first of its lines is the heading."""

    box: LayoutBox
    lines: list[str]
    tooltip: str
    fill: str


def to_svg(model: ModelSource | onnx.GraphProto) -> Svg:
    """Draw a model's main graph, top to bottom. The result is text, and a picture in a notebook."""
    labelled_boxes, edges = _boxes_and_edges(load_with_inferred_types(model).graph)
    boxes = [labelled.box for labelled in labelled_boxes]
    if not boxes:
        # An empty graph gives a drawing of only its margins.
        boxes = [LayoutBox()]
    routes = arrange(boxes, edges)

    boxes_and_waypoints = boxes + [box for route in routes for box in route]
    width = round(max(box.x + box.width / 2 for box in boxes_and_waypoints) + MARGIN)
    height = round(max(box.row_bottom for box in boxes_and_waypoints) + MARGIN)
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="{_FONT_SIZE}" '
        f'text-anchor="middle"><path d="M0 0h{width}v{height}H0z" fill="white"/>'
    ]
    arrow_x = _arrow_positions(routes)
    elements += [_draw_edge(route, arrow_x[route[-2], route[-1]]) for route in routes]
    elements += [_draw_box(labelled) for labelled in labelled_boxes]
    elements.append("</svg>")
    # With only ASCII in it, the text can be saved in any encoding.
    return Svg("\n".join(elements).encode("ascii", "xmlcharrefreplace").decode())


def _boxes_and_edges(graph: onnx.GraphProto) -> tuple[list[_LabelledBox], list[Edge]]:
    """Return a box for each input, node and output, and the edges between them.

    A weight or a Constant node gets no box. It is written in the boxes of the nodes that read it.
    """
    types = value_types(graph)
    constants = {tensor.name: tensor_text(tensor) for tensor in graph.initializer}
    labelled_boxes: list[_LabelledBox] = []
    edges: list[Edge] = []
    producers: dict[str, LayoutBox] = {}

    def add(labelled: _LabelledBox, reads: Iterable[str], writes: Iterable[str]) -> None:
        labelled_boxes.append(labelled)
        distinct_sources = dict.fromkeys(producers[name] for name in reads if name in producers)
        edges.extend((source, labelled.box) for source in distinct_sources)
        for name in writes:
            producers[name] = labelled.box

    for value in graph.input:
        if value.name not in constants:
            lines = [printable(value.name), types[value.name]]
            add(_make_box(lines, _INPUT_FILL), reads=[], writes=[value.name])
    for node in graph.node:
        # Attributes of only zeros and ones are mostly defaults, so they go last and are cut first.
        attributes = sorted(map(attribute_text, node.attribute), key=_is_zeros_and_ones)
        if node.op_type == "Constant" and attributes and node.output:
            constants[node.output[0]] = _value_part(attributes[0])
        else:
            add(_node_box(node, attributes, types, constants), node_reads(node), node.output)
    for value in graph.output:
        lines = [printable(value.name), constants.get(value.name, types[value.name])]
        add(_make_box(lines, _OUTPUT_FILL), reads=[value.name], writes=[])
    return labelled_boxes, edges


def _value_part(attribute: str) -> str:
    """Return the value from an attribute's `name=value`."""
    return attribute.partition("=")[2]


def _is_zeros_and_ones(attribute: str) -> bool:
    return set(_value_part(attribute)) <= set("[01, ]")


def _node_box(
    node: onnx.NodeProto,
    attributes: list[str],
    types: Mapping[str, str],
    constants: Mapping[str, str],
) -> _LabelledBox:
    """Return a box with a node's operator, weights, attributes and result types."""
    weights = [constants[name] for name in node.input if name in constants]
    result_types = ", ".join(types[name] for name in node.output if types.get(name))
    result_line = f"→ {result_types}" if result_types else ""
    lines = [operator_text(node), *weights, *attributes, result_line]
    inputs = ", ".join(map(printable, node.input))
    outputs = ", ".join(map(printable, node.output))
    fill = _NODE_WITH_WEIGHTS_FILL if weights else _NODE_FILL
    return _make_box(lines, fill, tooltip_lines=[printable(node.name), f"{inputs} → {outputs}"])


def _make_box(lines: list[str], fill: str, tooltip_lines: Iterable[str] = ()) -> _LabelledBox:
    """Return a box that fits the lines, cut if need be. Its tooltip has them all, and more."""
    tooltip = "\n".join(line for line in (*lines, *tooltip_lines) if line)
    if len(lines) > _MAX_LINES:
        lines = [*lines[: _MAX_LINES - 2], "…", lines[-1]]
    lines = [_shorten(line) for line in lines if line]
    width = max(map(_column_count, lines), default=0) * _CHARACTER_WIDTH + 2 * _PADDING
    height = len(lines) * _LINE_HEIGHT + _PADDING + 2
    return _LabelledBox(LayoutBox(width, height), lines, tooltip, fill)


def _shorten(line: str) -> str:
    return line if len(line) <= _MAX_LINE_LENGTH else line[: _MAX_LINE_LENGTH - 1] + "…"


def _column_count(line: str) -> int:
    """Return a line's width in a monospaced font, where East Asian characters take two columns."""
    return sum(2 if east_asian_width(character) in ("W", "F") else 1 for character in line)


def _arrow_positions(routes: list[Route]) -> dict[Edge, float]:
    """Return the x of each arrowhead, by the last two boxes of its route.

    The arrows into one box are spread along its top, in the order of where they come from.
    """
    arriving_from = defaultdict(list)
    for *_, previous, target in routes:
        arriving_from[target].append(previous)
    positions = {}
    for target, origins in arriving_from.items():
        spacing = min(_ARROW_SPACING, target.width / len(origins))
        middle_index = (len(origins) - 1) / 2
        for index, origin in enumerate(sorted(origins, key=lambda box: box.x)):
            positions[origin, target] = target.x + (index - middle_index) * spacing
    return positions


def _draw_edge(route: Route, arrow_x: float) -> str:
    """Draw an edge along its route. It runs straight through each row, and curves between rows.

    In an SVG path, M moves, V and H draw vertical and horizontal lines, and C draws a curve.
    """
    source, target = route[0], route[-1]
    path = f"M{source.x:.0f} {source.y + source.height:.0f}"
    style = ""
    for upper, lower in pairwise(route):
        if lower is target:
            # The line ends one pixel inside the arrowhead.
            end_x, end_y = arrow_x, lower.y - (_ARROW_LENGTH - 1)
        else:
            end_x, end_y = lower.x, lower.y
        gap_y = lower.y - ROW_GAP / 2
        if lower.row == upper.row + 1:
            path += f"V{upper.row_bottom:.0f}"
            path += f"C{upper.x:.0f} {gap_y:.0f} {end_x:.0f} {gap_y:.0f} {end_x:.0f} {end_y:.0f}"
        else:
            # The edge has no waypoints, so it goes round by the left margin, as a dashed line.
            path += f"V{upper.row_bottom + _PADDING:.0f}H{MARGIN / 2:.0f}"
            path += f"V{gap_y:.0f}H{end_x:.0f}V{end_y:.0f}"
            style = ' stroke-dasharray="4 3"'
    arrowhead = f"M{arrow_x:.0f} {target.y:.0f}l-4 -{_ARROW_LENGTH}h8z"
    return (
        f'<path d="{path}" fill="none" stroke="{_EDGE_COLOUR}"{style}/>'
        f'<path d="{arrowhead}" fill="{_EDGE_COLOUR}"/>'
    )


def _draw_box(labelled: _LabelledBox) -> str:
    box = labelled.box
    texts = []
    for index, line in enumerate(labelled.lines):
        baseline = box.y + (index + 1) * _LINE_HEIGHT + 1
        style = _HEADING_STYLE if index == 0 else _DETAIL_STYLE
        texts.append(f'<text x="{box.x:.0f}" y="{baseline:.0f}" {style}>{escape(line)}</text>')
    return (
        f'<g><title>{escape(labelled.tooltip)}</title><rect x="{box.x - box.width / 2:.0f}" '
        f'y="{box.y:.0f}" width="{box.width:.0f}" height="{box.height:.0f}" rx="6" '
        f'fill="{labelled.fill}" stroke="{_BORDER_COLOUR}"/>{"".join(texts)}</g>'
    )
