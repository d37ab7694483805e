"""Decode a photo straight to the size that a compressed model would shrink it to.

`compress` may start a model with nodes that crop and resize its picture, and that leave a picture
of the new size as it is. Each of them carries a note of the sizes. The card and the declared input
stay the original's, so a program that knows nothing of the note feeds the model correctly too.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

import onnx
import PIL.Image

from ndspark.ml.graph.editing.traversal import free_names, subgraphs
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.pixels import ImagePrep, Size

_NOTE = "ndspark: shrinks a picture of {}x{}, cropped to {}x{}, to {}x{}"
_NOTE_PATTERN = re.compile(_NOTE.replace("{}", "([1-9][0-9]{0,5})"))
_FILTER = PIL.Image.Resampling.BICUBIC  # The model's Resize computes the same filter.


class Shrinking(NamedTuple):
    """A picture's size, that of the centre crop which is taken of it, and the crop's new size."""

    full: Size
    crop: Size
    small: Size

    @property
    def note(self) -> str:
        return _NOTE.format(*self.full, *self.crop, *self.small)

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Shrinking | None":
        """Return how a model shrinks the pictures that its card prepares, if it always does.

        In a model that was merged with another, other nodes may read the full picture too.
        """
        if not any(_NOTE_PATTERN.fullmatch(node.doc_string) for node in model.graph.node):
            return None
        card = Card.of(model)
        prep = card.image if card else None
        if prep is None or prep.mask or prep.pad_to:
            return None
        notes = {node.doc_string for node in model.graph.node if _reads(node, prep.input)}
        is_output = any(value.name == prep.input for value in model.graph.output)
        match = _NOTE_PATTERN.fullmatch(notes.pop()) if len(notes) == 1 else None
        if match is None or is_output:
            return None
        sides = [int(side) for side in match.groups()]
        found = cls(*zip(sides[::2], sides[1::2], strict=True))
        shrinks = all(full >= crop >= small for full, crop, small in zip(*found, strict=True))
        return found if shrinks and found.full == prep.shape else None


def _reads(node: onnx.NodeProto, name: str) -> bool:
    return name in node.input or any(name in free_names(graph) for graph in subgraphs(node))


def accepting_small_pictures(outline: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy with a free height and width if the model shrinks pictures, or else itself."""
    card = Card.of(outline) if Shrinking.of(outline) else None
    if card is None or card.image is None:
        return outline
    relaxed = onnx.ModelProto()
    relaxed.CopyFrom(outline)
    del relaxed.graph.value_info[:]
    for value in relaxed.graph.input:
        if value.name == card.image.input:
            for dim in value.type.tensor_type.shape.dim[-2:]:
                dim.Clear()
    return relaxed


@dataclass(frozen=True, kw_only=True)
class ShrinkingPrep(ImagePrep):
    """A card's preprocessing and the model's shrinking, in one resize. It is never stored."""

    shrinking: Shrinking

    @property
    def least_side(self) -> int | None:
        """This is twice the size that is needed, so that the resize still decides the sharpness."""
        if self.rule == "none" or self.resample == "nearest":
            return None
        side = self.size[0] if self.rule in ("shortest", "between") else max(self.size)
        return 2 * side * self.shrinking.small[0] // self.shrinking.crop[0]

    def _resize_and_crop(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        (full_height, full_width), (crop_height, crop_width), small = self.shrinking
        top, left = (full_height - crop_height) // 2, (full_width - crop_width) // 2
        height, width = self.resized(picture.height, picture.width)
        resample = PIL.Image.Resampling[self.resample.upper()]
        if height < full_height or width < full_width or resample == PIL.Image.Resampling.NEAREST:
            # One resize can give neither the border that is filled in, nor this filter's aliasing.
            box = (left, top, left + crop_width, top + crop_height)
            return super()._resize_and_crop(picture).crop(box).resize(small[::-1], _FILTER)
        top += self._crop_offset(height, full_height)
        left += self._crop_offset(width, full_width)
        source_box = (
            left * picture.width / width,
            top * picture.height / height,
            (left + crop_width) * picture.width / width,
            (top + crop_height) * picture.height / height,
        )
        # Of the two filters, the one that works on the coarser grid decides how the result looks.
        is_enlarged = source_box[2] - source_box[0] < small[1]
        return picture.resize(small[::-1], resample if is_enlarged else _FILTER, source_box)
