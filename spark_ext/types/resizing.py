"""Decode image files straight to one size, quickly. This is the loaders' path for photos.

A JPEG is decoded at a half, a quarter or an eighth of its size where that is large enough, which
skips most of the work. All functions are safe to call from several threads.
"""

import math
import threading

import numpy as np
import simplejpeg
from PIL import Image as PIL

from ndspark.spark_ext.types import exif, pixels

# This resizer matches Pillow's bilinear filter to within one level, and is several times as fast.
# It is installed only on x86.
try:
    import cykooz_resizer as simd
except ImportError:
    simd = None

Size = tuple[int, int]  # (height, width)

# The colour spaces that a JPEG may be stored in, each with the one that it is decoded to.
_DECODED_COLOUR_SPACES = {"YCbCr": "RGB", "RGB": "RGB", "Gray": "GRAY"}
# libjpeg can reduce by other factors too, but those are slower than a full decode.
_FAST_REDUCTIONS = (8, 4, 2)
_JPEG_SIGNATURE = b"\xff\xd8"
_APP1_MARKER = 0xE1  # This segment of a JPEG holds EXIF or XMP.
_START_OF_SCAN_MARKER = 0xDA  # The pixels follow this segment.

_thread_state = threading.local()  # A SIMD resizer reuses its buffers, so each thread has its own.


def decode_and_measure(data: bytes, name: str, mode: str, size: Size) -> tuple[np.ndarray, Size]:
    """Return a file's pixels, upright and stretched to `size`, and its upright size before that.

    The pixels are height × width × channel. Colours are resampled bilinearly, with antialiasing.
    The modes "P" and "raw" take the nearest pixel, because a file's own numbers may be classes,
    which must not be blended.
    """
    if mode in pixels.STORED_MODES:
        values = np.atleast_3d(pixels.raw_samples(data, name, mode))
        return resample_nearest(values, size), (values.shape[0], values.shape[1])
    decoded = _decode_jpeg_to_size(data, name, size)
    if decoded is None:
        picture = pixels.in_mode(pixels.decode(data, name), mode)
        values = _resample_bilinear(np.atleast_3d(np.asarray(picture)), size, picture.size)
        return values, (picture.height, picture.width)
    values, full_size = decoded
    if values.shape[2] != len(mode):  # A mode has one letter for each channel.
        values = np.atleast_3d(np.asarray(pixels.in_mode(pixels.from_array(values), mode)))
    return values, full_size


def _decode_jpeg_to_size(data: bytes, name: str, size: Size) -> tuple[np.ndarray, Size] | None:
    """Decode and measure an RGB or grey JPEG, or return None for a file that needs Pillow."""
    if not data.startswith(_JPEG_SIGNATURE):
        return None
    try:
        height, width, colour_space, _ = simplejpeg.decode_jpeg_header(data)
        if colour_space not in _DECODED_COLOUR_SPACES or height * width > pixels.MAX_PIXELS:
            return None
        orientation = pixels.orientation(data, name) if _may_have_exif(data) else exif.UPRIGHT
        target = size[::-1] if exif.swaps_axes(orientation) else size
        max_reduction = min(height // target[0], width // target[1])
        reduction = next((factor for factor in _FAST_REDUCTIONS if factor <= max_reduction), 1)
        reduced_size = (math.ceil(height / reduction), math.ceil(width / reduction))
        min_height, min_width = reduced_size if reduction > 1 else (0, 0)
        values = simplejpeg.decode_jpeg(
            data, _DECODED_COLOUR_SPACES[colour_space], min_height=min_height, min_width=min_width
        )
    except (ValueError, KeyError):
        return None  # Pillow may tolerate the fault, and otherwise gives a better message.
    if values.shape[:2] != reduced_size:
        return None
    values = _resample_bilinear(values, target, (width / reduction, height / reduction))
    full_size = (width, height) if exif.swaps_axes(orientation) else (height, width)
    return exif.turn_upright(values, orientation), full_size


def _may_have_exif(data: bytes) -> bool:
    """Tell whether a JPEG may state an orientation, without Pillow, which is slow to open one.

    A JPEG is a series of segments. Each has the byte 0xFF, a marker byte, and a 16-bit length that
    counts itself and the content. If the series is not as expected, the answer is yes.
    """
    offset = len(_JPEG_SIGNATURE)
    while offset + 4 < len(data):
        marker = data[offset + 1]
        if data[offset] != 0xFF or not 0xC0 <= marker < 0xFF or marker == _APP1_MARKER:
            return True
        if marker == _START_OF_SCAN_MARKER:
            return False
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4], "big")
    return True


def resample_nearest(values: np.ndarray, size: Size) -> np.ndarray:
    """Resize by taking the source pixel under the centre of each new one."""

    def sources(old_length: int, new_length: int) -> np.ndarray:
        # This is floor((i + 0.5) * old / new), in integers.
        return (2 * np.arange(new_length) + 1) * old_length // (2 * new_length)

    rows = sources(values.shape[0], size[0])
    columns = sources(values.shape[1], size[1])
    return values[rows[:, None], columns]


def _resample_bilinear(values: np.ndarray, size: Size, extent: tuple[float, float]) -> np.ndarray:
    """Return uint8 pixels resampled bilinearly to `size`.

    `extent` is the width and height of the picture within `values`. It is fractional for a reduced
    JPEG, whose last row and column of pixels reach past the picture's edge.
    """
    height, width, channels = values.shape
    box = (0, 0, *extent)
    if simd is None or channels == 4:
        picture = pixels.from_array(values).resize(size[::-1], PIL.Resampling.BILINEAR, box)
        return np.atleast_3d(np.asarray(picture))
    pixel_type = simd.PixelType.U8x3 if channels == 3 else simd.PixelType.U8
    bilinear = simd.ResizeAlg.convolution(simd.FilterType.bilinear)
    options = simd.ResizeOptions(bilinear, crop_box=simd.CropBox(*box))
    source = simd.ImageData(width, height, pixel_type, values.tobytes())
    target = simd.ImageData(size[1], size[0], pixel_type)
    if not hasattr(_thread_state, "resizer"):
        _thread_state.resizer = simd.Resizer()
    _thread_state.resizer.resize(source, target, options)
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(*size, channels)
