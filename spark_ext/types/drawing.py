"""Draw boxes, masks and labels on a picture."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image as PIL
from PIL import ImageDraw, ImageFont

from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.types.geometry import Box2d
from ndspark.spark_ext.types.mask import Mask

Shape = Box2d | Mask
_COLOURS = ("#e6194b", "#00a84f", "#2f6fed", "#f58220", "#9b30d9", "#00a5b5", "#e026b8", "#8a8a00")
_MASK_OPACITY = np.uint8(128)  # Of 255, so the picture shows through.
_MAX_LABEL_LENGTH = 40
# A box is clipped to this many pixels around the canvas. That keeps huge coordinates from Pillow,
# and the clipped sides out of sight.
_CLIP_MARGIN = 50


def draw(
    picture: PIL.Image,
    objects: Sequence[Shape | Iterable[Shape]],
    labels: Sequence[Any] | None = None,
    longest: int | None = None,
) -> PIL.Image:
    """Return a copy of an RGB picture with each object drawn in a colour of its own.

    An object is one shape, or a list or tuple of them. With `longest`, the picture is shrunk until
    neither side is longer than that. It is shrunk before drawing, so that lines stay sharp.
    """
    if labels is not None and len(labels) != len(objects):
        raise UserError(f"{len(labels)} labels were given for {len(objects)} objects.")
    if labels is None:
        labels = [None] * len(objects)
    canvas = picture.copy()
    if longest:
        canvas.thumbnail((longest, longest))
    shapes_by_object = [_shapes_of(item) for item in objects]
    colours = [_COLOURS[index % len(_COLOURS)] for index in range(len(objects))]

    # All masks are drawn first, so that none of them tints a box or a label.
    for shapes, colour in zip(shapes_by_object, colours, strict=True):
        for shape in shapes:
            if isinstance(shape, Mask):
                _draw_mask(canvas, shape, colour, picture.size)

    scale = (canvas.width / picture.width, canvas.height / picture.height)
    for shapes, label, colour in zip(shapes_by_object, labels, colours, strict=True):
        boxes = [shape.scale(*scale) for shape in shapes if isinstance(shape, Box2d)]
        for box in boxes:
            _draw_box(canvas, box, colour)
        if label is not None and shapes:
            anchor = boxes[0] if boxes else _bounding_box(shapes[0]).scale(*scale)
            _draw_label(canvas, str(label), anchor, colour)
    return canvas


def _shapes_of(item: Any) -> list[Shape]:
    shapes = list(item) if isinstance(item, list | tuple) else [item]
    for shape in shapes:
        if not isinstance(shape, Shape):
            raise UserError(f"cannot draw a {type(shape).__name__}: expected a Box2d or a Mask.")
    return shapes


def _draw_mask(canvas: PIL.Image, mask: Mask, colour: str, picture_size: tuple[int, int]) -> None:
    """Tint a mask's region. `picture_size` is the canvas's size before it was shrunk."""
    if (mask.width, mask.height) != picture_size:
        width, height = picture_size
        raise UserError(f"{mask} does not fit an image of {width} × {height} pixels.")
    opacity = PIL.fromarray(mask.to_numpy() * _MASK_OPACITY)
    canvas.paste(colour, mask=opacity.resize(canvas.size, PIL.Resampling.BOX))


def _draw_box(canvas: PIL.Image, box: Box2d, colour: str) -> None:
    line_width = 1 + max(canvas.size) // 400  # Lines are thicker on a larger canvas.
    ImageDraw.Draw(canvas).rectangle(_pixel_bounds(box, canvas), outline=colour, width=line_width)


def _draw_label(canvas: PIL.Image, label: str, box: Box2d, colour: str) -> None:
    """Write a label in white on a strip of colour, above the top left corner of a box."""
    font_size = max(10, max(canvas.size) // 45)  # Text is larger on a larger canvas.
    font = ImageFont.load_default(font_size)
    text = _printable(label[:_MAX_LABEL_LENGTH])
    left, top, _, _ = _pixel_bounds(box, canvas)
    x = max(left, 0)
    y = max(top - font_size - 3, 0)
    pen = ImageDraw.Draw(canvas)
    pen.rectangle((x, y, x + pen.textlength(text, font) + 3, y + font_size + 2), fill=colour)
    pen.text((x + 2, y), text, fill="white", font=font)


def _printable(text: str) -> str:
    """Return text on one line and without accents, which Pillow's default font lacks."""
    decomposed = unicodedata.normalize("NFKD", text)
    unaccented = "".join(letter for letter in decomposed if not unicodedata.combining(letter))
    return " ".join(unaccented.split())


def _bounding_box(mask: Any) -> Box2d:
    corners = PIL.fromarray(mask.to_numpy()).getbbox()
    return Box2d(0, 0, 0, 0) if corners is None else Box2d(*corners)


def _pixel_bounds(box: Box2d, canvas: PIL.Image) -> tuple[int, int, int, int]:
    """Return the first and last column and row of a box, as left, top, right and bottom."""
    limit = max(canvas.size) + _CLIP_MARGIN
    left, top, right, bottom = (round(min(max(corner, -_CLIP_MARGIN), limit)) for corner in box)
    return left, top, max(right - 1, left), max(bottom - 1, top)
