import io
import json
import os

import numpy as np
import pytest
from PIL import Image as PIL
from pycocotools import mask as coco_mask

from jobs.sources.csv_list import ImageCsv
from jobs.sources.folder import ImageFolder
from spark_ext import Box2d, UserError, read_table
from tests.servers import ROOT


def picture(path, grey=0, size=(6, 4), format="PNG"):
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.new("L", size, grey).save(path, format)


def test_a_folder_as_it_really_is(spark, cli, tmp_path):
    source = tmp_path / "my pictures"
    names = ["cafe\u0301/deep/100%.png", "cat/A 1.JPG", "dog/ü#.png", "loose.png"]
    for grey, name in enumerate(names):
        picture(source / name, grey)
    for stray in ["cat/._A 1.JPG", ".DS_Store", "dog/notes.txt", "__MACOSX/a.png", "docs/a.md"]:
        (source / stray).parent.mkdir(exist_ok=True)
        (source / stray).write_text("no image")

    facts = cli("ingest", source, tmp_path / "t", "--json").json
    assert (facts["rows"], facts["ignored"]) == (4, 2)
    picture(tmp_path / "more" / "ant" / "1.png", 4)
    picture(tmp_path / "more" / "dog" / "2.png", 5)
    assert cli("ingest", tmp_path / "more", tmp_path / "t", "--mode=append", "--embed").code == 0

    found = {
        row.image.to_numpy()[0, 0, 0]: (row.label, row.category, row.image.is_embedded)
        for row in read_table(spark, tmp_path / "t").collect()
    }
    assert [found[grey] for grey in range(6)] == [
        (0, "café", False),
        (1, "cat", False),
        (2, "dog", False),
        (None, None, False),
        (3, "ant", True),
        (2, "dog", True),  # an append keeps the table's numbers
    ]


def test_links_and_undecodable_photos_are_not_passed_over(tmp_path):
    source = tmp_path / "source"
    picture(tmp_path / "elsewhere" / "1.png")
    picture(source / "cat" / "2.HEIC")
    (source / "cat" / "gone.png").symlink_to(tmp_path / "absent.png")
    (source / "dog").symlink_to(tmp_path / "elsewhere")
    paths = [entry["path"] for entry in ImageFolder(str(source)).listing({}).entries]
    assert paths == ["cat/2.HEIC", "cat/gone.png", "dog/1.png"]

    (source / "cat" / "loop").symlink_to(source)
    with pytest.raises(UserError, match="cat/loop is a link to a folder that holds it"):
        ImageFolder(str(source))
    (source / os.fsdecode(b"caf\xe9.png")).touch()
    with pytest.raises(UserError, match=r"caf\\xe9\.png.*not UTF-8"):
        ImageFolder(str(source))


def test_bad_images_stop_the_job_or_are_listed(spark, cli, tmp_path):
    source = tmp_path / "source"
    picture(source / "good.png")
    whole = io.BytesIO()
    PIL.effect_noise((64, 64), 50).save(whole, "JPEG")
    (source / "cut.jpg").write_bytes(whole.getvalue()[:-400])
    (source / "vast.pgm").write_bytes(b"P5 10000 9000 255 ")  # a header alone: it is never decoded

    stopped = cli("ingest", source, tmp_path / "t")
    assert stopped.code == 2
    assert stopped.err.startswith(f"error: {source}/cut.jpg is corrupt")
    assert len(stopped.err.splitlines()) == 1
    assert not (tmp_path / "t").exists()

    facts = cli("ingest", source, tmp_path / "t", "--skip-bad", "--json").json
    assert (facts["rows"], facts["skipped"]) == (1, 2)
    assert "10000 × 9000 pixels" in facts["bad"][1]["reason"]
    assert [row.path for row in read_table(spark, tmp_path / "t").collect()] == ["good.png"]


def test_a_csv(spark, cli, tmp_path):
    picture(tmp_path / "pictures" / "a" / "1.png", 1)
    picture(tmp_path / "2.png", 2)
    text = f"split,photo,kind\ntrain,a\\1.png,dog\ntest,{tmp_path}/2.png,cat\n"
    (tmp_path / "list.csv").write_text(text)
    flags = ["--images", tmp_path / "pictures", "--path-column=photo", "--label-column=kind"]
    assert cli("ingest", tmp_path / "list.csv", tmp_path / "t", *flags).code == 0
    rows = read_table(spark, tmp_path / "t").orderBy("label").collect()
    assert [(row.image.to_numpy().max(), row.category, row.split) for row in rows] == [
        (2, "cat", "test"),
        (1, "dog", "train"),
    ]


