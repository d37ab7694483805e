"""Read, with tifffile, the TIFFs that Pillow has no mode for.

Those are files of half or double floats, files with several channels wider than a byte, and files
with extra channels, such as satellite images. TIFF's tools call a channel a *band*.
"""

import io
import math
from typing import Any

import numpy as np
from PIL import Image as PIL

from ndspark.spark_ext import cells
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.types import bit_depth, exif
from ndspark.spark_ext.types.bit_depth import WHITE_IS_ZERO

# The first bytes of TIFF and of BigTIFF, each in both byte orders.
SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Values of the PhotometricInterpretation tag.
_BLACK_IS_ZERO = 1
_RGB = 2
# Values of the ExtraSamples tag.
_PREMULTIPLIED_ALPHA = 1
_ALPHA = 2
_GREY_DTYPES_OF_PILLOW = ("uint8", "int8", "uint16", "int16", "int32", "float32")


class TiffPage:
    """The first page of a TIFF that Pillow cannot read. Making one reads only its header.

    Like a Pillow image it has a `format`, and a `size`, which is its width and height when upright.
    """

    format = "TIFF"

    def __init__(self, page: Any, name: str) -> None:
        self._page = page
        self._name = name
        self.orientation = exif.valid_orientation(page.tags.valueof("Orientation"))
        stored_size = (page.imagewidth, page.imagelength)
        self.size = stored_size[::-1] if exif.swaps_axes(self.orientation) else stored_size

    def raw_samples(self) -> np.ndarray:
        """Return the file's own numbers, upright: height × width, × bands if it has several."""
        page = self._page
        declared_bytes = math.prod(page.shaped) * page.dtype.itemsize
        if declared_bytes > cells.MAX_BYTES:
            raise UserError(
                f"{self._name} declares {declared_bytes:,} bytes, but the limit is 2 GiB."
            )
        if self._is_truncated():
            raise ValueError("it ends early")
        # A file keeps its bands either in separate planes or interleaved in one plane.
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (plane, height, width, band)
        values = exif.turn_upright(np.concatenate(list(planes), axis=2), self.orientation)
        return np.ascontiguousarray(values if values.shape[2] > 1 else values[:, :, 0])

    def to_pil(self) -> PIL.Image:
        """Return the picture in 8 bits, or refuse a file that does not say what its bands are."""
        page = self._page
        values = np.atleast_3d(self.raw_samples())
        bands = values.shape[2]
        colour_bands = 3 if page.photometric == _RGB else 1
        extra_is_alpha = page.extrasamples in [(_PREMULTIPLIED_ALPHA,), (_ALPHA,)]
        has_alpha = extra_is_alpha and bands == colour_bands + 1
        if colour_bands == 1 and bands > 1 and not has_alpha:
            raise UserError(
                f"{self._name} has {bands} bands, and does not say which are red, green and blue. "
                "The mode 'raw' gives its numbers."
            )
        colours = self._to_uint8(values[:, :, :colour_bands])
        if page.photometric == WHITE_IS_ZERO:
            colours = ~colours
        if not has_alpha:
            return PIL.fromarray(colours if colour_bands == 3 else colours[:, :, 0])
        rgb = colours if colour_bands == 3 else colours.repeat(3, axis=2)
        rgba = np.dstack([rgb, self._to_uint8(values[:, :, colour_bands:])])
        mode = "RGBa" if page.extrasamples[0] == _PREMULTIPLIED_ALPHA else "RGBA"
        return PIL.frombytes(mode, self.size, rgba.tobytes()).convert("RGBA")

    def _to_uint8(self, values: np.ndarray) -> np.ndarray:
        return bit_depth.to_uint8(values, self._name, full_range=values.dtype == np.uint16)

    def _is_truncated(self) -> bool:
        """Tell whether any of the page's strips or tiles is missing, or passes the file's end."""
        page = self._page
        chunks = zip(page.dataoffsets, page.databytecounts, strict=True)
        if max(offset + size for offset, size in chunks) > page.parent.filehandle.size:
            return True
        return len(page.dataoffsets) < math.prod(page.chunked)


def open_unless_pillow_reads(data: bytes, name: str) -> TiffPage | None:
    """Return a TIFF's first page, or None if the file should be left to Pillow."""
    import tifffile  # It is slow to import, and most tables hold no TIFF.

    page = tifffile.TiffFile(io.BytesIO(data)).pages.first
    if not _has_plain_samples(page) or _pillow_reads_all_bands(page):
        return None
    has_codec = (
        page.compression in tifffile.TIFF.DECOMPRESSORS
        and page.predictor in tifffile.TIFF.UNPREDICTORS
    )
    return TiffPage(page, name) if has_codec else None


def _has_plain_samples(page: Any) -> bool:
    """Tell whether a page is grey or RGB, in real numbers that fill whole bytes."""
    if page.photometric not in (WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) or page.dtype is None:
        return False
    return page.dtype.kind in "uif" and page.bitspersample == 8 * page.dtype.itemsize


def _pillow_reads_all_bands(page: Any) -> bool:
    if page.samplesperpixel == 1 and page.dtype.name in _GREY_DTYPES_OF_PILLOW:
        return True
    if page.photometric == _RGB:
        max_bands = 4
    elif page.extrasamples == (_ALPHA,):
        max_bands = 2
    else:
        max_bands = 1
    return page.dtype == np.uint8 and page.samplesperpixel <= max_bands
