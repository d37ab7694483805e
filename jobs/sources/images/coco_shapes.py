"""Turn COCO's boxes and segmentations into `Box2d` and `Mask` values that fit the upright picture.

ndspark always shows a photo turned as its EXIF orientation says. Some annotation tools do the same,
and some draw on the pixels as they are stored. Where the turn swaps width and height, the size that
the COCO file states tells which of the two its tool did.
"""

from typing import Any

from ndspark.jobs.sources.images.listing import DecodedSize, Entry, EntryConverter
from ndspark.spark_ext import Box2d, Mask
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.types import exif

_MAX_PATHS_SHOWN = 5


def make_converter(
    entries: list[Entry], notes: list[str], sizes: dict[int, DecodedSize]
) -> EntryConverter:
    """Decide which rows' annotations must turn with their photo, and add each doubt to `notes`.

    `sizes` has only the rows whose photo is turned, or is not of the size that the file states.
    """
    drawn_as_stored = []
    drawn_as_shown = []
    undecided = []  # The turn keeps the size of these photos, so their size tells nothing.
    wrong_size = []
    for row, (width, height, orientation) in sizes.items():
        stated = (entries[row]["width"], entries[row]["height"])
        turn_changes_size = exif.swaps_axes(orientation) and width != height
        if stated == (width, height) and turn_changes_size:
            drawn_as_shown.append(row)
        elif stated == (width, height):
            undecided.append(row)
        elif stated == (height, width) and turn_changes_size:
            drawn_as_stored.append(row)
        else:
            wrong_size.append(row)
    if drawn_as_stored and not drawn_as_shown:  # The tool that wrote this file ignores EXIF.
        drawn_as_stored += undecided
        undecided = []

    for rows, description in [
        (drawn_as_stored, "Photos that EXIF turns, whose annotations were turned with them"),
        (undecided, "Photos that EXIF turns, whose annotations are taken to fit them as shown"),
        (wrong_size, "Photos not of the size that the file states, which their annotations keep"),
    ]:
        if rows:
            notes.append(f"{description}: {len(rows):,} ({_first_paths(entries, rows)})")
    orientations = {row: sizes[row].orientation for row in drawn_as_stored}
    return lambda row, entry: _convert_entry(entry, orientations.get(row, exif.UPRIGHT))


def _first_paths(entries: list[Entry], rows: list[int]) -> str:
    paths = [entries[row]["path"] for row in rows[:_MAX_PATHS_SHOWN]]
    if len(rows) > _MAX_PATHS_SHOWN:
        paths.append("...")
    return ", ".join(paths)


def _convert_entry(entry: Entry, orientation: int) -> Entry:
    """Return an entry with boxes and masks as objects, all turned by an EXIF orientation."""
    height, width = entry["height"], entry["width"]
    annotations = []
    try:
        for annotation in entry["annotations"]:
            box = _to_box(annotation["box"], height, width, orientation)
            mask = _to_mask(annotation["mask"], height, width, orientation)
            annotations.append(annotation | {"box": box, "mask": mask})
    except (ValueError, TypeError, OverflowError) as error:
        raise UserError(f"the annotations of {entry['path']} are not valid: {error}") from None
    if exif.swaps_axes(orientation):
        height, width = width, height
    return entry | {"height": height, "width": width, "annotations": annotations}


def _to_box(bbox: list[float] | None, height: int, width: int, orientation: int) -> Box2d | None:
    """Convert COCO's `[x, y, width, height]`, drawn on a picture of the stated size."""
    if not bbox:
        return None
    if min(bbox[2:]) < 0:
        raise UserError(f"bbox is {bbox}, expected x, y, and a width and height of 0 or more.")
    left, top, right, bottom = Box2d.from_top_left(*bbox)
    transform = exif.TRANSFORMS[orientation]
    if transform.swap_axes:
        if (left + right) / 2 > width or (top + bottom) / 2 > height:
            raise UserError(
                f"bbox {bbox} lies outside the stated {width} × {height} pixels. EXIF turns "
                "the photo: if the box was drawn on it as shown, swap its width and height."
            )
        left, top = top, left
        right, bottom = bottom, right
        height, width = width, height
    if transform.flip_left_right:
        left, right = width - right, width - left
    if transform.flip_top_bottom:
        top, bottom = height - bottom, height - top
    return Box2d(left, top, right, bottom)


def _to_mask(segmentation: Any, height: int, width: int, orientation: int) -> Mask | None:
    """Convert COCO's run lengths, its list of polygons, or a single polygon."""
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        # Some tools write a size as "6" or 6.0.
        size = [float(side) for side in segmentation.get("size", (height, width))]
        mask = Mask.from_rle(segmentation | {"size": size}, height, width)
    elif isinstance(segmentation, list):
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        # Fewer than three points enclose nothing, and pycocotools would take two for a box.
        polygons = [polygon for polygon in polygons if len(polygon) >= 6]
        mask = Mask.from_polygons(polygons, height, width)
    else:
        raise UserError(
            f"a segmentation is {segmentation!r:.80}, expected polygons or run lengths."
        )
    if orientation == exif.UPRIGHT:
        return mask
    return Mask(exif.turn_upright(mask.to_numpy(), orientation))
