"""Decode image files to pixels, and encode them again, through Pillow.

A function that takes a file's `data` also takes a `name`, by which error messages call the file.
A picture is *upright* once it has been turned as its EXIF orientation says. Nothing here keeps
state, so all of it is safe to call from several threads.
"""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np
from PIL import ExifTags, ImageOps
from PIL import Image as PIL

from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.types import bit_depth, exif, tiffs

MAX_PIXELS = 80_000_000
MODES = ("RGB", "L", "RGBA")  # These modes give 8-bit colours.
STORED_MODES = ("P", "raw")  # These give the numbers in the file: class numbers, or any samples.
# Pillow knows more formats, but hands some of them, such as PostScript, to other programs.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")

_FORMATS_WITHOUT_ALPHA = ("JPEG", "BMP", "PPM")
_NOTEBOOK_MAX_SIDE = 1024
_PNG_BIT_DEPTH_OFFSET = 24  # A PNG's header has its bits per sample in this byte.
_CODEC_ADVICE = "For more of TIFF's codecs, run: pip install imagecodecs"


def check_size(width: int, height: int, name: str) -> None:
    """Refuse a size that is not whole numbers, is empty, or is past `MAX_PIXELS`."""
    if not isinstance(width, Integral) or not isinstance(height, Integral):
        raise UserError(f"{name} is {width!r} × {height!r} pixels, expected whole numbers.")
    if min(int(width), int(height)) < 1 or int(width) * int(height) > MAX_PIXELS:
        raise UserError(
            f"{name} is {width} × {height} pixels, but the limit is 1 to {MAX_PIXELS:,} pixels."
        )


@contextmanager
def open_header(data: bytes, name: str) -> Iterator[PIL.Image | tiffs.TiffPage]:
    """Yield a picture of which only the header has been read.

    Any error in the block becomes a `UserError` that says the file is corrupt.
    """
    is_tiff = data.startswith(tiffs.SIGNATURES)
    try:
        tiff_page = tiffs.open_unless_pillow_reads(data, name) if is_tiff else None
        picture = tiff_page or PIL.open(io.BytesIO(data), formats=FORMATS)
        check_size(picture.size[0], picture.size[1], name)
        yield picture
    except (UserError, MemoryError):
        raise
    except PIL.DecompressionBombError:
        raise UserError(f"{name} is past the limit of {MAX_PIXELS:,} pixels.") from None
    except PIL.UnidentifiedImageError:
        if is_tiff:
            raise UserError(
                f"{name} is corrupt, or is a TIFF of complex or packed samples, or of wide ones "
                f"in a codec such as LZW. {_CODEC_ADVICE}"
            ) from None
        raise UserError(
            f"{name} is corrupt, or is not an image in one of {', '.join(FORMATS)}."
        ) from None
    except Exception as error:  # Each of Pillow's decoders has its own ways to fail.
        raise UserError(f"{name} is corrupt or truncated: {error}") from None


def load(data: bytes, name: str, least_side: int | None = None) -> PIL.Image:
    """Return a file's first frame upright, in its own mode if Pillow has one for it.

    With `least_side`, a JPEG may be decoded at a fraction of its size, which is quicker, as long as
    both sides keep that many pixels.
    """
    with open_header(data, name) as picture:
        if isinstance(picture, tiffs.TiffPage):
            return picture.to_pil()
        bit_depth.fix_byte_order(picture)
        if least_side:
            picture.draft(None, (least_side, least_side))
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
        return picture


def decode(data: bytes, name: str, least_side: int | None = None) -> PIL.Image:
    """Return a file's first frame upright, in the smallest of `MODES` that loses no colour."""
    return to_eight_bit(load(data, name, least_side), name)


def verify(data: bytes, name: str) -> tuple[int, int]:
    """Check a file's pixels and checksums, and return its upright width and height."""
    with open_header(data, name) as picture:
        if isinstance(picture, tiffs.TiffPage):
            picture.raw_samples()
            return picture.size
        size = load(data, name).size
        picture.verify()
    return size


def raw_samples(data: bytes, name: str, mode: str) -> np.ndarray:
    """Return a file's own numbers, upright. In the mode "P" they must be class numbers."""
    with open_header(data, name) as picture:
        if isinstance(picture, tiffs.TiffPage):
            values = picture.raw_samples()
        else:
            values = _raw_samples_from_pillow(data, name)
    if mode == "P" and (values.ndim > 2 or values.dtype.kind == "f"):
        raise UserError(
            f"{name} has colours or floats, so it has no class numbers. Save the mask with a "
            "palette or in grey."
        )
    return values


