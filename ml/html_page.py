"""Build the HTML pages of `evaluate`, `compare` and `compress`.

A page has no script and loads nothing, so it can be mailed, or shown in a notebook. Each function
returns a piece of HTML, and escapes the text that it is given, which may come from a user's data.
"""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

__all__ = [
    "TableCell",
    "definitions",
    "document",
    "escape",
    "folded",
    "heading",
    "jpeg",
    "paragraph",
    "table",
]

# A notebook applies a page's style to the whole notebook, so every selector starts with the class
# of the page's own element.
_BASE_STYLE = """
.ndspark { font: 14px/1.45 system-ui, sans-serif; color: #1d2733; background: #fff;
    max-width: 920px; margin: 0 auto; padding: 12px; overflow-wrap: anywhere; text-align: left }
.ndspark h1 { font-size: 23px; margin: 0 0 4px }
.ndspark h2 { font-size: 16px; margin: 24px 0 4px }
.ndspark p { margin: 4px 0; color: #556070 }
.ndspark p.lead { font-size: 16px; color: inherit }
.ndspark :is(h1, p, td).worse { color: #b3261e; font-weight: 600 }
.ndspark :is(h1, p, td).within { color: #1a7340 }
.ndspark :is(h1, p, td).uncertain { color: #8a5a00 }
.ndspark dl { display: grid; grid-template-columns: max-content 1fr; gap: 2px 16px; margin: 14px 0 }
.ndspark dt { color: #556070; font-weight: 400; float: none; width: auto; padding: 0 }
.ndspark dd { margin: 0; float: none; width: auto; padding: 0; white-space: pre-wrap }
.ndspark summary { display: list-item; cursor: pointer; margin-top: 8px; color: #1f6fd0 }
.ndspark small { display: block; color: #556070; font-size: 12px; font-weight: 400 }
.ndspark .scrolls { overflow-x: auto; max-width: 100% }
.ndspark table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }
.ndspark .ruled { width: 100% }
.ndspark .ruled :is(th, td) { padding: 4px 0 4px 8px; border-bottom: 1px solid #e3e7ec;
    text-align: left; vertical-align: top; overflow-wrap: normal }
.ndspark .numbers :is(th, td) { text-align: right }
.ndspark .numbers td { white-space: nowrap }
.ndspark .ruled :is(th, td):first-child { text-align: left; padding-left: 0; white-space: normal;
    overflow-wrap: anywhere; min-width: 5em }
@media (max-width: 480px) {
  .ndspark .ruled { font-size: 12px }
  .ndspark .ruled small { font-size: 11px }
  .ndspark .wide tr { display: flex; flex-wrap: wrap; border-bottom: 1px solid #e3e7ec }
  .ndspark .wide :is(th, td) { flex: 1 1 64px; padding-left: 6px; border: 0; white-space: normal }
  .ndspark .wide :is(th, td):first-child { flex-basis: 100%; padding-bottom: 0; font-weight: 600 }
}
"""

# Without these classes, a notebook's MathJax reads the text between two dollar signs as a formula.
_NO_MATHJAX = "tex2jax_ignore mathjax_ignore"

# On a phone, a table with more columns than this gives each row's first cell a line of its own.
_MAX_COLUMNS_ON_A_PHONE = 3


@dataclass(frozen=True)
class TableCell:
    """A table's cell that needs more than plain text."""

    text: str
    note: str = ""  # It is shown below the text, in small type.
    css_class: str = ""


def document(title: str, sections: Iterable[str], *, css_class: str, style: str) -> str:
    """Return a whole page that holds these pieces of HTML.

    `style` is the page's own CSS. Start each of its selectors with `css_class`, so that it cannot
    change another kind of page in the same notebook.
    """
    return (
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>ndspark: {escape(title)}</title><style>{_BASE_STYLE}{style}</style></head>"
        f'<body><div class="ndspark {css_class} {_NO_MATHJAX}">{"".join(sections)}</div>'
        "</body></html>"
    )


def heading(text: str, level: int = 2, css_class: str = "") -> str:
    """Return a section's heading, or at level 1 the page's."""
    return f"<h{level}{_class_attribute(css_class)}>{escape(text)}</h{level}>"


def paragraph(text: str, css_class: str = "") -> str:
    """Return a paragraph, or nothing if the text is empty."""
    return f"<p{_class_attribute(css_class)}>{escape(text)}</p>" if text else ""


def jpeg(content: bytes) -> str:
    """Return a picture that holds the bytes of a JPEG file."""
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(content).decode()}">'


def definitions(texts: Mapping[str, str]) -> str:
    """Return a list of short texts, each beside its title."""
    items = (f"<dt>{escape(title)}</dt><dd>{escape(text)}</dd>" for title, text in texts.items())
    return f"<dl>{''.join(items)}</dl>"


def folded(title: str, sections: Iterable[str]) -> str:
    """Return these pieces of HTML, hidden until the reader clicks on the title."""
    return f"<details><summary>{escape(title)}</summary>{''.join(sections)}</details>"


def table(
    header: Sequence[str], rows: Iterable[Sequence[str | TableCell]], *, numbers: bool = False
) -> str:
    """Return a table as wide as the page, whose first column names the rows.

    With `numbers`, the other columns are aligned to the right, and their cells do not wrap.
    """
    classes = ["ruled"]
    if numbers:
        classes.append("numbers")
    if len(header) > _MAX_COLUMNS_ON_A_PHONE:
        classes.append("wide")
    head = "".join(f"<th>{escape(name)}</th>" for name in header)
    body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
    element = f'<table class="{" ".join(classes)}"><tr>{head}</tr>{body}</table>'
    return f'<div class="scrolls">{element}</div>'


def _cell(cell: str | TableCell) -> str:
    if isinstance(cell, str):
        cell = TableCell(cell)
    note = f"<small>{escape(cell.note)}</small>" if cell.note else ""
    return f"<td{_class_attribute(cell.css_class)}>{escape(cell.text)}{note}</td>"


def _class_attribute(css_class: str) -> str:
    return f' class="{escape(css_class)}"' if css_class else ""
