"""A COCO or LVIS annotation file: a row for each image, with the list of its annotations."""

import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any

from pyspark.sql import types as T

from ndspark.jobs.sources.images import coco_shapes, labels
from ndspark.jobs.sources.images.listing import Entry, ImageListing
from ndspark.jobs.sources.text.reading import is_valid_unicode
from ndspark.spark_ext import Box2dType, MaskType, files
from ndspark.spark_ext.errors import UserError

# For each image, LVIS lists the classes known to be absent, and those only partly annotated.
_LVIS_COLUMNS = ("neg_category_ids", "not_exhaustive_category_ids")
_WHOLE_NUMBER = re.compile(r"-?\d+(\.0*)?")
_BIGINT_RANGE = range(-(2**63), 2**63)
_SIDE_RANGE = range(2**31)


class CocoFile:
    """Lists the images of a COCO file, whose pictures lie in the folder `images`.

    The driver parses the whole file, since an image's annotations may be anywhere in it.
    """

    def __init__(self, source: str, images: str | None) -> None:
        self._source = source
        coco = _load_json(source)
        if not isinstance(coco, dict) or "images" not in coco:
            raise UserError(
                f"{source} is not COCO, as it has no list of 'images'. For a plain table, save "
                "it as JSON Lines: one object on each line."
            )
        if images is None:
            raise UserError("a COCO file needs --images, the folder that holds its pictures.")
        self._folder = images
        self._has_folder = functools.cache(lambda name: files.exists(files.join(images, name)))
        self._class_names: dict[int, str | None] = {}
        self._entries: dict[str, Entry] = {}  # The key is the id as text, so 1 and "1" match.
        self._add_each(coco, "categories", self._add_category)
        self._add_each(coco, "images", self._add_image)
        self._add_each(coco, "annotations", self._add_annotation)
        if not self._entries:
            raise UserError(f"{source} lists no images.")

    def listing(
        self, table_classes: labels.ClassNumbers, table_types: dict[str, T.DataType]
    ) -> ImageListing:
        # A COCO file numbers its own categories, so those numbers are checked, and not changed.
        labels.check_same_numbers(self._class_names, table_classes, self._source)
        entries = list(self._entries.values())
        notes = []
        table_annotations = table_types.get("annotations")
        with_area = table_annotations is None or "area:" in table_annotations.simpleString()
        if not with_area:
            notes.append("The table's annotations have no area, so the file's is left out.")
        classes = {name: number for number, name in self._class_names.items()}
        return ImageListing(
            entries,
            _row_fields(entries, table_types, with_area=with_area),
            {"classes": classes},
            notes,
            make_converter=functools.partial(coco_shapes.make_converter, entries, notes),
        )

    def _add_each(self, coco: dict[str, Any], key: str, add: Callable[[Entry], None]) -> None:
        """Call `add` on each object of a top-level list, and name the object in any error."""
        items = [] if coco.get(key) is None else coco[key]
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise UserError(f"{self._source} is not COCO: its {key!r} is no list of objects.")
        for index, item in enumerate(items):
            try:
                add(item)
            except KeyError as error:
                raise UserError(f"{self._source}: {key}[{index}] lacks the key {error}.") from None
            except (ValueError, TypeError, OverflowError) as error:
                raise UserError(f"{self._source}: {key}[{index}]: {error}") from None

    def _add_category(self, item: Entry) -> None:
        number = _parse_integer(item["id"], "id")
        name = None if item["name"] is None else _parse_text(str(item["name"]), "name")
        if self._class_names.setdefault(number, name) != name:
            raise UserError(
                f"{self._class_names[number]!r} and {name!r} have the same id, {number}."
            )

    def _add_image(self, item: Entry) -> None:
        image_id = _parse_image_id(item["id"])
        path = self._image_path(item)
        if str(image_id) in self._entries:
            raise UserError(f"two images have the same id, {image_id!r}.")
        entry: Entry = {"image_id": image_id, "path": path, "annotations": []}
        for side in ("height", "width"):
            entry[side] = _parse_integer(item[side], side, _SIDE_RANGE)
        for name in _LVIS_COLUMNS:
            entry[name] = item.get(name)
            if entry[name]:
                entry[name] = [_parse_integer(label, name) for label in entry[name]]
        location = path if path.startswith("/") else files.join(self._folder, path)
        entry["image"] = files.normalize(location)
        self._entries[str(image_id)] = entry

    def _image_path(self, item: Entry) -> str:
        """Return an image's path, which starts from the folder of images unless it is absolute.

        LVIS gives only a URL, such as `.../val2017/0001.jpg`. The URL's last folder is kept if the
        folder of images has a subfolder of that name.
        """
        if "file_name" in item or "coco_url" not in item:
            return _parse_text(item["file_name"], "file_name").replace("\\", "/")
        parent, _, name = _parse_text(item["coco_url"], "coco_url").rpartition("/")
        folder = parent.rpartition("/")[2]
        return f"{folder}/{name}" if folder and self._has_folder(folder) else name

    def _add_annotation(self, item: Entry) -> None:
        entry = self._entries.get(str(_parse_image_id(item["image_id"])))
        if entry is None:
            raise UserError(
                f"annotation {item.get('id')} has image_id {item['image_id']!r}, "
                "which the file does not list."
            )
        label = _parse_integer(item["category_id"], "category_id")
        box = item.get("bbox")
        area = item.get("area")
        if box and (not isinstance(box, list) or len(box) != 4):
            raise UserError(f"bbox is {box!r:.80}, expected [x, y, width, height].")
        entry["annotations"].append(
            {
                "box": [_parse_float(value, "bbox") for value in box] if box else None,
                "mask": item.get("segmentation"),
                "label": label,
                "category": self._class_names.get(label),
                "crowd": bool(_parse_integer(item.get("iscrowd") or 0, "iscrowd", range(2))),
                "area": None if area is None else _parse_float(area, "area"),
            }
        )


