"""A COCO annotation file: a row for each image, with the list of its annotations."""

import json
from typing import Any

from pyspark.sql import types as T

from jobs.sources.images import Entry, Listing
from jobs.sources.labels import CLASS_FIELDS
from spark_ext import Box2d, Box2dType, Mask, MaskType, files
from spark_ext.errors import UserError


class CocoFile:
    """The whole file is parsed on the driver, since an image's annotations may lie anywhere."""

    def __init__(self, source: str, images: str | None) -> None:
        if images is None:
            raise UserError("a COCO file needs --images, the folder that holds its pictures.")
        try:
            coco = json.loads(files.read_bytes(source))
        except UserError:
            raise
        except ValueError as error:
            raise UserError(f"{source} is not valid JSON: {error}.") from None
        try:
            self._names = {item["id"]: item["name"] for item in coco.get("categories", ())}
            self._entries = {item["id"]: _image(item, images) for item in coco["images"]}
            if len(self._entries) < len(coco["images"]):
                raise UserError(f"{source} gives two images the same id.")
            for annotation in coco.get("annotations", ()):
                self._add(annotation)
        except KeyError as error:
            raise UserError(f"{source} is not COCO: an object lacks the key {error}.") from None
        except (TypeError, AttributeError) as error:
            raise UserError(f"{source} is not COCO: {error}.") from None
        if not self._entries:
            raise UserError(f"{source} lists no images.")

    def _add(self, annotation: dict[str, Any]) -> None:
        if annotation["image_id"] not in self._entries:
            raise UserError(
                f"annotation {annotation.get('id')} has image_id {annotation['image_id']!r}, "
                "which the file does not list."
            )
        self._entries[annotation["image_id"]]["annotations"].append(
            {
                "box": annotation.get("bbox"),
                "mask": annotation.get("segmentation"),
                "label": annotation["category_id"],
                "category": self._names.get(annotation["category_id"]),
                "crowd": annotation.get("iscrowd") in (1, "1"),
            }
        )

    def listing(self, known: dict[str, int]) -> Listing:
        """`known` has no bearing: a COCO file numbers its own categories."""
        shapes = T.StructType().add("box", Box2dType()).add("mask", MaskType())
        annotation = T.StructType([*shapes, *CLASS_FIELDS]).add("crowd", "boolean")
        numbered = all(isinstance(key, int) for key in self._entries)
        fields = T.StructType().add("image_id", "long" if numbered else "string")
        fields.add("path", "string").add("height", "integer").add("width", "integer")
        fields.add("annotations", T.ArrayType(annotation))
        classes = {name: number for number, name in self._names.items()}
        return Listing(self._entries.values(), fields, _build, {"classes": classes})


def _image(item: dict[str, Any], folder: str) -> Entry:
    path = item["file_name"].replace("\\", "/")
    return {
        "image": files.normalize(path if path.startswith("/") else files.join(folder, path)),
        "image_id": item["id"],
        "path": path,
        "height": item["height"],
        "width": item["width"],
        "annotations": [],
    }


def _build(entry: Entry) -> Entry:
    def typed(annotation: Entry) -> Entry:
        box, mask = annotation["box"], annotation["mask"]
        make = Mask.from_rle if isinstance(mask, dict) else Mask.from_polygons
        return annotation | {
            "box": Box2d.from_top_left(*map(float, box)) if box else None,
            "mask": make(mask, size["height"], size["width"]) if mask else None,
            "label": int(annotation["label"]),
        }

    try:
        size = {side: int(entry[side]) for side in ("height", "width")}
        return entry | size | {"annotations": list(map(typed, entry["annotations"]))}
    except (ValueError, TypeError) as error:
        raise UserError(f"the annotations of {entry['path']} are not valid: {error}") from None
