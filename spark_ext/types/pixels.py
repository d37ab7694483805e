"""Image files to pixels and back, through Pillow. Nothing here keeps state, so threads are safe."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np
from PIL import Image as PIL
from PIL import ImageOps

from spark_ext.errors import UserError, unknown

MAX_PIXELS = 80_000_000
SHOWN_SIZE = 1024  # the longer side of a picture in a notebook, at most
MODES = ("RGB", "L", "RGBA")
# Pillow knows more, but hands some of them, such as PostScript, to other programs.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")


def check_size(width: int, height: int, name: str) -> None:
    if not isinstance(width, Integral) or not isinstance(height, Integral):
        raise UserError(f"{name} is {width!r} × {height!r} pixels, expected whole numbers.")
    if min(int(width), int(height)) < 1 or int(width) * int(height) > MAX_PIXELS:
        raise UserError(
            f"{name} is {width} × {height} pixels, but the limit is 1 to {MAX_PIXELS:,} pixels."
        )


@contextmanager
def opened(data: bytes, name: str) -> Iterator[PIL.Image]:
    """Yield a file with only its header read. An error in the block is blamed on the file."""
    try:
        picture = PIL.open(io.BytesIO(data), formats=FORMATS)
        check_size(*picture.size, name)
        yield picture
    except (UserError, MemoryError):
        raise
    except PIL.DecompressionBombError:
        raise UserError(f"{name} is past the limit of {MAX_PIXELS:,} pixels.") from None
    except PIL.UnidentifiedImageError:
        raise UserError(
            f"{name} is corrupt, or is not an image in one of {', '.join(FORMATS)}."
        ) from None
    except Exception as error:  # each of Pillow's decoders has its own ways to fail
        raise UserError(f"{name} is corrupt or truncated: {error}") from None


def decode(data: bytes, name: str) -> PIL.Image:
    """Return a file's first frame as `upright` would. An error calls the file `name`."""
    with opened(data, name) as picture:
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
        return eight_bit(picture)


def upright(picture: PIL.Image) -> PIL.Image:
    """Return a copy turned as its EXIF says, in the smallest of `MODES` that loses no colour."""
    return eight_bit(ImageOps.exif_transpose(picture))


def eight_bit(picture: PIL.Image) -> PIL.Image:
    if picture.mode == "F" or picture.mode.startswith("I"):  # `convert` would clip them to white
        values = np.nan_to_num(np.asarray(picture))
        levels = values * 255 + 0.5 if picture.mode == "F" else values >> 8
        grey = PIL.fromarray(levels.clip(0, 255).astype(np.uint8))
        if "transparency" in picture.info:
            grey.putalpha(PIL.fromarray(values != picture.info["transparency"]))
        picture = grey
    opaque = "L" if picture.mode in ("1", "L") else "RGB"
    mode = "RGBA" if picture.has_transparency_data else opaque
    return picture if picture.mode == mode else picture.convert(mode)


def in_mode(picture: PIL.Image, mode: str) -> PIL.Image:
    """Convert an `eight_bit` picture. Where alpha is dropped, the picture lies on white."""
    if mode not in MODES:
        raise unknown("mode", mode, MODES)
    if picture.mode == mode:
        return picture
    if picture.mode == "RGBA":
        picture = PIL.alpha_composite(PIL.new("RGBA", picture.size, "white"), picture)
    return picture.convert(mode)


def from_array(array: Any) -> PIL.Image:
    array = np.asarray(array)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise UserError(
            f"cannot make an image of {array.dtype} with shape {array.shape}: expected uint8, "
            "height × width, with 1, 3 or 4 channels last. Scale, cast or transpose it first."
        )
    check_size(array.shape[1], array.shape[0], "the array")
    return PIL.fromarray(array)


def encode(picture: PIL.Image, format: str, **options: Any) -> bytes:
    """Return an `eight_bit` picture as a file. `format` is a name or an extension."""
    name = PIL.registered_extensions().get("." + format.lower(), format.upper())
    if name not in FORMATS:
        raise unknown("image format", format, FORMATS)
    if picture.mode == "RGBA" and name in ("JPEG", "BMP", "PPM"):
        picture = in_mode(picture, "RGB")
    file = io.BytesIO()
    picture.save(file, name, **{"icc_profile": None} | options)  # a CMYK profile no longer fits
    return file.getvalue()


def for_notebook(picture: PIL.Image) -> bytes:
    picture.thumbnail((SHOWN_SIZE, SHOWN_SIZE))
    return encode(picture, "PNG")


def format_for(uri: str | os.PathLike[str] | None) -> str | None:
    """Return the format that a file's name asks for, if it has an image's extension."""
    extension = os.path.splitext(uri or "")[1].lower()
    return name if (name := PIL.registered_extensions().get(extension)) in FORMATS else None


def stack(arrays: list[Any]) -> np.ndarray | list[Any]:
    return np.stack(arrays) if len({array.shape for array in arrays}) == 1 else arrays
