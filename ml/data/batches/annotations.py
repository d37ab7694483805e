"""Keep boxes, points and masks on their objects when `image_size` resizes a photo.

A mask knows its own size, so it is simply resized too. A box or a point is scaled by as much as its
photo was, which is known only once that has been decoded.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.ml.data.batches.images import ImageDecoder
from ndspark.ml.data.options import LoaderOptions, null_filter_advice
from ndspark.ml.data.parquet.columns import LoaderColumn
from ndspark.spark_ext import MaskType, columns, kinds
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.types import pixels, resizing

_ANNOTATION_KINDS = ("box2d", "point", "mask")
# Plain numbers with such a name are coordinates, in a layout that nothing records.
_BOX = r"(.*[._])?(b|bounding)?box(es)?"
_VECTOR_NAME = re.compile(rf"{_BOX}|(.*[._])?(keypoints|landmarks)", re.IGNORECASE)
_EDGE_NAME = re.compile(
    rf"{_BOX}[._]([xy]\d?|left|top)|({_BOX}_|.*\.)?[xy]_?(min|max)", re.IGNORECASE
)
_LARGEST_SHARE = 2  # A box that is given in shares of its photo may reach a little beyond it.
_WAYS_OUT = (
    "Map each column that is to be scaled to its photo's, as in scale_boxes={'boxes': 'image'}, "
    "or pass scale_boxes=False to keep the stored coordinates."
)


@dataclass(frozen=True)
class _Place:
    """Where in a row the values of one kind lie."""

    kind: str
    data_type: T.DataType
    path: tuple[str, ...]  # the column, and the fields within it
    lists: tuple[tuple[str, ...], ...]  # the path of each list around it, the outermost first
    is_in_map: bool

    def __str__(self) -> str:
        return repr(".".join(self.path))


class MaskResizer(MaskType):
    """Takes the place of the mask type, at any depth of a column, while that is converted."""

    def __init__(self, size: resizing.Size) -> None:
        self._size = size

    def batch_to_numpy(self, structs: pa.StructArray) -> np.ndarray:
        out = np.empty((len(structs), *self._size), np.uint8)
        for target, mask in zip(out, self.objects(structs), strict=True):
            target[...] = resizing.resample_nearest(mask.to_numpy(), self._size)
        return out


class _MeasuringDecoder(ImageDecoder):
    """Converts a photo as if it were a struct of its `pixels` and the `scale` of its x and y."""

    def __init__(self, decoder: ImageDecoder) -> None:
        super().__init__(decoder.mode, decoder.size, decoder.channels_first)

    def batch_to_numpy(self, structs: pa.StructArray) -> Any:
        values, stored_sizes = self.decode_and_measure(structs)
        scales = np.divide(self.size or (), np.reshape(stored_sizes, (-1, 2)))
        return {"pixels": values, "scale": scales[:, ::-1]}


class AnnotationScaler:
    """Decides which photo each annotation follows, and scales the annotations of batches.

    `columns` are the given ones with their masks resized. A batch that `scale` is to take must be
    converted by `measuring_columns` instead.
    """

    def __init__(self, wanted: Sequence[LoaderColumn], options: LoaderOptions) -> None:
        self.columns = self.measuring_columns = tuple(wanted)
        self._option = options.scale_boxes
        self._scaled_columns: list[str] = []
        self._coordinates_by_photo: dict[_Place, list[_Place]] = {}
        self._plain_coordinates: list[_Place] = []
        if options.image_size is None or options.scale_boxes is False:
            return
        places = [p for c in wanted for p in _places(c.decode_as or c.data_type, (c.name,))]
        photos = [place for place in places if place.kind == "image" and not place.is_in_map]
        annotations = [place for place in places if place.kind in _ANNOTATION_KINDS]
        photo_columns = options.scale_boxes if isinstance(options.scale_boxes, Mapping) else None
        if photo_columns is not None:
            _check_names(photo_columns, annotations, photos)
            annotations = [place for place in annotations if place.path[0] in photo_columns]
        else:
            self._plain_coordinates = list(filter(_holds_plain_coordinates, places))
        self._scaled_columns = list(dict.fromkeys(place.path[0] for place in annotations))
        for place in annotations:
            if place.is_in_map:
                raise UserError(f"image_size cannot scale {place}, which is in a map. {_WAYS_OUT}")
            if place.kind == "mask":
                self.columns = _with_type(self.columns, place, MaskResizer(options.image_size))
                continue
            candidates = photos
            if photo_columns is not None:
                candidates = [p for p in photos if p.path[0] == photo_columns[place.path[0]]]
            self._coordinates_by_photo.setdefault(_photo_of(place, candidates), []).append(place)
        self.measuring_columns = self.columns
        for photo in self._coordinates_by_photo:
            decoder = _MeasuringDecoder(_decoder_at(photo))
            self.measuring_columns = _with_type(self.measuring_columns, photo, decoder)

    def check_transform(self) -> None:
        """Refuse a transform that may scale the annotations too, unless the user has chosen."""
        if self._scaled_columns and self._option is None:
            names = ", ".join(map(repr, self._scaled_columns))
            raise UserError(
                f"both image_size and the transform could move {names} to the resized photo, and "
                "only one must. Pass scale_boxes=True to have them scaled before the transform, or "
                "scale_boxes=False if the transform scales them."
            )

    def scale(self, batch: dict[str, Any]) -> None:
        """Scale a batch's boxes and points in place, and leave only the pixels of its photos."""
        for place in self._plain_coordinates:
            _refuse_pixels(batch, place)
        for photo, places in self._coordinates_by_photo.items():
            _, scales = _split_off_scales(batch, photo.path)
            for place in places:
                for coordinates, scale in _pair_with_scales(batch, place.path, scales):
                    self._scale_array(coordinates, scale, place, photo)

    def _scale_array(
        self, coordinates: np.ndarray, scale: np.ndarray | None, place: _Place, photo: _Place
    ) -> None:
        if not coordinates.size:
            return
        if scale is None:
            raise UserError(
                f"cannot scale {place} in a row whose photo, {photo}, is null. "
                + null_filter_advice(photo.path)
            )
        if self._option is None and coordinates.max() <= 1 and (coordinates % 1).any():
            raise UserError(
                f"{place} has a row whose coordinates are all fractions of 1, so they may be "
                "shares of the photo's size, which image_size must not scale. Pass "
                "scale_boxes=False if they are, or scale_boxes=True if they are pixels."
            )
        if place.kind == "box2d":
            coordinates[..., 2:] *= scale
        elif not isinstance(self._option, Mapping) and coordinates[..., 2].any():
            raise UserError(
                f"{place} has a point whose z is not 0, so it may lie in space and not on the "
                f"photo that image_size resizes. {_WAYS_OUT}"
            )
        coordinates[..., :2] *= scale


