"""The `Image` value and its column type. An image is a file's URI, or that file's bytes.

Pickled values name this module and the attributes `data` and `uri`, so those must stay.
"""

import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image as PIL
from PIL import ImageOps
from pyspark.sql import types as T

from ndspark.spark_ext import cells, columns, files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.kinds import BuiltinType, ToNumpy
from ndspark.spark_ext.types import drawing, pixels
from ndspark.spark_ext.types.geometry import Box2d


class ImageType(BuiltinType):
    """The type of a column of `Image`."""

    kind = "image"

    @classmethod
    def sqlType(cls) -> T.StructType:
        return T.StructType().add("data", T.BinaryType()).add("uri", T.StringType())

    def serialize(self, obj: "Image") -> tuple[bytes | None, str | None]:
        return obj.data, obj.uri

    def deserialize(self, datum: Any) -> "Image":
        data, uri = datum
        return Image(uri if data is None else data)

    def batch_to_numpy(self, structs: pa.StructArray) -> cells.Tensors:
        return columns.stack([image.to_numpy() for image in self.objects(structs)])


class Image(ToNumpy):
    """A picture, given by a local path, a URI or a file's bytes. It is read only when used.

    Two images are equal if they have the same URI or the same bytes.
    """

    __UDT__ = ImageType()
    MAX_PIXELS = pixels.MAX_PIXELS

    def __init__(self, uri_or_bytes: files.Location | bytes | bytearray | memoryview) -> None:
        self.data: bytes | None = None
        self.uri: str | None = None
        if isinstance(uri_or_bytes, bytes | bytearray | memoryview):
            self.data = bytes(uri_or_bytes)
        elif isinstance(uri_or_bytes, str | os.PathLike):
            self.uri = os.fspath(uri_or_bytes)
        else:
            raise UserError(
                f"an Image takes a URI or a file's bytes, not {type(uri_or_bytes).__name__}. "
                "For pixels, use Image.from_array or Image.from_pil."
            )

    @classmethod
    def from_pil(
        cls,
        picture: PIL.Image,
        uri: files.Location | None = None,
        format: str | None = None,
        **options: Any,
    ) -> "Image":
        """Encode a picture, into the row or else into a file at `uri`.

        `format` is by default that of the URI's extension, or PNG. `options` go to Pillow's `save`.
        """
        format = format or pixels.format_of_extension(uri) or "PNG"
        if picture.mode == "P":  # It keeps its palette, whose indices may be class numbers.
            picture = ImageOps.exif_transpose(picture)
        else:
            picture = pixels.upright(picture)
        image = cls(pixels.encode(picture, format, **options))
        return image if uri is None else image.save(uri)

    @classmethod
    def from_array(
        cls,
        array: np.ndarray,
        uri: files.Location | None = None,
        format: str | None = None,
        **options: Any,
    ) -> "Image":
        """Encode uint8 pixels, grey or with 1, 3 or 4 channels last, as `from_pil` does."""
        return cls.from_pil(pixels.from_array(array), uri, format, **options)

    @property
    def is_embedded(self) -> bool:
        return self.data is not None

    def to_bytes(self) -> bytes:
        """Return the file, undecoded."""
        return files.read_bytes(str(self.uri)) if self.data is None else self.data

    def to_embedded(self) -> "Image":
        return Image(self.to_bytes())

    def save(self, uri: files.Location) -> "Image":
        """Copy the file as it is to `uri`, replacing any file there, and return the copy."""
        files.write_bytes(uri, self.to_bytes())
        return Image(files.normalize(uri))

    def to_pil(self, mode: str = "RGB") -> PIL.Image:
        """Decode the picture as a viewer shows it, in the mode "RGB", "L" or "RGBA"."""
        if mode in pixels.STORED_MODES:
            values = pixels.raw_samples(self.to_bytes(), self._name, mode)
            try:
                return PIL.fromarray(values)
            except TypeError:
                raise UserError(f"Pillow has no mode for {self._name}. Use to_numpy.") from None
        return pixels.in_mode(self._decode(), mode)

    def to_numpy(self, mode: str = "RGB") -> np.ndarray:
        """Return uint8 height × width × channel: 3 channels for any file, unless `mode` differs.

        The mode "P" gives the class numbers of a palette or grey mask, and "raw" any file's own
        numbers. Both keep the file's dtype.
        """
        if mode in pixels.STORED_MODES:
            return np.atleast_3d(pixels.raw_samples(self.to_bytes(), self._name, mode))
        return np.atleast_3d(np.array(self.to_pil(mode)))

    def crop(self, box: Box2d) -> "Image":
        """Return the pixels that the box touches, as an embedded PNG."""
        return self.crops([box])[0]

    def crops(self, boxes: Iterable[Box2d]) -> list["Image"]:
        """Crop to each of the boxes, decoding the file once."""
        picture = self._decode_keeping_palette()
        bounds = (self._crop_bounds(box, *picture.size) for box in boxes)
        return [Image.from_pil(picture.crop(corners)) for corners in bounds]

    def resize(self, width: int, height: int) -> "Image":
        """Return the picture resampled (bicubic, antialiased), as an embedded PNG.

        A palette PNG takes the nearest pixel, since a blend of two classes is neither.
        """
        pixels.check_size(width, height, "the size asked for")
        picture = self._decode_keeping_palette()
        return Image.from_pil(picture.resize((width, height), PIL.Resampling.BICUBIC))

    def draw(self, *objects: Any, labels: Sequence[Any] | None = None) -> "Image":
        """Return the picture with boxes and masks on it, given one by one or in lists.

        `labels` has a text for each. A tuple of shapes is one object, with one colour and label.
        """
        flattened = []
        for item in objects:
            flattened += item if isinstance(item, list) else [item]
        return Image.from_pil(drawing.draw(self.to_pil(), flattened, labels))

    def __or__(self, objects: Any) -> "Image":
        return self.draw(objects)

    def _repr_png_(self) -> bytes:
        return pixels.notebook_png(self._decode())

    @property
    def _name(self) -> str:
        """What error messages call this image."""
        return self.uri or repr(self)

    def _decode(self) -> PIL.Image:
        return pixels.decode(self.to_bytes(), self._name)

    def _decode_keeping_palette(self) -> PIL.Image:
        """Decode the picture, but let a palette PNG keep its indices, which may be classes."""
        picture = pixels.load(self.to_bytes(), self._name)
        is_mask = (picture.format, picture.mode) == ("PNG", "P")
        return picture if is_mask else pixels.to_eight_bit(picture, self._name)

    def _crop_bounds(self, box: Box2d, width: int, height: int) -> tuple[int, int, int, int]:
        """Round a box outward to whole pixels, at least one, and clip it to the picture."""
        xmin, ymin, xmax, ymax = box
        left, top = math.floor(xmin), math.floor(ymin)
        right = max(math.ceil(xmax), left + 1)
        bottom = max(math.ceil(ymax), top + 1)
        if left >= width or top >= height or right <= 0 or bottom <= 0:
            raise UserError(f"{box} lies outside {self}, which is {width} × {height} pixels.")
        return max(left, 0), max(top, 0), min(right, width), min(bottom, height)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and (self.data, self.uri) == (other.data, other.uri)

    def __hash__(self) -> int:
        return hash((self.data, self.uri))

    def __repr__(self) -> str:
        return f"Image({self.uri!r})" if self.data is None else f"Image(<{len(self.data):,} bytes>)"
