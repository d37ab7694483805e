"""The report's charts, as SVG. Every piece of text is escaped here, where it is written.

All coordinates are pixels from the top left. The colours of the classes are in the page's style.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

# A scatter chart's size, and the edges of the area in which it plots.
_WIDTH, _HEIGHT = 440, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 425, 22, 226
_LEGEND_LEFT, _LEGEND_SPACING = 164, 88

# A heat map's width, the edges of its cells, and the height of a site's row.
_MAP_WIDTH, _MAP_LEFT, _MAP_RIGHT, _MAP_TOP, _ROW_HEIGHT = 910, 250, 890, 22, 18
_MAX_NAME_LENGTH = 36
_SHARE_TICKS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
_MIN_SHARE = 0.002  # The axis is logarithmic, so a smaller share, such as zero, is drawn here.
_LOSS_COLOURS = np.array([(247, 250, 240), (253, 219, 140), (240, 130, 70), (140, 20, 60)])


@dataclass(frozen=True)
class ChartPoint:
    """A point of a scatter chart. One with a label is drawn larger, and appears in the legend."""

    x: float
    y: float
    style: str  # "tried", "chosen" or "original", which a line joins, or "baseline", which it skips
    label: str = ""


def scatter(points: Sequence[ChartPoint], x_title: str, y_title: str) -> str:
    """Draw points on linear axes. The horizontal one starts at zero."""
    x_ticks, to_x = _linear_axis([0, *(point.x for point in points)], _LEFT, _RIGHT)
    y_ticks, to_y = _linear_axis([point.y for point in points], _BOTTOM - 12, _TOP + 12)
    parts = [_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, x_title), _text(4, 11, y_title, "start")]
    for tick in x_ticks:
        parts.append(_text(to_x(tick), _BOTTOM + 21, f"{tick:g}"))
    for tick in y_ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {to_y(tick):.1f}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 8, to_y(tick) + 4, f"{tick:g}", "end"))

    joined = sorted((point for point in points if point.style != "baseline"), key=lambda p: p.x)
    corners = " ".join(f"{to_x(point.x):.1f},{to_y(point.y):.1f}" for point in joined)
    parts.append(f'<polyline points="{corners}"/>')
    for point in points:
        radius = 5 if point.label else 2.5
        tooltip = f"{point.x:.4g}, {point.y:.4g}"
        parts.append(_circle(to_x(point.x), to_y(point.y), radius, point.style, tooltip))

    # Labels beside their points would overlap, so they go in a legend.
    for index, point in enumerate(point for point in points if point.label):
        x = _LEGEND_LEFT + _LEGEND_SPACING * index
        parts += [_circle(x, 7, 5, point.style), _text(x + 9, 11, point.label, "start")]
    return _svg(_WIDTH, _HEIGHT, f"{y_title} against {x_title}", parts)


def heat_map(sites: Sequence[dict[str, Any]]) -> str:
    """Draw a row for each of a report's sites: its loss at each size, and the size it was given."""
    scales = _HeatMapScales.covering(sites)
    parts = [
        _text(scales.x(share), 13, f"{share * 100:g}%")
        for share in _SHARE_TICKS
        if scales.x(share) >= _MAP_LEFT
    ]
    for index, site in enumerate(sites):
        parts += _heat_map_row(site, _MAP_TOP + index * _ROW_HEIGHT, scales)

    legend_top = _MAP_TOP + len(sites) * _ROW_HEIGHT + 10
    parts.append(_text(_MAP_LEFT - 8, legend_top + 11, "loss", "end"))
    for index, loss in enumerate(np.geomspace(scales.min_loss, scales.max_loss, 6)):
        x = _MAP_LEFT + index * 100
        parts.append(_rectangle(x, legend_top, 26, 13, scales.colour(loss)))
        parts.append(_text(x + 31, legend_top + 11, f"{loss:.1g}", "start"))
    return _svg(_MAP_WIDTH, legend_top + 22, "Loss by site and size", parts)


