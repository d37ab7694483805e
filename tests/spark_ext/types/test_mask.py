"""Masks from arrays, run lengths and polygons, against pycocotools."""

import json

import numpy as np
import pytest
from pycocotools import mask as coco

from ndspark.spark_ext import Mask, MaskType, UserError
from tests import outside

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


def stored(mask):
    """Pass a mask through its stored form, in which polygons are float32."""
    form, height, width, polygons, runs = MaskType().serialize(mask)
    polygons = polygons and [np.float32(polygon).tolist() for polygon in polygons]
    return MaskType().deserialize((form, height, width, polygons, runs))


def polygon_cases():
    random = np.random.default_rng(0)
    for _ in range(500):  # one decimal puts many vertices just where the rasteriser rounds
        sizes = 2 * random.integers(3, 9, random.integers(1, 4))
        yield [random.uniform(-9, 40, n).round(random.integers(4)).tolist() for n in sizes], 23, 31
    yield [[3, 3, 3, 3, 9, 3, 9, 3, 9, 8]], 10, 12
    yield [[-5, -5, 50, -5, 50, 50, -5, 50]], 10, 12


def real_cases():
    data = json.loads(outside.path("media/coco.json").read_text())
    images = {image["id"]: image for image in data["images"]}
    for annotation in data["annotations"]:
        image = images[annotation["image_id"]]
        if not annotation["iscrowd"]:
            yield annotation["segmentation"], image["height"], image["width"]


@pytest.mark.parametrize("cases", [polygon_cases, real_cases])
def test_polygons_fill_as_in_pycocotools(cases):
    for polygons, height, width in cases():
        expected = coco.decode(coco.merge(coco.frPyObjects(polygons, height, width)))
        found = stored(Mask.from_polygons(polygons, height, width)).to_numpy()
        assert found.dtype == np.uint8
        assert np.array_equal(found, expected), polygons


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999, 1])
def test_arrays_and_both_forms_of_rle_agree_with_pycocotools(share):
    array = (np.random.default_rng(1).random((70, 90)) < share).astype(np.uint8)
    rle = coco.encode(np.asfortranarray(array))
    runs = MaskType().serialize(Mask(array))[4]
    assert coco.frPyObjects({"counts": runs, "size": [70, 90]}, 70, 90) == rle
    masks = [Mask(array * 255), Mask.from_rle(rle), Mask.from_rle(rle["counts"].decode(), 70, 90)]
    for mask in [*masks, Mask.from_rle(runs, height=70, width=90)]:
        np.testing.assert_array_equal(stored(mask).to_numpy(), array, strict=True)
        assert mask.area == coco.area(rle)


def test_fewer_than_three_points_cover_nothing():
    triangle = [1, 1, 7, 1, 4, 6]
    assert Mask.from_polygons([[], [2, 2], [0, 0, 7, 5]], 8, 8).area == 0
    assert Mask.from_polygons([[0, 0, 7, 5], triangle], 8, 8) == Mask.from_polygons(
        [triangle], 8, 8
    )


def test_runs_of_many_millions_of_pixels():
    """pycocotools 2.0.11 overruns a buffer on this mask, so the area comes from the rectangles."""
    band = [2200, 0, 4500, 0, 4500, 8000, 2200, 8000]
    corner = [6999, 7991, 7000, 7991, 7000, 8000, 6999, 8000]
    assert Mask.from_polygons([band, corner], 8000, 7000).area == 2300 * 8000 + 1 * 9


def test_runs_may_be_written_as_floats():
    assert Mask.from_rle({"counts": [1.0, 3.0], "size": [2.0, 2.0]}) == Mask([[0, 1], [1, 1]])


def test_equality_and_iou_go_by_pixels():
    square = Mask.from_polygons([[1, 1, 3, 1, 3, 3, 1, 3]], 4, 5)
    array = np.zeros((4, 5), bool)
    array[1:3, 1:3] = True
    assert {square} == {Mask(array)}
    assert square != Mask(~array)
    assert square.iou(Mask(np.roll(array, 1, axis=1))) == 2 / 6
    assert repr(square) == "Mask(height=4, width=5, polygons=1)"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mask(np.zeros((2, 2, 3))), "height × width"),
        (lambda: Mask.from_rle([1, 2], 2, 2), "cover 3 pixels"),
        (lambda: Mask.from_rle([5, -1], 2, 2), "run lengths"),
        (lambda: Mask.from_rle([1.5, 2.5], 2, 2), "run lengths"),
        (lambda: Mask.from_rle([[1], [1, 2]], 2, 2), "run lengths"),
        (lambda: Mask.from_rle({"counts": [4], "size": 4}), r"size is \[4\]"),
        (lambda: Mask.from_rle([4], 2.5, 2), "whole numbers"),
        (lambda: Mask.from_rle("\ud800", 2, 2), "compressed form"),
        (lambda: Mask.from_rle([4]), "needs the height"),
        (lambda: Mask.from_rle({"counts": [6], "size": [2, 3]}, 3, 2), r"size is \[2, 3\]"),
        (lambda: Mask.from_rle("1 2", 2, 2), "compressed form"),
        (lambda: Mask.from_rle([10**12], 10**6, 10**6), "limit"),
        (lambda: Mask.from_polygons([[1, 2, 3]], 4, 4), "flat list"),
        (lambda: Mask.from_polygons([1, 2, 3, 4, 5, 6], 4, 4), "flat list"),
        (lambda: Mask.from_polygons([["a", "b"]], 4, 4), "flat list"),
        (lambda: Mask.from_polygons([[0, 0, 1e30, 0, 1, np.nan]], 4, 4), "within"),
        (lambda: Mask.from_polygons([[0, 0, 2e5, 2e5] * 99], 4, 4).to_numpy(), "outline"),
    ],
)
def test_bad_masks_are_refused(make, message):
    with pytest.raises(UserError, match=message):
        make()
