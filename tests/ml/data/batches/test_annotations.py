"""Boxes, points and masks under `image_size`, against where the object is in the resized pixels."""

import io

import numpy as np
import pyarrow.compute as pc
import pytest
from PIL import Image as PIL
from pyspark.sql import types as T
from torch.utils.data import DataLoader

from ndspark.ml.data import Reader
from ndspark.ml.torch import Dataset
from ndspark.spark_ext import (
    Box2d,
    Box2dType,
    Image,
    ImageType,
    Mask,
    MaskType,
    Point,
    PointType,
    UserError,
    cells,
    columns,
)
from tests.ml.data.tables import write

SIZE = (16, 24)
FRAMED = [6, 8, 18, 12]  # the object of every scene, at SIZE
ANNOTATION = T.StructType().add("box", Box2dType()).add("mask", MaskType()).add("at", PointType())
SCENE = T.StructType().add("image", ImageType()).add("boxes", T.ArrayType(Box2dType()))


def scene(down, across, format="PNG", is_turned=False):
    """Return a photo of so many times SIZE with one white object, and the object's annotation."""
    box = np.multiply(FRAMED, [across, down] * 2)
    values = np.zeros((SIZE[0] * down, SIZE[1] * across), np.uint8)
    values[box[1] : box[3], box[0] : box[2]] = 255
    exif, file = PIL.Exif(), io.BytesIO()
    exif[0x0112] = 6 if is_turned else 1
    PIL.fromarray(np.rot90(values) if is_turned else values).save(file, format, exif=exif)
    annotation = {"box": Box2d(*box), "mask": Mask(values), "at": Point(*box[:2])}
    return Image(file.getvalue()), annotation


def bounds(is_inside):
    down, across = np.nonzero(np.asarray(is_inside))
    return [across.min(), down.min(), across.max() + 1, down.max() + 1]


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    scenes = [scene(2, 5), scene(9, 12, "JPEG"), scene(3, 1, is_turned=True)]
    scenes += [scene(4, 7, "JPEG", is_turned=True), scene(1, 2), scene(2, 2)]
    rows = {
        "count": range(6),
        "image": [image for image, _ in scenes],
        "box": [one["box"] for _, one in scenes],
        "annotations": [[one] * n for n, (_, one) in enumerate(scenes)],
    }
    types = {"image": ImageType(), "box": Box2dType(), "annotations": T.ArrayType(ANNOTATION)}
    return write(tmp_path_factory.mktemp("t") / "t", rows, types, row_group_size=2)


def check_row(row):
    assert bounds(row["image"][..., 0] > 127) == FRAMED == row["box"].tolist()
    found, count = row["annotations"], int(row["count"])
    assert np.asarray(found["box"]).tolist() == [FRAMED] * count
    assert np.asarray(found["at"]).tolist() == [[*FRAMED[:2], 0]] * count
    assert [bounds(mask) for mask in found["mask"]] == [FRAMED] * count
    assert tuple(found["mask"].shape) == (count, *SIZE)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_annotations_follow_their_photo_in_every_epoch(coco, batch_size):
    reader = Reader(coco, image_size=SIZE, batch_size=batch_size, shuffle=True)
    rows = [row for _ in range(2) for batch in reader for row in columns.rows(batch)]
    assert len(rows) == 12
    for row in rows:
        check_row(row)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_they_follow_in_torch_and_tensorflow(coco):
    from ndspark.ml.tf import from_table

    for row in DataLoader(Dataset(coco, image_size=SIZE), None, num_workers=1):
        check_row(row)
    for row in from_table(coco, image_size=SIZE).as_numpy_iterator():
        check_row(row)


def test_they_follow_in_a_block_too_large_for_one_arrow_array(coco, monkeypatch):
    monkeypatch.setattr(cells, "MAX_BYTES", 0)
    (batch,) = Reader(coco, image_size=SIZE, shuffle=True)
    assert batch["image"].shape == (6, *SIZE, 3)
    for row in columns.rows(batch):
        check_row(row)


def test_a_transform_must_say_who_scales(coco):
    def boxes(**settings):
        return [box.tolist() for box in Dataset(coco, transform=lambda r: r["box"], **settings)]

    with pytest.raises(UserError, match="could move 'box', 'annotations'"):
        boxes(image_size=SIZE)
    assert boxes(image_size=SIZE, scale_boxes=True) == [FRAMED] * 6
    assert boxes(image_size=SIZE, scale_boxes=False) == boxes() != [FRAMED] * 6
    assert len(Dataset(coco, columns=["image"], image_size=SIZE, transform=dict)) == 6


