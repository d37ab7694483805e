"""The HTML page of `evaluate` and `compare`: tables, confusion matrices and example rows."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from ndspark.ml import html_page
from ndspark.ml.evaluation import search_page
from ndspark.ml.evaluation.examples import ExampleRow, QueryExample
from ndspark.ml.evaluation.formatting import format_name, shorten
from ndspark.ml.evaluation.results import EvaluationResults
from ndspark.ml.evaluation.tables import ResultTable, model_titles, sources
from ndspark.ml.html_page import escape, heading, paragraph
from ndspark.ml.metrics.row_errors import NamedBox, RowCaption

_Cells = Mapping[tuple[str, str], int]  # It counts each pair of a true and a predicted class.

_MAX_MATRIX_CLASSES = 20
_MAX_MATRIX_NAME_LENGTH = 14
_BLUE, _RED = "31,111,208", "217,80,43"  # These are RGB, for right and for wrong predictions.

_MAX_BOX_NAME_LENGTH = 20
_MIN_NAMED_BOX_WIDTH = 15  # A box of fewer percent of the photo has no room for its name.

# These CSS classes give the colours of the label, and of each model.
_TRUTH_CLASS = "truth"
_MODEL_CLASSES = ("first-model", "second-model")

_STYLE = """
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
.nd-metrics .first-model { color: #1f6fd0 }
.nd-metrics .second-model { color: #c2500f }
.nd-metrics .second-model rect { stroke-dasharray: 5 3 }
"""


def render_page(
    results: EvaluationResults,
    title: str,
    tables: Sequence[ResultTable],
    *,
    findings: Sequence[str] = (),
    explanations: Sequence[str] = (),
    title_status: str = "",
) -> str:
    """Return the whole page. `title_status` colours the title, as "worse" or "within"."""
    sections = [
        heading(title, level=1, css_class=title_status),
        *(paragraph(finding, "lead") for finding in findings),
        paragraph(" ".join(explanations)),
        html_page.definitions(sources(results)),
    ]
    for table in tables:
        sections += [heading(table.title), paragraph(table.note)]
        sections.append(html_page.table(table.header, table.rows, numbers=True))
    sections += [_confusion_section(results), _examples_section(results)]
    return html_page.document(
        title, sections, css_class="nd-metrics", style=_STYLE + search_page.STYLE
    )


def _confusion_section(results: EvaluationResults) -> str:
    """Return the models' confusion matrices side by side, or nothing if they have none."""
    matrices = results.confusion_cells()
    if not matrices:
        return ""
    pairs = [pair for cells in matrices for pair in cells]
    names = [true for true, _ in pairs] + [predicted for _, predicted in pairs]
    classes = list(dict.fromkeys(names))
    note = "True classes down, and the model's across."
    if len(classes) > _MAX_MATRIX_CLASSES:
        note += f" These are the {_MAX_MATRIX_CLASSES} most confused of {len(classes):,}."
        classes = _most_confused(matrices[-1], classes)

    blocks = []
    for title, cells in zip(model_titles(results), matrices, strict=False):
        caption = title if len(matrices) > 1 else ""
        blocks.append(f'<div class="scrolls"><b>{caption}</b>{_matrix(cells, classes)}</div>')
    side_by_side = f'<div class="beside">{"".join(blocks)}</div>'
    return heading("Confusion matrix") + paragraph(note) + side_by_side


def _most_confused(cells: _Cells, classes: Sequence[str]) -> list[str]:
    """Return the classes of the commonest mistakes, and then others, as many as the page shows."""
    mistakes = Counter({pair: count for pair, count in cells.items() if pair[0] != pair[1]})
    confused = [name for pair, _ in mistakes.most_common() for name in pair]
    return list(dict.fromkeys([*confused, *classes]))[:_MAX_MATRIX_CLASSES]


def _matrix(cells: _Cells, classes: Sequence[str]) -> str:
    true_totals = Counter[str]()
    for (true, _), count in cells.items():
        true_totals[true] += count
    rows = []
    for true in classes:
        row = [
            _matrix_cell(cells.get((true, predicted), 0), true_totals[true], true == predicted)
            for predicted in classes
        ]
        rows.append(f"<tr>{_class_header(true)}{''.join(row)}</tr>")
    header = f"<thead><tr><th></th>{''.join(map(_class_header, classes))}</tr></thead>"
    return f'<table class="matrix">{header}{"".join(rows)}</table>'


def _class_header(name: str) -> str:
    short_name = shorten(name, _MAX_MATRIX_NAME_LENGTH)
    return f'<th><span title="{escape(name)}">{escape(short_name)}</span></th>'


def _matrix_cell(count: int, row_total: int, on_diagonal: bool) -> str:
    """Shade a cell by the root of its share of the row, so that rare mistakes still show."""
    opacity = 0.04 + 0.5 * math.sqrt(count / max(row_total, 1))
    colour = _RED if count and not on_diagonal else _BLUE
    text = f"{count:,}" if count else ""
    return f'<td style="background:rgba({colour},{opacity:.2f})">{text}</td>'


def _examples_section(results: EvaluationResults) -> str:
    is_comparison = len(results.models) > 1
    if results.search is None:
        title = "The rows that changed most" if is_comparison else "The rows that scored worst"
    elif is_comparison:
        title = "The queries whose results changed most"
    else:
        title = "The queries that scored worst"
    cards = "".join(_example_card(results, example) for example in results.totals.examples)
    body = f'<div class="cards">{cards}</div>' if cards else paragraph("There are none.")
    return heading(title) + body


def _example_card(results: EvaluationResults, example: ExampleRow) -> str:
    identifiers = [example.name] if example.name else []
    if example.slice_id is not None:
        identifiers.append(f"{results.by}: {format_name(results.slice_values[example.slice_id])}")
    parts = [f"<small>{escape(' · '.join(identifiers))}</small>", *map(paragraph, example.texts)]
    if example.photo:
        overlay = _box_overlay(example.captions)
        parts.append(f'<div class="photo">{html_page.jpeg(example.photo)}{overlay}</div>')
    parts.append(_caption_line(_TRUTH_CLASS, "Label", example.captions[0].label))
    for index, title in enumerate(model_titles(results)):
        parts.append(
            _caption_line(_MODEL_CLASSES[index], title, example.captions[index].prediction)
        )
    if isinstance(example, QueryExample):
        parts.append(search_page.result_lists(example.results))
    return f'<div class="card">{"".join(parts)}</div>'


def _caption_line(css_class: str, title: str, text: str | None) -> str:
    return f'<div><b class="{css_class}">{title}</b> {escape(text)}</div>' if text else ""


def _box_overlay(captions: Sequence[RowCaption]) -> str:
    """Return an SVG of the true boxes and of each model's, to lay over the photo."""
    shapes = [_box_shape(box, _TRUTH_CLASS) for box in captions[0].true_boxes]
    for css_class, caption in zip(_MODEL_CLASSES, captions, strict=False):
        shapes += [_box_shape(box, css_class) for box in caption.predicted_boxes]
    return f"<svg>{''.join(shapes)}</svg>" if shapes else ""


def _box_shape(box: NamedBox, css_class: str) -> str:
    """Draw one box. The first model's name is at its top, and the second's at its foot."""
    corners, name = box
    left, top, right, bottom = (100 * min(max(share, 0), 1) for share in corners)
    size = f'width="{max(right - left, 0):.1f}%" height="{max(bottom - top, 0):.1f}%"'
    shape = f'<rect x="{left:.1f}%" y="{top:.1f}%" {size}/><title>{escape(name)}</title>'
    if css_class != _TRUTH_CLASS and right - left > _MIN_NAMED_BOX_WIDTH:
        edge, pixels_below_edge = (top, 11) if css_class == _MODEL_CLASSES[0] else (bottom, -4)
        position = f'x="{left:.1f}%" y="{edge:.1f}%" dx="3" dy="{pixels_below_edge}"'
        shape += f"<text {position}>{escape(name[:_MAX_BOX_NAME_LENGTH])}</text>"
    return f'<g class="{css_class}">{shape}</g>'
