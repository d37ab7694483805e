"""Move a detector's boxes from the coordinates that it gives them in to the photo's pixels."""

from dataclasses import dataclass

import numpy as np

from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.tasks.base import PhotoSize
from ndspark.spark_ext.errors import UserError

# In these frames, boxes are in the pixels of the model's input. The photo was stretched to fill
# that input, or scaled to fit it and centred.
RESIZED_FRAMES = ("stretched", "letterbox")
# In the other two, boxes are in the photo's own pixels, or run from 0 to 1.
BOX_FRAMES = ("photo", "unit", *RESIZED_FRAMES)


@dataclass(frozen=True)
class BoxFrame:
    """The coordinate system of a detector's boxes."""

    name: str | None  # It is one of `BOX_FRAMES`, or None if nothing says which.
    input_size: PhotoSize | None  # This is the size of the model's input, if that is fixed.
    preprocessing: ImagePrep | None  # It is how an exported model resizes its photos.

    def to_photo(self, boxes: np.ndarray, photo: PhotoSize | None, normalised: bool) -> np.ndarray:
        """Return xyxy boxes in the photo's pixels. `normalised` says that they run from 0 to 1."""
        if not len(boxes) or self.name == "photo":
            return boxes
        if photo is None:
            if self.name is None and not normalised:
                return boxes  # Nothing suggests that they are in any pixels but the photo's.
            raise UserError("the photos' sizes are unknown. Add the columns height and width.")

        resized, canvas, centred = self._placement(photo, normalised)
        offset = np.zeros(2)
        if centred:
            offset = np.trunc((canvas - resized) / 2)  # An odd pixel goes below or to the right.
        if normalised:
            boxes = boxes * as_xyxy(canvas)
        return (boxes - as_xyxy(offset)) * as_xyxy(np.array(photo, float) / resized)

    def _placement(self, photo: PhotoSize, normalised: bool) -> tuple[np.ndarray, np.ndarray, bool]:
        """Say how the photo lay in the model's input.

        Return the photo's size after resizing, the size of the input, and whether the photo was
        centred in the input. Otherwise their top left corners coincided.
        """
        original = np.array(photo, float)
        if self.name == "stretched":
            canvas = np.array(self.input_size, float)
            return canvas, canvas, False
        if self.name == "letterbox":
            canvas = np.array(self.input_size, float)
            return (original * (canvas / original).min()).round().clip(1), canvas, True
        if self.preprocessing:
            resized = np.array(self.preprocessing.resized(*photo), float)
            canvas = np.array(self.preprocessing.shape or resized, float)
            return resized, canvas, bool(self.preprocessing.crop)
        if self.input_size and self.input_size != photo and not normalised:
            raise UserError(
                f"the model takes {self.input_size[1]} × {self.input_size[0]} pixels and a photo "
                f"has {photo[1]} × {photo[0]}. Say where its boxes lie: --set frame=stretched, "
                "frame=letterbox or frame=photo."
            )
        return original, original, False


def as_xyxy(size: np.ndarray | PhotoSize) -> np.ndarray:
    """Repeat `(height, width)` as `(width, height, width, height)`, to scale or shift boxes by."""
    return np.tile(size[::-1], 2)
