"""Turn a picture into a model's pixels, as its source library would, with Pillow alone."""

from dataclasses import dataclass

import numpy as np
import PIL.Image

from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.types.pixels import MAX_PIXELS, check_size

Size = tuple[int, int]  # height, width

RULES = ("none", "exact", "shortest", "between", "within", "cover", "inside")  # see `ImagePrep`

# A picture is resized whole only if the result has at most this many times the area of its crop.
_MAX_AREA_OVER_CROP = 100


@dataclass(frozen=True)
class ImagePrep:
    """A model's image preprocessing: resize, crop the centre, normalise, and pad.

    The fields are stored in the model card, so their names and meanings must not change.

    `rule` says what `size` means. All but "exact" keep the picture's aspect ratio.

    - "none": the picture is not resized.
    - "exact": `size` is the height and width.
    - "shortest": the shorter side becomes `size[0]`.
    - "between": the same, or smaller if the longer side would otherwise pass `size[1]`.
    - "within": the largest size that fits in `size`, rounded down, as in transformers.
    - "inside": the same, rounded to the nearest pixel, as in timm.
    - "cover": the smallest size that covers `size`.

    The other fields, in the order in which they apply:

    - `on_white` turns what is transparent white. Otherwise the alpha channel is dropped.
    - `resample` names Pillow's filter for resizing.
    - `crop` is the size of the centre crop. Where it passes the picture, it is filled with `fill`.
    - `crop_to_even` rounds half of an odd margin to even, as timm does. transformers rounds down.
    - Each pixel becomes `(pixel * scale - mean) / std`. A `mean` of one value means greyscale.
    - `bgr` reverses the channels.
    - `pad_to` is a size up to which zeros are added, below and to the right.
    - `input` names the model input for the pixels. `mask`, if set, names one that is 1 on the
      picture and 0 on the padding.

    `reduce_labels` changes no pixel. It says that in the label masks of the model's data, 0 is no
    label and 1 is the first class, as with transformers' `do_reduce_labels`.
    """

    rule: str = "none"
    size: Size = (0, 0)
    resample: str = "bilinear"
    crop: Size | None = None
    crop_to_even: bool = False
    fill: tuple[int, ...] | None = None
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    bgr: bool = False
    on_white: bool = False
    pad_to: Size | None = None
    input: str = "pixel_values"
    mask: str | None = None
    reduce_labels: bool = False

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the model inputs that are fed."""
        return (self.input,) if self.mask is None else (self.input, self.mask)

    @property
    def shape(self) -> Size | None:
        """The height and width of every result, or None if they depend on the picture."""
        if self.pad_to:
            return self.pad_to
        if self.crop:
            return self.crop
        return self.size if self.rule == "exact" else None

    @property
    def least_side(self) -> int | None:
        """The shortest side that a large photo may be decoded at, or None for its full size."""
        return None

    def prepare(self, picture: PIL.Image.Image) -> dict[str, np.ndarray]:
        """Return one row of each input: float32 (channels, height, width), and an int64 mask."""
        picture = self._resize_and_crop(self._convert_colours(picture))
        pixels = self._normalise(picture)
        row = {self.input: pixels[::-1].copy() if self.bgr else pixels}
        if self.mask is not None:
            row[self.mask] = np.ones(pixels.shape[1:], np.int64)
        if self.pad_to is not None:
            row = {name: _pad_picture(array, self.pad_to) for name, array in row.items()}
        return row

    def resized(self, height: int, width: int) -> Size:
        """Return the size that a picture of this height and width is resized to, before any crop.

        The order of each rule's arithmetic is that of its library, so that it rounds the same way.
        """
        if self.rule == "none":
            return height, width
        if self.rule == "exact":
            return self.size
        if self.rule == "shortest":
            short = self.size[0]
            long = int(short * max(height, width) / min(height, width))
            size = (short, long) if height <= width else (long, short)
        elif self.rule == "between":
            size = _size_between(height, width, shortest=self.size[0], longest=self.size[1])
        elif self.rule == "within":
            factor = min(self.size[0] / height, self.size[1] / width)
            size = int(height * factor), int(width * factor)
        else:
            ratios = height / self.size[0], width / self.size[1]
            ratio = min(ratios) if self.rule == "cover" else max(ratios)
            size = round(height / ratio), round(width / ratio)
        return max(size[0], 1), max(size[1], 1)

    def _convert_colours(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        """Return the picture as 8-bit RGB or greyscale."""
        if picture.mode.startswith("I;16"):
            # Pillow's conversion would clip 16-bit values to white instead of scaling them.
            picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if self.on_white and picture.has_transparency_data:
            white = PIL.Image.new("RGBA", picture.size, "white")
            picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
        mode = "L" if len(self.mean) == 1 else "RGB"
        return picture if picture.mode == mode else picture.convert(mode)

    def _resize_and_crop(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        height, width = self.resized(picture.height, picture.width)
        resample = PIL.Image.Resampling[self.resample.upper()]
        if self.crop is None:
            check_size(width, height, f"a picture of {picture.width} × {picture.height}, resized,")
            return _resize(picture, (width, height), resample)
        crop_height, crop_width = self.crop
        top = self._crop_offset(height, crop_height)
        left = self._crop_offset(width, crop_width)
        # This is the part of the resized picture that the crop shows.
        x0, x1 = max(left, 0), min(left + crop_width, width)
        y0, y1 = max(top, 0), min(top + crop_height, height)
        if height * width <= min(_MAX_AREA_OVER_CROP * crop_height * crop_width, MAX_PIXELS):
            part = _resize(picture, (width, height), resample).crop((x0, y0, x1, y1))
        else:  # A long, thin picture could take gigabytes once resized, so resample only that part.
            source_box = (
                x0 * picture.width / width,
                y0 * picture.height / height,
                x1 * picture.width / width,
                y1 * picture.height / height,
            )
            part = picture.resize((x1 - x0, y1 - y0), resample, source_box)
        if part.size == (crop_width, crop_height):
            return part
        canvas = PIL.Image.new(picture.mode, (crop_width, crop_height), self.fill or 0)
        canvas.paste(part, (x0 - left, y0 - top))
        return canvas

    def _crop_offset(self, length: int, crop_length: int) -> int:
        """Return where the centre crop starts on one axis: below 0 if it passes the picture."""
        if not self.crop_to_even:
            return (length - crop_length) // 2
        if length < crop_length:
            return -((crop_length - length) // 2)
        return round((length - crop_length) / 2)

    def _normalise(self, picture: PIL.Image.Image) -> np.ndarray:
        """Return `(pixel * scale - mean) / std` as float32 (channels, height, width)."""
        channels_last = np.asarray(picture).reshape(picture.height, picture.width, -1)
        pixels = channels_last.transpose(2, 0, 1).astype(np.float32, order="C")
        mean = np.array(self.mean)[:, None, None]
        std = np.array(self.std)[:, None, None]
        pixels *= (self.scale / std).astype(np.float32)
        pixels -= (mean / std).astype(np.float32)
        return pixels


def _resize(
    picture: PIL.Image.Image, size: tuple[int, int], resample: PIL.Image.Resampling
) -> PIL.Image.Image:
    """Resize to this width and height. Pillow may widen first, which a tall strip cannot afford."""
    width, height = size
    if width * picture.height > MAX_PIXELS:
        picture = picture.resize((picture.width, height), resample)
    return picture.resize(size, resample)


def _size_between(height: int, width: int, shortest: int, longest: int) -> Size:
    """Scale the shorter side to `shortest`, or less if the longer side would pass `longest`."""
    short, long = sorted((height, width))
    new_short: float = shortest
    if long / short * shortest > longest:
        new_short = longest * short / long
    if short == round(new_short):
        return height, width
    new_long = int(new_short * long / short)
    if height <= width:
        return round(new_short), new_long
    return new_long, round(new_short)


def _pad_picture(array: np.ndarray, size: Size) -> np.ndarray:
    """Add zeros at the end of the last two axes, up to `size`."""
    height, width = array.shape[-2:]
    if height > size[0] or width > size[1]:
        raise UserError(
            f"a picture is {width} × {height} pixels once resized, and the model's preprocessing "
            f"pads to only {size[1]} × {size[0]}. Crop it or make it smaller first."
        )
    channel_axes = [(0, 0)] * (array.ndim - 2)
    return np.pad(array, [*channel_axes, (0, size[0] - height), (0, size[1] - width)])
