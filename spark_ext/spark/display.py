"""A table's first rows for a notebook, with thumbnails on which boxes and masks are drawn."""

import base64
import html
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image as PIL
from pyspark.sql import DataFrame, Row

from ndspark.spark_ext import convert, kinds
from ndspark.spark_ext.errors import UserError, explain_spark_errors
from ndspark.spark_ext.types import drawing, pixels
from ndspark.spark_ext.types.image import Image
from ndspark.spark_ext.types.mask import Mask
from ndspark.spark_ext.types.video import Video

_MAX_ITEMS = 6  # shown of a list or an array
_MAX_CHARACTERS = 80  # shown of a text
_MIN_THUMBNAIL = 56  # pixels of a thumbnail's longer side on the page; a smaller one is enlarged
_MIN_PICTURE_SIDE = 8  # an array with a shorter side is shown as numbers
_CELL = 'style="text-align:left;vertical-align:top;padding:4px 8px;border-bottom:1px solid #8884"'

_Annotation = tuple[list[drawing.Shape], Any]  # the shapes of one object in a photo, and its label


def preview(df: DataFrame, rows: int = 10, *, size: int = 192) -> "Preview":
    """Fetch the first rows, which a notebook shows with thumbnails of at most `size` pixels."""
    if rows < 0 or size < 1:
        raise UserError(f"rows is {rows} and size is {size}, expected positive numbers.")
    # The columns are numbered, since a join may have repeated a name.
    head = df.limit(rows).toDF(*map(str, range(len(df.columns))))
    # SQL on a table's path gives marked structs, which are shown as their types too.
    if kinds.restored(head.schema).simpleString() != head.schema.simpleString():
        head = convert.restore_udts(convert.to_structs(head))
    with explain_spark_errors():
        return Preview(df.columns, head.collect(), size)


@dataclass(frozen=True)
class Preview:
    """Collected rows that print as a table of text, and show as HTML in a notebook."""

    columns: list[str]
    rows: list[Row]
    size: int  # the most pixels on a thumbnail's longer side

    def __repr__(self) -> str:
        lines = [self.columns, *([_text(value) for value in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def _repr_html_(self) -> str:
        header = "".join(f"<th {_CELL}>{html.escape(name)}</th>" for name in self.columns)
        lines = [header, *map(self._row_html, self.rows)]
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        # The classes keep a notebook from reading a user's dollar signs as mathematics.
        classes = "tex2jax_ignore mathjax_ignore"
        return f'<table class="{classes}" style="border-collapse:collapse">{body}</table>'

    def _row_html(self, row: Row) -> str:
        """Return a row's cells. All of its boxes and masks are drawn on its first image."""
        first_image = next((value for value in row if isinstance(value, Image)), None)
        annotations = [annotation for value in row for annotation in _annotations(value)]
        cells = [self._html(value, annotations if value is first_image else ()) for value in row]
        return "".join(f"<td {_CELL}>{cell}</td>" for cell in cells)

    def _html(self, value: Any, annotations: Sequence[_Annotation] = ()) -> str:
        if isinstance(value, Row):
            fields = zip(value.__fields__, value, strict=True)
            return ", ".join(self._field_html(name, item) for name, item in fields)
        if isinstance(value, list) and value and not isinstance(value[0], int | float | str):
            items = [self._html(item) for item in value[:_MAX_ITEMS]]
            if len(value) > _MAX_ITEMS:
                items.append(f"and {len(value) - _MAX_ITEMS} more")
            return (" " if isinstance(value[0], Image) else "<br>").join(items)
        return self._thumbnail_or_text(value, annotations)

    def _field_html(self, name: str, value: Any) -> str:
        """Return a struct's field. A mask there gets no thumbnail, since it is on the photo."""
        shown = html.escape(repr(value)) if isinstance(value, Mask) else self._html(value)
        return f"{html.escape(name)}: {shown}"

    def _thumbnail_or_text(self, value: Any, annotations: Sequence[_Annotation]) -> str:
        text = html.escape(_text(value))
        picture = None
        try:
            picture = _picture(value)
            if picture is None:
                return text
            shapes = [shapes for shapes, _ in annotations]
            labels = [label for _, label in annotations]
            return _img_tag(drawing.draw(picture, shapes, labels, self.size), text)
        except UserError as error:
            # One bad file must not hide the other rows, nor one bad shape its photo.
            shown = self._html(value) if picture and annotations else text
            return f"{shown}<br><em>{html.escape(str(error))}</em>"


def _annotations(value: Any) -> Iterator[_Annotation]:
    """Yield the objects to draw within a value. All the shapes of one struct are one object."""
    if isinstance(value, drawing.Shape):
        yield [value], None
    elif isinstance(value, list | Row):
        fields = value.asDict() if isinstance(value, Row) else {}
        if shapes := [item for item in fields.values() if isinstance(item, drawing.Shape)]:
            yield shapes, _label(fields)
        else:
            for item in value:
                yield from _annotations(item)


def _label(fields: dict[str, Any]) -> Any:
    """Return an object's class: by name if it has one, and otherwise by number."""
    for name in ("label", "category"):
        if isinstance(fields.get(name), str):
            return fields[name]
    return fields.get("label")


def _picture(value: Any) -> PIL.Image | None:
    """Return a value as a picture, if it is one or is an array of bytes that looks like one."""
    if isinstance(value, Image | Mask | Video):
        return value.to_pil()
    if not isinstance(value, np.ndarray) or value.dtype != np.uint8 or value.ndim < 2:
        return None
    has_image_channels = value.shape[2:] in ((), (1,), (3,), (4,))
    if has_image_channels and min(value.shape[:2]) >= _MIN_PICTURE_SIDE:
        return pixels.in_mode(pixels.from_array(value), "RGB")
    return None


def _img_tag(picture: PIL.Image, title: str) -> str:
    zoom = math.ceil(_MIN_THUMBNAIL / max(picture.size))
    data = base64.b64encode(pixels.encode(picture, "PNG")).decode()
    style = "max-width:none;image-rendering:pixelated" if zoom > 1 else "max-width:none"
    return (
        f'<img src="data:image/png;base64,{data}" width="{picture.width * zoom}" '
        f'style="{style}" title="{title}" alt="{title}">'
    )


def _text(value: Any) -> str:
    """Return a value as one short line."""
    if isinstance(value, np.ndarray) and value.size > _MAX_ITEMS:
        return f"{value.dtype} {value.shape}"
    if isinstance(value, drawing.Box2d):
        return "Box2d({:g}, {:g}, {:g}, {:g})".format(*value)
    text = "null" if value is None else " ".join(str(value).split())
    return text if len(text) <= _MAX_CHARACTERS else text[: _MAX_CHARACTERS - 1] + "…"
