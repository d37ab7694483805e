"""Ingesting COCO and LVIS annotation files."""

import json

import numpy as np
import pytest
from PIL import Image as PIL
from pycocotools import mask as coco_mask
from pyspark.sql import functions as F

from ndspark.jobs.sources.images.coco import CocoFile
from ndspark.spark_ext import Box2d, UserError, read_table, write_table
from tests import outside
from tests.jobs.test_ingest_images import picture


def small_coco():
    crowd = {"counts": [3, 5, 40], "size": [6, 8]}
    shapes = [[[1, 1, 6.5, 1, 4, 5]], crowd, []]
    return {
        "images": [{"id": i, "file_name": f"{i}.jpg", "height": 6, "width": 8} for i in (4, 9)],
        "categories": [{"id": 18, "name": "dog"}],
        "annotations": [
            {"id": i, "image_id": 9, "category_id": 18, "bbox": [1, 2, 3.5, i]}
            | {"segmentation": shape, "iscrowd": int(shape is crowd), "area": 7.25 + i}
            for i, shape in enumerate(shapes)
        ],
    }


@pytest.mark.filterwarnings("ignore:__array__")
@pytest.mark.parametrize("real", [None, *outside.params("media/coco.json")])
def test_coco(spark, cli, tmp_path, real):
    coco = json.loads(real.read_text()) if real else small_coco()
    (tmp_path / "coco.json").write_text(json.dumps(coco), "utf-8-sig")
    for image in coco["images"]:
        picture(tmp_path / image["file_name"], size=(image["width"], image["height"]))
    assert cli("ingest", tmp_path / "coco.json", tmp_path / "t", "--images", tmp_path).code == 0

    rows = read_table(spark, tmp_path / "t").collect()
    assert sorted(row.image_id for row in rows) == sorted(image["id"] for image in coco["images"])
    names = {category["id"]: category["name"] for category in coco.get("categories", [])}
    for row in rows:
        given = [a for a in coco["annotations"] if a["image_id"] == row.image_id]
        for found, expected in zip(row.annotations, given, strict=True):
            x, y, width, height = expected["bbox"]
            assert found.box == Box2d(x, y, x + width, y + height)
            assert (found.label, found.crowd) == (expected["category_id"], expected["iscrowd"])
            assert found.area == expected["area"]
            assert found.category == names.get(found.label)
            if not expected["segmentation"]:
                assert found.mask is None
                continue
            rle = coco_mask.frPyObjects(expected["segmentation"], row.height, row.width)
            pixels = coco_mask.decode(coco_mask.merge(rle) if isinstance(rle, list) else rle)
            np.testing.assert_array_equal(found.mask.to_numpy(), pixels)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": []}, "annotation 0 has image_id 9"),
        ({"images": [{"id": 1}]}, "lacks the key 'file_name'"),
        ({"images": {"1": {}}}, "no list of objects"),
        ({"images": [{"id": 1.5, "file_name": "a"}]}, "1.5, expected a whole number"),
        ({"images": [{"id": 1, "file_name": 7}]}, "file_name is 7"),
        ({"images": [{"id": 1, "file_name": "a", "height": 2**40}]}, "height is"),
        ({"categories": [{"id": 1, "name": "a"}, {"id": 1.0, "name": "b"}]}, "the same id"),
        ({"annotations": [{"image_id": 4, "category_id": 1.5}]}, "category_id is 1.5"),
        ({"annotations": [{"image_id": 4, "category_id": 1, "bbox": "1234"}]}, "bbox is"),
        ({"annotations": [{"image_id": 4, "category_id": 1, "iscrowd": "yes"}]}, "iscrowd is"),
        ({"annotations": [{"image_id": 4, "category_id": 1, "area": float("nan")}]}, "area"),
        ({"images": small_coco()["images"] * 2}, "the same id"),
    ],
)
def test_bad_coco(cli, tmp_path, change, message):
    (tmp_path / "coco.json").write_text(json.dumps(small_coco() | change))
    outcome = cli("ingest", tmp_path / "coco.json", tmp_path / "t", "--images", tmp_path)
    assert outcome.code == 2
    assert message in outcome.err


def ingest(cli, folder, coco, *flags):
    (folder / "coco.json").write_text(json.dumps(coco))
    return cli("ingest", folder / "coco.json", folder / "t", "--images", folder, "--json", *flags)


