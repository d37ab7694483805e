"""Decode a loader's images as its options ask: their mode, size and order of axes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.ml.data.options import LoaderOptions
from ndspark.ml.data.parquet.columns import LoaderColumn
from ndspark.ml.data.resources import allocate
from ndspark.spark_ext import Image, ImageType, columns, kinds
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.types import pixels, resizing


class ImageDecoder(ImageType):
    """Takes the place of the image type, at any depth of a column, while that is converted."""

    def __init__(self, mode: str, size: resizing.Size | None, channels_first: bool) -> None:
        self.mode = mode
        self.size = size
        self.channels_first = channels_first

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of every row, if all are sure to be uint8 of one shape."""
        if self.size is None or self.mode in pixels.STORED_MODES:
            return None
        channels = len(self.mode)  # A mode such as "RGB" has a letter for each channel.
        return (channels, *self.size) if self.channels_first else (*self.size, channels)

    def batch_to_numpy(self, structs: pa.StructArray) -> np.ndarray | list:
        return self.decode_and_measure(structs)[0]

    def decode_and_measure(
        self, structs: pa.StructArray
    ) -> tuple[np.ndarray | list, list[resizing.Size]]:
        """Return the images' pixels, and the height and width that each had before resizing."""
        rows: Any = [None] * len(structs)
        if self.shape is not None:
            rows = allocate((len(structs), *self.shape), np.dtype(np.uint8))
        stored_sizes = []
        for index, image in enumerate(self.objects(structs)):
            row, stored_size = self._decode(image)
            if self.channels_first:
                row = row.transpose(2, 0, 1)
            rows[index] = np.array(row, order="C") if isinstance(rows, list) else row
            stored_sizes.append(stored_size)
        return (columns.stack(rows) if isinstance(rows, list) else rows), stored_sizes

    def _decode(self, image: Image) -> tuple[np.ndarray, resizing.Size]:
        if self.size is None:
            row = image.to_numpy(self.mode)
            return row, (row.shape[0], row.shape[1])
        name = image.uri or repr(image)
        return resizing.decode_and_measure(image.to_bytes(), name, self.mode, self.size)


def with_decoders(
    wanted: Sequence[LoaderColumn], options: LoaderOptions
) -> tuple[LoaderColumn, ...]:
    """Return the columns, with an `ImageDecoder` in those whose images the options change."""
    modes = options.modes or {}
    if not (modes or options.image_size or options.channels_first):
        return tuple(wanted)
    kinds_by_column = {column.name: set(_tensor_kinds(column.data_type)) for column in wanted}
    image_columns = [name for name, within in kinds_by_column.items() if "image" in within]
    known_modes = pixels.MODES + pixels.STORED_MODES
    for name, mode in modes.items():
        if name not in image_columns:
            raise unknown("image column", str(name), image_columns)
        if mode not in known_modes:
            raise unknown("mode", str(mode), known_modes)
    if not image_columns:
        option = "image_size" if options.image_size else "channels_first"
        raise UserError(
            f"{option} is for columns of images, but there is none among "
            f"{', '.join(kinds_by_column)}. Arrays keep their own shape."
        )
    result = []
    for column in wanted:
        if column.name in image_columns:
            mode = modes.get(column.name, "RGB")
            decoder = ImageDecoder(mode, options.image_size, options.channels_first)
            column = replace(column, decode_as=_replace_images(column.data_type, decoder))
        result.append(column)
    return tuple(result)


def _tensor_kinds(data_type: T.DataType) -> Iterator[str]:
    """Yield the kinds within a type that become arrays. Those in a map do not."""
    if kind := kinds.kind_of(data_type):
        yield kind
    elif not isinstance(data_type, T.MapType):
        for child in kinds.child_types(data_type):
            yield from _tensor_kinds(child)


def _replace_images(data_type: T.DataType, decoder: ImageDecoder) -> T.DataType:
    if kind := kinds.kind_of(data_type):
        return decoder if kind == "image" else data_type
    return kinds.map_children(data_type, lambda child: _replace_images(child, decoder))