def entries(tmp_path, content, **options):
    (tmp_path / "list.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    listing = ImageCsv(str(tmp_path / "list.csv"), **options).listing({})
    return [(entry["path"], entry["label"]) for entry in listing.entries]


@pytest.mark.parametrize(
    "content",
    [
        "path,label\na 1.png,3\nb.png,\n",
        "\ufeffFile Name;Label\r\na 1.png;3\r\n;\r\nb.png;NA\r\n\r\n",
        'My list, 2024\n\n"label"\t"image_path"\n3.0\t"a 1.png"\n\tb.png',
        "sep=,\r,path , label,\r0, a 1.png , 3,\r1,b.png\r",
        "a 1.png,3\nb.png,\n",
        'path,label,note\n"a 1.png" , "3" ,"Best" shot\nb.png,,"two\nlines"\n',
    ],
)
def test_a_csv_as_users_save_it(tmp_path, content):
    assert entries(tmp_path, content) == [("a 1.png", 3), ("b.png", None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\né.png,1".encode("cp1252"), "not UTF-8"),
        ("photo,kind\na.png,1", "--path-column"),
        ("path,kind\na.png,1", "There are: path, kind"),
        ("path,label\na.png,1\nb,c.png,2", "line 3"),
        ("path,label\n,1", "line 2: the path is empty"),
        ("path;label\na.png;1,5", "'1,5' is ambiguous"),
        ("path;label\na.png;1.200", "'1.200' is ambiguous"),
        ("path,label\na.png,1\nb.png,#DIV/0!", "'#DIV/0!' is ambiguous"),
        ("path,label\na.png,cat\nb.png,Cat.", "'Cat.' and 'cat' may be one class"),
        ("path,label\n", "no rows"),
        ('path,label,note\na.png,1,\nb.png,2,"open\nc.png,3,', "line 3: .*quotes"),
        ('path,label,note\na.png,1,"open\nb.png,2,"shut"', "line 2: .*quotes"),
        (f"path,label\na.png,{2**64}", "too large a number"),
    ],
)
def test_an_unclear_csv_names_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        entries(tmp_path, content)


@pytest.mark.parametrize("label", [2**53 + 1, 6.02e23])
def test_large_labels_keep_their_value(tmp_path, label):
    ((_, found),) = entries(tmp_path, f"path,label\na.png,{label}")
    assert (found, type(found)) == (label, type(label))


def test_labels_taken_as_names(tmp_path):
    found = entries(tmp_path, "path,label\nx.png,a\ny.png,7\nz.png,A", as_names=True)
    assert found == [("x.png", 2), ("y.png", 0), ("z.png", 1)]


def small_coco():
    crowd = {"counts": [3, 5, 40], "size": [6, 8]}
    shapes = [[[1, 1, 6.5, 1, 4, 5]], crowd, []]
    return {
        "images": [{"id": i, "file_name": f"{i}.jpg", "height": 6, "width": 8} for i in (4, 9)],
        "categories": [{"id": 18, "name": "dog"}],
        "annotations": [
            {"id": i, "image_id": 9, "category_id": 18, "bbox": [1, 2, 3.5, i]}
            | {"segmentation": shape, "iscrowd": int(shape is crowd)}
            for i, shape in enumerate(shapes)
        ],
    }


@pytest.mark.filterwarnings("ignore:__array__")
@pytest.mark.parametrize("real", [None, *ROOT.parent.glob("shared/outside/media/coco.json")])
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
        ({"images": small_coco()["images"] * 2}, "the same id"),
    ],
)
def test_bad_coco(cli, tmp_path, change, message):
    (tmp_path / "coco.json").write_text(json.dumps(small_coco() | change))
    outcome = cli("ingest", tmp_path / "coco.json", tmp_path / "t", "--images", tmp_path)
    assert outcome.code == 2
    assert message in outcome.err