def _raw_samples_from_pillow(data: bytes, name: str) -> np.ndarray:
    """Return a file's own numbers, or refuse a file of which Pillow would lose some."""
    picture = load(data, name)
    values = bit_depth.raw_samples(picture)
    png_bits = data[_PNG_BIT_DEPTH_OFFSET] if picture.format == "PNG" else None
    if bit_depth.lost_low_bytes(picture) or bit_depth.lost_bands(picture):
        raise UserError(f"{name} has bands or bits that Pillow leaves out. {_CODEC_ADVICE}")
    if values.ndim > 2 and png_bits == 16:
        raise UserError(f"{name} has 16-bit colours, of which Pillow reads 8. Save it as a TIFF.")
    if picture.mode == "L" and png_bits in (2, 4):  # Pillow has stretched these from 0 to 255.
        return values // (255 // (2**png_bits - 1))
    return values


def orientation(data: bytes, name: str) -> int:
    """Return the EXIF orientation that `decode` follows, from 1 (none) to 8."""
    with open_header(data, name) as picture:
        if isinstance(picture, tiffs.TiffPage):
            return picture.orientation
        return exif.valid_orientation(picture.getexif().get(ExifTags.Base.Orientation))


def upright(picture: PIL.Image) -> PIL.Image:
    """Return an upright copy, in the smallest of `MODES` that loses no colour."""
    return to_eight_bit(ImageOps.exif_transpose(picture))


def to_eight_bit(picture: PIL.Image, name: str = "the picture") -> PIL.Image:
    """Convert a picture of any mode to the smallest of `MODES` that loses no colour."""
    bit_depth.check_not_too_dark(picture, name)
    if bit_depth.needs_scaling(picture):
        grey = PIL.fromarray(bit_depth.grey_to_uint8(picture, name))
        if "transparency" in picture.info:  # The file marks one grey value as transparent.
            grey.putalpha(PIL.fromarray(np.asarray(picture) != picture.info["transparency"]))
        picture = grey
    if picture.has_transparency_data:
        mode = "RGBA"
    elif picture.mode in ("1", "L"):
        mode = "L"
    else:
        mode = "RGB"
    return picture if picture.mode == mode else picture.convert(mode)


def in_mode(picture: PIL.Image, mode: str) -> PIL.Image:
    """Convert a picture from one of `MODES` to another. Dropping alpha puts it on white."""
    if mode not in MODES:
        raise unknown("mode", mode, MODES + STORED_MODES)
    if picture.mode == mode:
        return picture
    if picture.mode == "RGBA":
        picture = PIL.alpha_composite(PIL.new("RGBA", picture.size, "white"), picture)
    return picture.convert(mode)


def from_array(array: Any) -> PIL.Image:
    """Make a picture of uint8 pixels, grey or with 1, 3 or 4 channels last."""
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
    """Return the bytes of a picture's file. `format` is a format's name or an extension."""
    format_name = PIL.registered_extensions().get("." + format.lower(), format.upper())
    if format_name not in FORMATS:
        raise unknown("image format", format, FORMATS)
    if picture.mode == "P":
        picture = _with_full_palette(picture) if format_name == "PNG" else to_eight_bit(picture)
    if picture.mode == "RGBA" and format_name in _FORMATS_WITHOUT_ALPHA:
        picture = in_mode(picture, "RGB")
    # The source's colour profile is dropped, since one for CMYK would not fit converted pixels.
    options = {"icc_profile": None, **options}
    file = io.BytesIO()
    picture.save(file, format_name, **options)
    return file.getvalue()


def _with_full_palette(picture: PIL.Image) -> PIL.Image:
    """Return a copy whose palette has 256 colours.

    Pillow writes only as many bits as the palette needs, which would corrupt any larger index.
    """
    palette_mode = getattr(picture.palette, "mode", "RGB")
    picture = picture.copy()
    palette = bytes(picture.getpalette(palette_mode) or ())
    picture.putpalette(palette.ljust(256 * len(palette_mode), b"\0"), palette_mode)
    return picture


def notebook_png(picture: PIL.Image) -> bytes:
    """Return a PNG to show in a notebook. A large picture is first shrunk, in place."""
    picture.thumbnail((_NOTEBOOK_MAX_SIDE, _NOTEBOOK_MAX_SIDE))
    return encode(picture, "PNG")


def format_of_extension(uri: str | os.PathLike[str] | None) -> str | None:
    """Return the format that a file's name asks for, if it has an image's extension."""
    extension = os.path.splitext(uri or "")[1].lower()
    format_name = PIL.registered_extensions().get(extension)
    return format_name if format_name in FORMATS else None
