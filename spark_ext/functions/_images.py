"""Functions of image columns."""

import hashlib
import os
from typing import Any

import numpy as np
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.spark_ext import files
from ndspark.spark_ext.arrays import NDArrayType
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.functions._kernels import ColumnOrName, deserialize_argument, row_kernel
from ndspark.spark_ext.types import pixels
from ndspark.spark_ext.types.geometry import CORNERS, Box2d, Box2dType
from ndspark.spark_ext.types.image import Image, ImageType

_HASH_DIGITS = 32  # A stored image's name has this many hex digits of its SHA-256.

# This says where to store images: a column of URIs, or one location for all rows.
Destination = Column | files.Location


def to_image(uri_or_bytes: ColumnOrName) -> Column:
    """Make an image from a column of URIs, or of files' bytes. Nothing is read or decoded."""
    return _to_image(uri_or_bytes)


def numpy_to_image(
    array: ColumnOrName, uri: Destination | None = None, format: str | None = None
) -> Column:
    """Encode uint8 pixels as an image: embedded, or stored at `uri` as `image_copy` does."""
    return _numpy_to_image(array, destination_column(uri), F.lit(format))


def image_to_numpy(image: ColumnOrName, mode: str = "RGB") -> Column:
    """Decode an image to height × width × channel, in a mode that `Image.to_numpy` takes."""
    return _image_to_numpy(image, F.lit(mode))


def crop(image: ColumnOrName, box: ColumnOrName | Box2d) -> Column:
    """Return the part of an image in a box."""
    if isinstance(box, Box2d):
        box = F.struct(*(F.lit(getattr(box, name)).alias(name) for name in CORNERS))
    return _crop(image, box)


def crops(image: ColumnOrName, boxes: ColumnOrName) -> Column:
    """Return an array of images, one for each in an array of boxes."""
    return _crops(image, boxes)


def resize(image: ColumnOrName, width: ColumnOrName | int, height: ColumnOrName | int) -> Column:
    """Resample an image to `width` × `height` pixels."""
    return _resize(image, width, height)


def image_copy(image: ColumnOrName, uri: Destination) -> Column:
    """Copy an image's file to `uri`, and return the copy.

    A URI that ends in an image's extension is the file. Any other is a folder, in which the file
    is named by the hash of its content. A file with other content is never replaced.
    """
    return _image_copy(image, destination_column(uri))


def destination_column(uri: Destination | None) -> Column | str:
    """Return a column of URIs. A path or a string with a slash is a location, not a column name."""
    if isinstance(uri, os.PathLike) or (isinstance(uri, str) and "/" in uri):
        return F.lit(files.normalize(uri))
    return F.lit(None).cast("string") if uri is None else uri


def store_image(image: Image, uri: str | None) -> Image:
    """Write an image to `uri` as `image_copy` describes, or leave it as it is if `uri` is None.

    A task that is run again finds the same bytes there, so this is safe to repeat.
    """
    if uri is None:
        return image
    if "://" not in uri and not uri.startswith(("/", "file:/")):
        raise UserError(
            f"{uri} is relative, so it would lie in a task's scratch folder. Give a full path."
        )
    data = image.to_bytes()
    if pixels.format_of_extension(uri) is None:
        with pixels.open_header(data, image.uri or repr(image)) as picture:
            # Pillow calls a JPEG that holds several pictures, as phones write, an MPO.
            extension = str(picture.format).lower().replace("mpo", "jpeg")
        digest = hashlib.sha256(data).hexdigest()[:_HASH_DIGITS]
        uri = files.join(uri, f"{digest}.{extension}")
    if not files.exists(uri):
        files.write_bytes(uri, data)
    elif files.read_bytes(uri) != data:
        raise UserError(
            f"{uri} already holds another image. Give each row its own name, or give a folder."
        )
    return Image(files.normalize(uri))


def _as_image(value: Any) -> Image:
    """Return a kernel's argument, which is a URI, a file's bytes or a struct, as an `Image`."""
    if isinstance(value, str | bytes):
        return Image(value)
    return deserialize_argument(value, ImageType())


@row_kernel("to_image", ImageType())
def _to_image(uri_or_bytes: Any) -> Image:
    return _as_image(uri_or_bytes)


@row_kernel("numpy_to_image", ImageType())
def _numpy_to_image(array: Any, uri: str | None = None, format: str | None = None) -> Image:
    format = format or pixels.format_of_extension(uri)
    image = Image.from_array(deserialize_argument(array, NDArrayType()), format=format)
    return store_image(image, uri)


@row_kernel("image_to_numpy", NDArrayType())
def _image_to_numpy(image: Any, mode: str = "RGB") -> np.ndarray:
    return _as_image(image).to_numpy(mode)


@row_kernel("crop", ImageType())
def _crop(image: Any, box: Any) -> Image:
    if isinstance(box, list):
        raise UserError("crop takes one box. For an array of boxes, use crops.")
    return _as_image(image).crop(deserialize_argument(box, Box2dType()))


@row_kernel("crops", T.ArrayType(ImageType()))
def _crops(image: Any, boxes: Any) -> list[Image | None]:
    if not isinstance(boxes, list):
        raise UserError("crops takes an array of boxes. For one box, use crop.")
    present = [deserialize_argument(box, Box2dType()) for box in boxes if box is not None]
    cropped = iter(_as_image(image).crops(present))
    return [None if box is None else next(cropped) for box in boxes]


@row_kernel("resize", ImageType())
def _resize(image: Any, width: int, height: int) -> Image:
    return _as_image(image).resize(width, height)


@row_kernel("image_copy", ImageType())
def _image_copy(image: Any, uri: str) -> Image:
    return store_image(_as_image(image), uri)