def _row_fields(
    entries: list[Entry], table_types: dict[str, T.DataType], *, with_area: bool
) -> T.StructType:
    """Return the columns that follow "image". In an append, the table decides the optional ones."""
    shapes = T.StructType().add("box", Box2dType()).add("mask", MaskType())
    annotation = T.StructType([*shapes, *labels.CLASS_FIELDS]).add("crowd", "boolean")
    if with_area:
        annotation.add("area", "double")
    has_text_ids = table_types.get("image_id") == T.StringType() or any(
        isinstance(entry["image_id"], str) for entry in entries
    )
    fields = (
        T.StructType()
        .add("image_id", "string" if has_text_ids else "long")
        .add("path", "string")
        .add("height", "integer")
        .add("width", "integer")
        .add("annotations", T.ArrayType(annotation))
    )
    for name in _LVIS_COLUMNS:
        if table_types:
            is_wanted = name in table_types
        else:
            is_wanted = any(entry[name] is not None for entry in entries)
        if is_wanted:
            fields.add(name, T.ArrayType(T.LongType()))
    return fields


def _load_json(source: str) -> Any:
    data = files.read_bytes(source)
    try:
        return json.loads(data)
    except RecursionError:
        raise UserError(f"{source} is nested hundreds of levels deep. COCO has six.") from None
    except ValueError as error:
        # The json module says "Extra data" if more text follows the first value.
        hint = " If it is JSON Lines, pass --as table." if "Extra data" in str(error) else ""
        raise UserError(f"{source} is not valid JSON: {error}.{hint}") from None


def _parse_image_id(value: Any) -> int | str:
    """Return an id as an integer, or as text if it is text or is too large for a bigint."""
    if isinstance(value, str) or (isinstance(value, int) and abs(value) >= 2**63):
        return _parse_text(str(value), "an image's id")
    return _parse_integer(value, "an image's id")


def _parse_integer(value: Any, name: str, allowed: range = _BIGINT_RANGE) -> int:
    """Accept 1, 1.0 or "1". A float such as 1e20 is refused, since it may have lost digits."""
    number = int(str(value).partition(".")[0]) if _WHOLE_NUMBER.fullmatch(str(value)) else value
    if not isinstance(number, int) or number not in allowed:
        limits = f" from 0 to {allowed[-1]:,}" if allowed.start == 0 else ""
        raise UserError(f"{name} is {value!r:.80}, expected a whole number{limits}.")
    return int(number)


def _parse_float(value: Any, name: str) -> float:
    if not isinstance(value, int | float | str) or not math.isfinite(float(value)):
        raise UserError(f"{name} holds {value!r:.80}, expected a number.")
    return float(value)


def _parse_text(value: Any, name: str) -> str:
    if not isinstance(value, str) or not is_valid_unicode(value) or "\0" in value:
        raise UserError(f"{name} is {value!r:.80}, expected text.")
    return value
