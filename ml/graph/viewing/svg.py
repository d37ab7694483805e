"""A model as a drawing. It needs no Graphviz, and holds no script, style sheet or link."""

from collections import defaultdict
from html import escape
from itertools import pairwise
from typing import NamedTuple
from unicodedata import east_asian_width

import onnx

from ndspark.ml.graph.model.describe import node_reads, shown
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.graph.viewing.layout import GAP_Y, MARGIN, Box, arrange
from ndspark.ml.graph.viewing.text import (
    attribute_text,
    operator_text,
    tensor_text,
    typed_outline,
    value_types,
)

_CHARACTER, _LINE, _PADDING = 6.7, 14, 8  # pixels, for an 11 px monospaced font
_LONGEST, _MOST_LINES = 44, 7
_INPUT, _OUTPUT, _WEIGHTED, _PLAIN = "#dcfce7", "#ffedd5", "#dbeafe", "#f1f5f9"


class Svg(str):
    """SVG text, which a notebook shows as a picture."""

    def _repr_svg_(self) -> str:
        return str(self)


class _Card(NamedTuple):
    box: Box
    lines: list[str]
    tooltip: str
    colour: str


def _card(lines: list[str], colour: str, *details: str) -> _Card:
    """The first line is the heading. What does not fit, and the details, go in the tooltip."""
    kept = lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 2], "…", lines[-1]]
    kept = [line if len(line) <= _LONGEST else line[: _LONGEST - 1] + "…" for line in kept if line]
    columns = max((sum(1 + (east_asian_width(c) in "WF") for c in s) for s in kept), default=0)
    box = Box(columns * _CHARACTER + 2 * _PADDING, len(kept) * _LINE + _PADDING + 2)
    return _Card(box, kept, "\n".join(filter(None, [*lines, *details])), colour)


def _is_plain(attribute: str) -> bool:
    return set(attribute.partition("=")[2]) <= set("[01, ]")


def _cards(graph: onnx.GraphProto) -> tuple[list[_Card], list[tuple[Box, Box]]]:
    """Return a card for each input, node and output. Constants are written on their readers."""
    types = value_types(graph)
    constants = {tensor.name: tensor_text(tensor) for tensor in graph.initializer}
    cards: list[_Card] = []
    edges: list[tuple[Box, Box]] = []
    makers: dict[str, Box] = {}

    def add(card: _Card, reads: list[str], writes: list[str]) -> None:
        cards.append(card)
        tails = dict.fromkeys(makers[name] for name in reads if name in makers)
        edges.extend((tail, card.box) for tail in tails)
        makers.update(dict.fromkeys(writes, card.box))

    for name in (value.name for value in graph.input if value.name not in constants):
        add(_card([shown(name), types[name]], _INPUT), [], [name])
    for node in graph.node:
        # Attributes of only zeros and ones are mostly defaults, so they are the first to be cut.
        attributes = sorted(map(attribute_text, node.attribute), key=_is_plain)
        if node.op_type == "Constant" and attributes and node.output:
            constants[node.output[0]] = attributes[0].partition("=")[2]
            continue
        weights = [constants[name] for name in node.input if name in constants]
        result = ", ".join(filter(None, map(types.get, node.output)))
        lines = [operator_text(node), *weights, *attributes, f"→ {result}" if result else ""]
        flow = " → ".join(", ".join(map(shown, side)) for side in (node.input, node.output))
        card = _card(lines, _WEIGHTED if weights else _PLAIN, shown(node.name), flow)
        add(card, node_reads(node), list(node.output))
    for name in (value.name for value in graph.output):
        add(_card([shown(name), constants.get(name, types[name])], _OUTPUT), [name], [])
    return cards, edges


def _tips(ways: list[list[Box]]) -> dict[tuple[Box, Box], float]:
    """Spread the arrows along the top of each box, in the order of where they come from."""
    arriving = defaultdict(list)
    for *_, last, head in ways:
        arriving[head].append(last)
    return {
        (last, head): head.x + (place - (len(lasts) - 1) / 2) * min(18, head.width / len(lasts))
        for head, lasts in arriving.items()
        for place, last in enumerate(sorted(lasts, key=lambda box: box.x))
    }


def _way(way: list[Box], x: float) -> str:
    """Draw an edge down its lanes, curving only between rows, to an arrow at `x`."""
    start, head = way[0], way[-1]
    path, style = f"M{start.x:.0f} {start.y + start.height:.0f}", ""
    for upper, lower in pairwise(way):
        end_x, end_y = (x, lower.y - 6) if lower is head else (lower.x, lower.y)
        middle = lower.y - GAP_Y / 2
        if lower.row > upper.row + 1:  # it has no lanes
            path += f"V{upper.bottom + 8:.0f}H{MARGIN / 2:.0f}V{middle:.0f}H{x:.0f}V{end_y:.0f}"
            style = ' stroke-dasharray="4 3"'
            continue
        path += f"V{upper.bottom:.0f}C{upper.x:.0f} {middle:.0f} {end_x:.0f} {middle:.0f} "
        path += f"{end_x:.0f} {end_y:.0f}"
    return (
        f'<path d="{path}" fill="none" stroke="#64748b"{style}/>'
        f'<path d="M{x:.0f} {head.y:.0f}l-4 -7h8z" fill="#64748b"/>'
    )


def _drawn(card: _Card) -> str:
    box = card.box
    texts = (
        f'<text x="{box.x:.0f}" y="{box.y + (index + 1) * _LINE + 1:.0f}" '
        + ('fill="#475569">' if index else 'fill="#0f172a" font-weight="bold">')
        + f"{escape(line)}</text>"
        for index, line in enumerate(card.lines)
    )
    return (
        f'<g><title>{escape(card.tooltip)}</title><rect x="{box.x - box.width / 2:.0f}" '
        f'y="{box.y:.0f}" width="{box.width:.0f}" height="{box.height:.0f}" rx="6" '
        f'fill="{card.colour}" stroke="#94a3b8"/>{"".join(texts)}</g>'
    )


def to_svg(model: ModelSource | onnx.GraphProto) -> Svg:
    """Draw a model's main graph, top to bottom. The result is text, and a picture in a notebook."""
    cards, edges = _cards(typed_outline(model).graph)
    boxes = [card.box for card in cards] or [Box()]
    ways = arrange(boxes, edges)
    placed = [*boxes, *(box for way in ways for box in way)]
    width = round(max(box.x + box.width / 2 for box in placed) + MARGIN)
    height = round(max(box.bottom for box in placed) + MARGIN)
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="11" '
        f'text-anchor="middle"><path d="M0 0h{width}v{height}H0z" fill="white"/>'
    )
    tips = _tips(ways)
    arrows = (_way(way, tips[way[-2], way[-1]]) for way in ways)
    drawing = "\n".join([head, *arrows, *map(_drawn, cards), "</svg>"])
    return Svg(drawing.encode("ascii", "xmlcharrefreplace").decode())