def test_of_several_photos_the_user_names_one_but_a_label_map_is_none(tmp_path):
    (left, on_left), (right, on_right) = scene(2, 3), scene(5, 1)
    rows = {"left": [left], "right": [right], "a": [on_left["box"]], "b": [on_right["box"]]}
    types = dict.fromkeys(["left", "right"], ImageType()) | dict.fromkeys("ab", Box2dType())
    path = write(tmp_path / "t", rows, types)

    def boxes(**settings):
        (batch,) = Reader(path, image_size=SIZE, **settings)
        return batch["a"][0].tolist(), batch["b"][0].tolist()

    with pytest.raises(UserError, match="any image of 'left' or 'right'"):
        boxes()
    assert boxes(scale_boxes={"a": "left", "b": "right"}) == (FRAMED, FRAMED)
    assert boxes(scale_boxes={"b": "right"}) == (list(on_left["box"]), FRAMED)
    assert boxes(modes={"left": "P"})[1] == FRAMED


def test_each_frame_of_a_list_scales_its_own_boxes(tmp_path):
    frames = [{"image": i, "boxes": [a["box"], None]} for i, a in (scene(2, 3), scene(4, 1))]
    rows = {"frames": [frames, None, [], [None, frames[1]]], "box": [Box2d(0, 0, 1, 1)] * 4}
    path = write(tmp_path / "t", rows, {"frames": T.ArrayType(SCENE), "box": Box2dType()})
    (batch,) = Reader(path, columns=["frames"], image_size=SIZE)
    found = [frame for row in batch["frames"] for frame in row or () if frame]
    assert [frame["boxes"][0].tolist() for frame in found] == [FRAMED] * 3
    assert [bounds(frame["image"][..., 0] > 127) for frame in found] == [FRAMED] * 3
    with pytest.raises(UserError, match=r"scale 'box' .* any image of 'frames.image'"):
        Reader(path, image_size=SIZE)


def test_what_has_no_known_scale_is_refused(tmp_path):
    image, one = scene(2, 3)
    rows = {
        "image": [image, None],
        "box": [one["box"]] * 2,
        "at": [Point(3, 2, 1), None],
        "share": [Box2d(0.25, 0.5, 1, 1), None],
        "map": [{"a": one["box"]}] * 2,
    }
    types = {"image": ImageType(), "box": Box2dType(), "at": PointType(), "share": Box2dType()}
    path = write(tmp_path / "t", rows, types | {"map": T.MapType(T.StringType(), Box2dType())})
    messages = {"box": "is null", "at": "z is not 0", "share": "fractions of 1", "map": "in a map"}
    for name, message in messages.items():
        with pytest.raises(UserError, match=message):
            list(Reader(path, columns=["image", name], image_size=SIZE))
    settings = {"scale_boxes": {"box": "image", "at": "image"}, "image_size": SIZE}
    (batch,) = Reader(path, filter=pc.field("image").is_valid(), **settings)
    assert batch["box"].tolist() == [FRAMED] and batch["at"].tolist() == [[1, 1, 1]]


def test_pixel_coordinates_in_plain_numbers_are_not_left_behind(tmp_path):
    rows = {
        "image": [scene(2, 3)[0]] * 2,
        "objects": [{"bbox": [[18.0, 16, 36, 8], None], "area": [288, 0]}, None],
        "people": [[], [{"keypoints": [18, None, 2]}]],
        "boxes": np.array([[FRAMED]] * 2),
        "xmin": [0, 18],
        "gt_boxes": [[[0.25, 0.5, 0.75, 1.01]], []],
        "face_box": [{"x": 18, "y": 16}] * 2,
        "num_boxes": [7, 0],
    }
    path = write(tmp_path / "t", rows, {"image": ImageType()})
    for name in ("objects", "people", "boxes", "xmin", "face_box"):
        with pytest.raises(UserError, match=f"'{name}.* pixel coordinates as plain numbers"):
            list(Reader(path, columns=["image", name], image_size=SIZE))
    (batch,) = Reader(path, columns=["image", "gt_boxes", "num_boxes"], image_size=SIZE)
    assert batch["gt_boxes"][0].tolist() == rows["gt_boxes"][0]
    (batch,) = Reader(path, image_size=SIZE, scale_boxes=False)
    assert batch["boxes"].tolist() == [[FRAMED]] * 2
