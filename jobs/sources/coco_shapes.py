"""COCO's boxes and masks, placed on the picture as it is shown.

Some annotation tools turn a photo as its EXIF says, and some do not. The size that the file states
tells which, where the turn swaps width and height.
"""

from typing import Any

from ndspark.jobs.sources.images import Build, Entry, Frame
from ndspark.spark_ext import Box2d, Mask
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.types.exif import TRANSFORMS, turn_upright


def builder(entries: list[Entry], notes: list[str], frames: dict[int, Frame]) -> Build:
    """Decide which rows' annotations must turn with their photo, and note each doubt."""
    stored, shown, unclear, misfit = list[int](), list[int](), list[int](), list[int]()
    for row, (width, height, orientation) in frames.items():
        stated, swaps = (entries[row]["width"], entries[row]["height"]), TRANSFORMS[orientation][0]
        if stated == (width, height):
            (shown if swaps and width != height else unclear).append(row)
        else:
            (stored if swaps and stated == (height, width) else misfit).append(row)
    if stored and not shown:  # the tool that wrote this file ignores EXIF
        stored, unclear = stored + unclear, []
    for rows, said in [
        (stored, "Photos that EXIF turns, whose annotations were turned with them"),
        (unclear, "Photos that EXIF turns, whose annotations are taken to fit them as shown"),
        (misfit, "Photos not of the size that the file states, which their annotations keep"),
    ]:
        if rows:
            paths = ", ".join(entries[row]["path"] for row in rows[:5])
            notes.append(f"{said}: {len(rows):,} ({paths}{', ...' * (len(rows) > 5)})")
    turns = {row: frames[row].orientation for row in stored}
    return lambda row, entry: _typed(entry, turns.get(row, 1))


def _typed(entry: Entry, orientation: int) -> Entry:
    height, width = entry["height"], entry["width"]
    try:
        annotations = [
            item
            | {
                "box": item["box"] and _box(item["box"], height, width, orientation),
                "mask": _mask(item["mask"], height, width, orientation),
            }
            for item in entry["annotations"]
        ]
    except (ValueError, TypeError, OverflowError) as error:
        raise UserError(f"the annotations of {entry['path']} are not valid: {error}") from None
    size = {"height": width, "width": height} if TRANSFORMS[orientation][0] else {}
    return entry | size | {"annotations": annotations}


def _box(numbers: list[float], height: int, width: int, orientation: int) -> Box2d:
    if min(numbers[2:]) < 0:
        raise UserError(f"bbox is {numbers}, expected x, y, and a width and height of 0 or more.")
    left, top, right, bottom = Box2d.from_top_left(*numbers)
    swap, mirror, flip = TRANSFORMS[orientation]
    if swap:
        if (left + right) / 2 > width or (top + bottom) / 2 > height:
            raise UserError(
                f"bbox {numbers} lies outside the stated {width} × {height} pixels. EXIF turns "
                "the photo: if the box was drawn on it as shown, swap its width and height."
            )
        left, top, right, bottom, height, width = top, left, bottom, right, width, height
    if mirror:
        left, right = width - right, width - left
    if flip:
        top, bottom = height - bottom, height - top
    return Box2d(left, top, right, bottom)


def _mask(shape: Any, height: int, width: int, orientation: int) -> Mask | None:
    if not shape:
        return None
    if isinstance(shape, dict):
        size = [float(side) for side in shape.get("size", (height, width))]  # it may be "6" or 6.0
        mask = Mask.from_rle(shape | {"size": size}, height, width)
    elif isinstance(shape, list):
        polygons = shape if isinstance(shape[0], list) else [shape]
        # Fewer than three points enclose nothing, and pycocotools would take two for a box.
        mask = Mask.from_polygons([p for p in polygons if len(p) >= 6], height, width)
    else:
        raise UserError(f"a segmentation is {shape!r:.80}, expected polygons or run lengths.")
    return mask if orientation == 1 else Mask(turn_upright(mask.to_numpy(), orientation))