def test_annotations_stay_on_their_object_however_exif_turns_it(spark, cli, tmp_path):
    stored = np.zeros((8, 12), np.uint8)
    stored[1:3, 2:7] = 255
    coco = {"images": [], "annotations": []}
    for turn in range(1, 9):
        exif = PIL.Exif()
        exif[274] = turn
        PIL.fromarray(stored).save(tmp_path / f"{turn}.png", exif=exif)
        coco["images"].append({"id": turn, "file_name": f"{turn}.png", "height": 8, "width": 12})
        shape = {"bbox": [2, 1, 5, 2], "segmentation": [[2, 1, 7, 1, 7, 3, 2, 3]]}
        coco["annotations"].append({"image_id": turn, "category_id": 1} | shape)
    assert "turned with them: 7" in ingest(cli, tmp_path, coco).json["notes"][0]

    rows = read_table(spark, tmp_path / "t").collect()
    assert len(rows) == 8
    for row in rows:
        shown = row.image.to_pil("L")
        assert (row.width, row.height) == shown.size
        assert row.annotations[0].box == Box2d(*shown.getbbox())
        np.testing.assert_array_equal(row.annotations[0].mask.to_pil(), shown)

    # A tool that follows EXIF states the upright size, and its annotations stay.
    for image in coco["images"][4:]:
        image |= {"height": 12, "width": 8}
    coco["images"][0] |= {"height": 16, "width": 24}
    unclear, misfit = ingest(cli, tmp_path, coco, "--mode=overwrite").json["notes"]
    assert "3 (2.png, 3.png, 4.png)" in unclear
    assert "not of the size" in misfit and "1.png" in misfit
    boxes = {row.annotations[0].box for row in read_table(spark, tmp_path / "t").collect()}
    assert boxes == {Box2d(2, 1, 7, 3)}


def test_lvis_with_loose_ids_and_short_polygons(spark, cli, tmp_path):
    picture(tmp_path / "val2017" / "1.jpg", size=(8, 6))
    picture(tmp_path / "2.jpg", size=(8, 6))
    size, square = {"height": 6.0, "width": "8"}, [1, 1, 3, 1, 3, 3, 1, 3]
    coco = {
        "images": [
            {"id": 1.0, "coco_url": "http://localhost/val2017/1.jpg", "neg_category_ids": [5]}
            | size,
            {"id": 2, "coco_url": "http://localhost/train2017/2.jpg"} | size,
        ],
        "categories": [{"id": 3.0, "name": "a"}],
        "annotations": [
            {"image_id": 1, "category_id": "3", "segmentation": [[0, 0, 7, 5], [1], [], square]},
            {"image_id": "2", "category_id": 3, "segmentation": [[0, 0, 7, 5]], "iscrowd": 1.0},
            {
                "image_id": 2,
                "category_id": 3,
                "segmentation": {"counts": [41, 7], "size": ["6", 8]},
            },
        ],
    }
    assert ingest(cli, tmp_path, coco).json["classes"] == {"a": 3}
    rows = read_table(spark, tmp_path / "t").orderBy("image_id").collect()
    assert [(r.image_id, r.path, r.neg_category_ids) for r in rows] == [
        (1, "val2017/1.jpg", [5]),
        (2, "2.jpg", None),
    ]
    found = [
        (a.label, a.category, a.mask.area, a.crowd, a.area) for r in rows for a in r.annotations
    ]
    assert found == [(3, "a", 4, False, None), (3, "a", 0, True, None), (3, "a", 7, False, None)]


def test_an_append_keeps_to_the_table(spark, cli, tmp_path):
    coco = small_coco()
    for image in coco["images"]:
        picture(tmp_path / image["file_name"], size=(8, 6))
    assert ingest(cli, tmp_path, coco).code == 0
    for other in ({"id": 18, "name": "cat"}, {"id": 1, "name": "dog"}):
        refused = ingest(cli, tmp_path, coco | {"categories": [other]}, "--mode=append")
        assert refused.code == 2 and "Renumber" in refused.err

    without_area = F.transform("annotations", lambda item: item.dropFields("area"))
    older = read_table(spark, tmp_path / "t").withColumn("annotations", without_area)
    write_table(older, tmp_path / "t", mode="overwrite")
    assert "no area" in ingest(cli, tmp_path, coco, "--mode=append").json["notes"][0]
    assert read_table(spark, tmp_path / "t").count() == 4


def test_deep_nesting_is_refused(tmp_path):
    (path := tmp_path / "deep.json").write_text('{"images":' * 100_000)
    with pytest.raises(UserError, match=r"deep\.json is nested"):
        CocoFile(str(path), ".")
