"""One model's findings, or two's, as one HTML page. It has no script and loads nothing."""

import base64
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ndspark.ml import html_page
from ndspark.ml.evaluation.examples import Example
from ndspark.ml.evaluation.findings import Findings
from ndspark.ml.html_page import TableCell, escape, heading, paragraph
from ndspark.ml.metrics.measure import Remark

_MOST_CLASSES = 20  # in a matrix on the page
_STYLE = """
.nd-metrics .worse { color: #b3261e; font-weight: 600 }
.nd-metrics .within { color: #1a7340 }
.nd-metrics .uncertain { color: #8a5a00 }
.nd-metrics .beside { display: flex; flex-wrap: wrap; gap: 8px 28px }
.nd-metrics .matrix { font-size: 12px; white-space: nowrap }
.nd-metrics .matrix td { min-width: 22px; padding: 2px 3px; text-align: center;
    border: 1px solid #fff }
.nd-metrics .matrix th { font-weight: 400; text-align: right; padding: 0 4px }
.nd-metrics .matrix thead th { vertical-align: bottom; text-align: center; padding: 4px 0 }
.nd-metrics .matrix thead span { writing-mode: vertical-rl; rotate: 180deg }
.nd-metrics .cards { display: grid; gap: 10px; margin-top: 8px;
    grid-template-columns: repeat(auto-fill, minmax(min(280px, 100%), 1fr)) }
.nd-metrics .card { border: 1px solid #e3e7ec; border-radius: 6px; padding: 8px 10px }
.nd-metrics .card p { color: inherit; white-space: pre-wrap }
.nd-metrics .photo { position: relative; width: fit-content; margin: 4px 0 }
.nd-metrics .photo img { display: block; max-width: 100%; min-width: 112px }
.nd-metrics .photo svg { position: absolute; inset: 0; width: 100%; height: 100%;
    font-size: 11px }
.nd-metrics rect { fill: none; stroke: currentColor; stroke-width: 2 }
.nd-metrics text { fill: currentColor; stroke: #fff; stroke-width: 3; paint-order: stroke }
.nd-metrics .truth { color: #1a7340 }
.nd-metrics .truth rect { stroke-width: 1; stroke: #3fdc84 }
.nd-metrics .side0 { color: #1f6fd0 }
.nd-metrics .side1 { color: #c2500f }
.nd-metrics .side1 rect { stroke-dasharray: 5 3 }
"""