def _places(
    data_type: T.DataType,
    path: tuple[str, ...],
    lists: tuple[tuple[str, ...], ...] = (),
    is_in_map: bool = False,
) -> Iterator[_Place]:
    """Yield the place of each UDT and each number within a type."""
    if kind := "image" if isinstance(data_type, ImageDecoder) else kinds.kind_of(data_type):
        yield _Place(kind, data_type, path, lists, is_in_map)
    elif isinstance(data_type, T.IntegralType | T.FloatType | T.DoubleType):
        yield _Place("number", data_type, path, lists, is_in_map)
    elif isinstance(data_type, T.StructType):
        for field in data_type:
            yield from _places(field.dataType, (*path, field.name), lists, is_in_map)
    elif isinstance(data_type, T.ArrayType):
        yield from _places(data_type.elementType, path, (*lists, path), is_in_map)
    elif isinstance(data_type, T.MapType):
        yield from _places(data_type.valueType, path, lists, is_in_map=True)


def _holds_plain_coordinates(place: _Place) -> bool:
    """Go by the name. A lone number that is named like boxes, as `num_boxes` is, counts them."""
    if place.kind not in ("number", "ndarray") or place.is_in_map:
        return False
    name = ".".join(place.path)
    is_vector = place.kind == "ndarray" or place.path in place.lists
    return bool(_EDGE_NAME.fullmatch(name) or (is_vector and _VECTOR_NAME.fullmatch(name)))