@dataclass(frozen=True)
class _HeatMapScales:
    """A heat map's two logarithmic scales: from a share to a position, and a loss to a colour."""

    min_share: float
    min_loss: float
    max_loss: float

    @classmethod
    def covering(cls, sites: Sequence[dict[str, Any]]) -> "_HeatMapScales":
        points = [point for site in sites for point in site["sensitivity"]]
        shares = [entry["share"] for entry in (*sites, *points)]
        min_share = min(max(min(shares), _MIN_SHARE), 0.5) * 0.8  # This leaves a margin.
        losses = [point["loss"] for point in points if 0 < point["loss"] < math.inf] or [1.0]
        max_loss = max(losses)
        # The colours span at least one power of ten, and at most five.
        min_loss = min(max(min(losses), max_loss * 1e-5), max_loss / 10)
        return cls(min_share, min_loss, max_loss)

    def x(self, share: float) -> float:
        share = min(max(share, _MIN_SHARE), 1)
        return _MAP_RIGHT - (_MAP_RIGHT - _MAP_LEFT) * math.log(share) / math.log(self.min_share)

    def colour(self, loss: float) -> str:
        level = math.log(max(loss, self.min_loss) / self.min_loss, self.max_loss / self.min_loss)
        stops = np.linspace(0, 1, len(_LOSS_COLOURS))
        red, green, blue = (round(np.interp(level, stops, channel)) for channel in _LOSS_COLOURS.T)
        return f"rgb({red},{green},{blue})"


def _heat_map_row(site: dict[str, Any], top: float, scales: _HeatMapScales) -> list[str]:
    name = site["name"]
    short_name = name if len(name) <= _MAX_NAME_LENGTH else "…" + name[1 - _MAX_NAME_LENGTH :]
    parts = [_text(_MAP_LEFT - 8, top + 13, short_name, "end")]
    points = sorted(site["sensitivity"], key=lambda point: point["share"])
    centres = [scales.x(point["share"]) for point in points]
    # Each cell reaches halfway to its neighbours, and the last one to the edge.
    halfway = [(left + right) / 2 for left, right in itertools.pairwise(centres)]
    edges = [max(centres[0] - 20, _MAP_LEFT), *halfway, _MAP_RIGHT]
    for point, (left, right) in zip(points, itertools.pairwise(edges), strict=True):
        tooltip = f"{name}: {point['choice']} at {point['share']:.1%}, loss {point['loss']:.3g}"
        width = max(right - left - 1, 1)
        colour = scales.colour(point["loss"])
        parts.append(_rectangle(left, top, width, _ROW_HEIGHT - 1, colour, tooltip))
    parts.append(_circle(scales.x(site["share"]), top + 8.5, 5, "chosen"))
    return parts


def _linear_axis(
    values: Sequence[float], start: float, end: float
) -> tuple[list[float], Callable[[float], float]]:
    """Return round ticks that span the values, and the map from a value to its position."""
    span = max(values) - min(values)
    if span == 0:
        span = abs(values[0]) / 100 if values[0] else 1
    # The step is 1, 2 or 5 times a power of ten: the smallest that gives at most five intervals.
    power = 10 ** math.floor(math.log10(span / 4))
    step = next(power * digit for digit in (1, 2, 5, 10) if span / (power * digit) <= 5)
    first = math.floor(min(values) / step)
    last = max(math.ceil(max(values) / step), first + 1)
    ticks = [round(multiple * step, 12) for multiple in range(first, last + 1)]
    return ticks, lambda value: start + (end - start) * (value / step - first) / (last - first)


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _circle(x: float, y: float, radius: float, style: str, tooltip: str = "") -> str:
    attributes = f'class="{style}" cx="{x:.1f}" cy="{y:.1f}" r="{radius}"'
    return f"<circle {attributes}>{_tooltip(tooltip)}</circle>"


def _rectangle(
    x: float, y: float, width: float, height: float, colour: str, tooltip: str = ""
) -> str:
    attributes = f'x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"'
    return f"<rect {attributes}>{_tooltip(tooltip)}</rect>"


def _tooltip(text: str) -> str:
    return f"<title>{escape(text)}</title>" if text else ""


def _svg(width: int, height: int, label: str, parts: list[str]) -> str:
    size = f'viewBox="0 0 {width} {height}" width="{width}"'
    return f'<svg {size} role="img" aria-label="{escape(label)}">{"".join(parts)}</svg>'