@dataclass(frozen=True)
class Table:
    """The page and the terminal show the same tables."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[TableCell]]
    note: str = ""


def figure(value: float) -> str:
    return (
        "none"
        if math.isnan(value)
        else f"{value:.4f}"
        if 0.01 <= abs(value) < 100
        else f"{value:.4g}"
    )


def points(value: float) -> str:
    return "none" if math.isnan(value) else f"{round(value, 2) + 0:.2f}"


def between(low: float, high: float, shown: Callable[[float], str] = figure) -> str:
    return f"{shown(low)} to {shown(high)}" if math.isfinite(low - high) else "no interval"


def slice_name(value: Any) -> str:
    """Show a value so that an empty text or one with control characters can be seen."""
    plain = isinstance(value, str) and value.isprintable() and value.strip() == value != ""
    text = value if plain else json.dumps(value, ensure_ascii=False)
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:81])
    return text if len(text) <= 80 else text[:79] + "…"


def counted(found: Findings) -> str:
    words = {"skipped": "skipped for a null", "errors": "could not be scored"}
    words |= {"rows": "rows", "cut": "with a text cut at the model's limit"}
    return ", ".join(f"{n:,} {words[name]}" for name, n in found.counts().items() if n) + "."


def _sides(found: Findings) -> list[str]:
    return ["Baseline", "Candidate"] if len(found.models) > 1 else ["Model"]


def models(found: Findings) -> Table:
    rows = []
    for side, name in enumerate(_sides(found)):
        facts = found.model(side)
        size = facts["bytes"] / 1e3
        shown = f"{size / 1e3:,.1f} MB" if size >= 1e3 else f"{size:.1f} kB"
        first = TableCell(name, (facts["model"] or "").rpartition("/")[2])
        figures = (shown, f"{facts['parameters']:,}", f"{facts['latency_ms']:.3g} ms")
        rows.append([first, *map(TableCell, figures)])
    note = "Latency is one task's time for a row, with its preprocessing."
    return Table("Size and speed", ["", "Size", "Parameters", "Latency"], rows, note)


def render(
    found: Findings, title: str, style: str, lines: Sequence[str], tables: Sequence[Table]
) -> str:
    sections = [heading(title, 1, style), *map(paragraph, lines)]
    for table in tables:
        sections += [heading(table.title), paragraph(table.note)]
        sections.append(html_page.table(table.header, table.rows, numbers=True))
    sections += [*_confusions(found), *_examples(found)]
    return html_page.document(title, sections, css_class="nd-metrics", style=_STYLE)


def _confusions(found: Findings) -> Iterator[str]:
    if not (each := found.confusions()):
        return
    classes = list(dict.fromkeys(pair[side] for side in (0, 1) for cells in each for pair in cells))
    note = "True classes down, and the model's across."
    if len(classes) > _MOST_CLASSES:
        mistakes = Counter({pair: n for pair, n in each[-1].items() if pair[0] != pair[1]})
        ranked = [name for pair, _ in mistakes.most_common() for name in pair] + classes
        note += f" These are the {_MOST_CLASSES} most confused of {len(classes):,}."
        classes = list(dict.fromkeys(ranked))[:_MOST_CLASSES]
    yield f'<h2>Confusion matrix</h2>{paragraph(note)}<div class="beside">'
    for name, cells in zip(_sides(found), each, strict=False):
        yield f'<div class="scrolls"><b>{name * (len(each) > 1)}</b>{_matrix(cells, classes)}</div>'
    yield "</div>"


def _matrix(cells: Mapping[tuple[str, str], int], classes: Sequence[str]) -> str:
    def short(name: str) -> str:
        text = name if len(name) <= 14 else name[:13] + "…"
        return f'<span title="{escape(name)}">{escape(text)}</span>'

    totals, rows = Counter[str](), []
    for (true, _), count in cells.items():
        totals[true] += count
    for true in classes:
        row = []
        for guess in classes:
            count = cells.get((true, guess), 0)
            shade = 0.04 + 0.5 * math.sqrt(count / max(totals[true], 1))
            colour = (
                f"rgba({'31,111,208' if true == guess or not count else '217,80,43'},{shade:.2f})"
            )
            row.append(f'<td style="background:{colour}">{f"{count:,}" if count else ""}</td>')
        rows.append(f"<tr><th>{short(true)}</th>{''.join(row)}</tr>")
    header = "".join(f"<th>{short(name)}</th>" for name in classes)
    return f'<table class="matrix"><thead><tr><th></th>{header}</tr></thead>{"".join(rows)}</table>'


def _examples(found: Findings) -> Iterator[str]:
    two = len(found.models) > 1
    yield f"<h2>{'The rows that changed most' if two else 'The rows that are most wrong'}</h2>"
    cards = "".join(_card(found, example) for example in found.state.examples)
    yield f'<div class="cards">{cards}</div>' if cards else paragraph("There are none.")


def _card(found: Findings, example: Example) -> str:
    place = [example.name] if example.name else []
    if example.group is not None:
        place.append(f"{found.by}: {slice_name(found.values[example.group])}")
    parts = [f"<small>{escape(' · '.join(place))}</small>", *map(paragraph, example.texts)]
    if example.picture:
        source = "data:image/jpeg;base64," + base64.b64encode(example.picture).decode()
        parts.append(
            f'<div class="photo"><img alt="" src="{source}">{_boxes(example.remarks)}</div>'
        )
    lines = [("truth", "Label", example.remarks[0].truth)]
    for side, (name, remark) in enumerate(zip(_sides(found), example.remarks, strict=True)):
        lines.append((f"side{side}", name, remark.text))
    parts += [
        f'<div><b class="{s}">{name}</b> {escape(text)}</div>' for s, name, text in lines if text
    ]
    return f'<div class="card">{"".join(parts)}</div>'


def _boxes(remarks: Sequence[Remark]) -> str:
    """The baseline's names stand at the top of its boxes, and the candidate's at the foot."""
    layers = [("truth", remarks[0].true_boxes)]
    layers += [(f"side{side}", remark.boxes) for side, remark in enumerate(remarks)]
    shapes = []
    for style, boxes in layers:
        for box, name in boxes:
            left, top, right, bottom = (100 * min(max(side, 0), 1) for side in box)
            size = f'width="{max(right - left, 0):.1f}%" height="{max(bottom - top, 0):.1f}%"'
            shape = f'<rect x="{left:.1f}%" y="{top:.1f}%" {size}/><title>{escape(name)}</title>'
            if style != "truth" and right - left > 15:
                y, dy = (top, 11) if style == "side0" else (bottom, -4)
                place = f'x="{left:.1f}%" y="{y:.1f}%" dx="3" dy="{dy}"'
                shape += f"<text {place}>{escape(name[:20])}</text>"
            shapes.append(f'<g class="{style}">{shape}</g>')
    return f"<svg>{''.join(shapes)}</svg>" if shapes else ""