def _refuse_pixels(batch: dict[str, Any], place: _Place) -> None:
    """Refuse plain coordinates, unless they are shares of the photo, which stay true."""
    for values, _ in _pair_with_scales(batch, place.path, None):
        if np.any(values > _LARGEST_SHARE):
            raise UserError(
                f"{place} seems to hold pixel coordinates as plain numbers, which image_size "
                "cannot scale with their photo. Store them as Box2d or Point, or leave the column "
                "out, or pass scale_boxes=False to keep the stored coordinates."
            )


def _check_names(
    photo_columns: Mapping[str, str], annotations: list[_Place], photos: list[_Place]
) -> None:
    annotation_names = list(dict.fromkeys(place.path[0] for place in annotations))
    photo_names = list(dict.fromkeys(place.path[0] for place in photos))
    for name, photo_name in photo_columns.items():
        if name not in annotation_names:
            raise unknown("column of boxes, points or masks", str(name), annotation_names)
        if photo_name not in photo_names:
            raise unknown("image column", str(photo_name), photo_names)


def _decoder_at(photo: _Place) -> ImageDecoder:
    assert isinstance(photo.data_type, ImageDecoder)
    return photo.data_type


def _photo_of(annotation: _Place, images: list[_Place]) -> _Place:
    """Return the one photo that an annotation can belong to, or refuse to guess."""
    # An image that is read as its own numbers, beside one in colour, is a map of labels or depths.
    photos = [i for i in images if _decoder_at(i).mode not in pixels.STORED_MODES] or images
    photo = photos[0]
    # A photo in a list has only those annotations that are in the same item of it.
    if len(photos) > 1 or annotation.lists[: len(photo.lists)] != photo.lists:
        raise UserError(
            f"image_size must scale {annotation} with its photo, but that could be any image of "
            f"{' or '.join(map(str, photos))}. {_WAYS_OUT}"
        )
    return photo


def _with_type(
    wanted: tuple[LoaderColumn, ...], place: _Place, new_type: T.DataType
) -> tuple[LoaderColumn, ...]:
    """Return the columns, of which one now converts the values at a place by another type."""
    return tuple(
        replace(c, decode_as=_replace_at(c.decode_as or c.data_type, place.path[1:], new_type))
        if c.name == place.path[0]
        else c
        for c in wanted
    )


def _replace_at(data_type: Any, path: tuple[str, ...], new_type: T.DataType) -> T.DataType:
    if isinstance(data_type, T.ArrayType):
        return T.ArrayType(_replace_at(data_type.elementType, path, new_type))
    if not path:
        return new_type
    fields = list(data_type)
    index = data_type.names.index(path[0])
    changed = _replace_at(fields[index].dataType, path[1:], new_type)
    fields[index] = T.StructField(path[0], changed, True, fields[index].metadata)
    return T.StructType(fields)


def _split_off_scales(values: Any, path: tuple[str, ...]) -> tuple[Any, Any]:
    """Return converted values with bare pixels at `path`, and the scales, nested by row alike."""
    if values is None:
        return None, None
    if isinstance(values, list):
        pairs = [_split_off_scales(row, path) for row in values]
        return columns.stack([row for row, _ in pairs]), [scale for _, scale in pairs]
    if not path:
        return values["pixels"], values["scale"]
    values[path[0]], scales = _split_off_scales(values[path[0]], path[1:])
    return values, scales


def _pair_with_scales(
    values: Any, path: tuple[str, ...], scales: Any
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Yield views of the coordinates at `path`, each with its photo's scale, or None for a null."""
    is_one_photo = scales is None or (isinstance(scales, np.ndarray) and scales.ndim == 1)
    if values is None:
        return
    if isinstance(values, dict):
        yield from _pair_with_scales(values[path[0]], path[1:], scales)
    elif not is_one_photo:
        for row, scale in zip(values, scales, strict=True):
            yield from _pair_with_scales(row, path, scale)
    elif isinstance(values, list):
        for item in values:
            yield from _pair_with_scales(item, path, scales)
    else:
        yield values, scales
