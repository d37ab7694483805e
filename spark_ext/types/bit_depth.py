"""Pictures whose samples are not plain bytes: 16-bit, signed or floating point.

A *sample* is one channel's value at one pixel. This module gets a picture's samples as its file
has them, and scales wide ones to 8 bits, where Pillow's `convert` would only clip them. Wherever
a function takes a `name`, that is what its errors call the picture.
"""

from typing import Any

import numpy as np
from PIL import Image as PIL
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    PHOTOMETRIC_INTERPRETATION,
    SAMPLEFORMAT,
    SAMPLESPERPIXEL,
)

from ndspark.spark_ext.errors import UserError

WHITE_IS_ZERO = 0  # This value of TIFF's PhotometricInterpretation tag inverts the greys.
_SIGNED = 2  # This value of TIFF's SampleFormat tag means signed integers.
# Pillow's raw modes for big-endian samples, each with its counterpart in native byte order.
_NATIVE_RAW_MODES = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
# If all of a picture's 16-bit values are below this, 8 bits would keep only four grey levels.
_TOO_DARK = 1024
# Resampling and noise take floats a little past black and white, by up to this share of the range.
_OVERSHOOT = 0.25
# If the largest float is well above 1 but below this, white could be either 1 or 255.
_MIN_PEAK_OF_255 = 16


def fix_byte_order(picture: Any) -> None:
    """Keep Pillow from swapping the bytes of a compressed big-endian TIFF twice.

    libtiff decompresses to this machine's byte order, and Pillow 13 then swaps some types again.
    Call this before the picture is loaded.
    """
    for index, tile in enumerate(picture.tile):
        if tile.codec_name == "libtiff" and tile.args[0] in _NATIVE_RAW_MODES:
            raw_mode, *other_args = tile.args
            picture.tile[index] = tile._replace(args=(_NATIVE_RAW_MODES[raw_mode], *other_args))


def raw_samples(picture: PIL.Image) -> np.ndarray:
    """Return a picture's samples in its file's own dtype, in native byte order."""
    values = np.array(picture)
    signed = _tiff_tag(picture, SAMPLEFORMAT) == _SIGNED
    # Pillow holds a TIFF's int8 as uint8, and its uint32 as int32.
    if picture.mode == "L" and signed:
        return values.view(np.int8)
    if picture.mode == "I" and _tiff_tag(picture, BITSPERSAMPLE) == 32 and not signed:
        return values.view(np.uint32)
    return values.astype(np.uint8 if picture.mode == "1" else values.dtype.newbyteorder("="))


def needs_scaling(picture: PIL.Image) -> bool:
    """Tell whether a picture is grey, with samples of another type than uint8."""
    if picture.mode.startswith(("F", "I")):
        return True
    return picture.mode == "L" and _tiff_tag(picture, SAMPLEFORMAT) == _SIGNED


def lost_low_bytes(picture: PIL.Image) -> bool:
    """Tell whether Pillow kept only the high byte of each sample, as it does for 16-bit colour."""
    return _tiff_tag(picture, BITSPERSAMPLE) == 16 and not needs_scaling(picture)


def lost_bands(picture: PIL.Image) -> bool:
    """Tell whether Pillow left out some of a TIFF's channels."""
    return (_tiff_tag(picture, SAMPLESPERPIXEL) or 1) > len(picture.getbands())


def check_not_too_dark(picture: PIL.Image, name: str) -> None:
    """Refuse a 16-bit colour picture that is almost black without its low bytes."""
    if lost_low_bytes(picture) and np.asarray(picture)[..., :3].max() < (_TOO_DARK >> 8):
        raise UserError(
            f"{name} has 16-bit colours below {_TOO_DARK}, which 8 bits would show as black. "
            "Scale it to its full range."
        )


def grey_to_uint8(picture: PIL.Image, name: str) -> np.ndarray:
    """Return the 8-bit grey levels of a picture for which `needs_scaling` is true."""
    bits = 12 if _tiff_tag(picture, BITSPERSAMPLE) == 12 else 16
    # Pillow opens a wide PPM in the 32-bit mode "I", but has scaled its white to 65535.
    full_range = picture.mode.startswith("I;16") or picture.format == "PPM"
    grey = to_uint8(raw_samples(picture), name, full_range=full_range, bits=bits)
    # Pillow itself inverts the mode "L".
    if picture.mode != "L" and _tiff_tag(picture, PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO:
        return ~grey
    return grey


def to_uint8(values: np.ndarray, name: str, *, full_range: bool, bits: int = 16) -> np.ndarray:
    """Scale samples to 8 bits, or refuse them if it is unclear which value is white.

    White is 1 or 255 for floats. For integers it is 255 or the largest value of `bits` bits, and
    always the latter if the file's format promises the `full_range`. A picture is never stretched
    to its own range, because equal values in two pictures would then give different greys.
    """
    finite = values[np.isfinite(values)]
    low = finite.min().item() if finite.size else 0
    high = finite.max().item() if finite.size else 0
    if values.dtype.kind == "f":
        scaled = _scale_floats(values, low, high)
    else:
        scaled = _scale_integers(values, low, high, full_range, bits)
    if scaled is None:
        raise UserError(
            f"{name} holds {values.dtype} from {low:g} to {high:g}, and it is unclear which value "
            "is white. Scale it to 8 bits yourself: the mode 'raw' gives its numbers."
        )
    return scaled.astype(np.uint8)


def _scale_floats(values: np.ndarray, low: float, high: float) -> np.ndarray | None:
    """Return floats on a scale of 0 to 255, ready to truncate, or None if white is unclear."""
    white = 1 if high <= 1 + _OVERSHOOT else 255
    if low < -_OVERSHOOT * white or high > (1 + _OVERSHOOT) * white:
        return None
    if white == 255 and high < _MIN_PEAK_OF_255:
        return None
    # Adding a half makes the later truncation round to the nearest level.
    return np.nan_to_num(values).clip(0, white) * np.float32(255 / white) + 0.5


def _scale_integers(
    values: np.ndarray, low: int, high: int, full_range: bool, bits: int
) -> np.ndarray | None:
    """Return integers on a scale of 0 to 255, or None if white is unclear."""
    if low < 0 or high >= 2**bits:
        return None
    if high <= 255 and not full_range:
        return values
    too_dark = _TOO_DARK >> (16 - bits)  # This is the same share of the range of `bits` bits.
    if high < too_dark and low != high:  # A picture of one value has no detail to lose.
        return None
    return values >> (bits - 8)


def _tiff_tag(picture: PIL.Image, tag: int) -> Any:
    """Return the first value of a TIFF tag, or None if the picture has no such tag."""
    value = getattr(picture, "tag_v2", {}).get(tag)
    return value[0] if isinstance(value, tuple) else value
