"""Ingesting folders of images, and CSV files that list them."""

import io
import os

import pytest
from PIL import Image as PIL

from ndspark.jobs.sources.images.csv_list import ImageCsv
from ndspark.jobs.sources.images.folder import ImageFolder
from ndspark.jobs.sources.text.dialect import CsvOptions
from ndspark.spark_ext import UserError, read_table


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
    paths = [entry["path"] for entry in ImageFolder(str(source)).listing({}, {}).entries]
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
    picture(source / "sum.png")
    data = (source / "sum.png").read_bytes()
    (source / "sum.png").write_bytes(data[:-13] + bytes([data[-13] ^ 1]) + data[-12:])

    stopped = cli("ingest", source, tmp_path / "t")
    assert stopped.code == 2
    assert stopped.err.startswith(f"error: {source}/cut.jpg is corrupt")
    assert len(stopped.err.splitlines()) == 1
    assert not (tmp_path / "t").exists()

    facts = cli("ingest", source, tmp_path / "t", "--skip-bad", "--id=id", "--json").json
    assert (facts["rows"], facts["skipped"]) == (1, 3)
    assert "10000 × 9000 pixels" in facts["bad"][2]["reason"]
    assert [(r.id, r.path) for r in read_table(spark, tmp_path / "t").collect()] == [
        (0, "good.png")
    ]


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
    listing = ImageCsv(str(tmp_path / "list.csv"), **options).listing({}, {})
    return [(entry["path"], entry["label"]) for entry in listing.entries]


@pytest.mark.parametrize(
    "content",
    [
        "path,label\na 1.png,3\nb.png,\n",
        "\ufeffFile Name;Label\r\na 1.png;3\r\n;\r\nb.png;NA\r\n\r\n",
        'My list, 2024\n\n"label"\t"image_path"\n3.0\t"a 1.png"\n\tb.png',
        "sep=,\r,path , label,\r0, a 1.png , 3,\r1,b.png\r",
        "a 1.png,3\nb.png,\n",
        "Photos\npath;label\na 1.png;3\nb.png;\n",
        'path,label,note\n"a 1.png" , "3" , a "best" shot\nb.png,,"two\nlines"\n',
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


def test_a_list_takes_the_flags_and_escapes_of_any_csv(tmp_path):
    assert entries(tmp_path, 'path,label\n"a \\"b\\".png",1') == [('a "b".png', 1)]
    options = CsvOptions(delimiter=":", escape="none", skip_rows=1)
    assert entries(tmp_path, 'file\npath:label\n"a.png:1', options=options) == [('"a.png', 1)]


def test_labels_taken_as_names(tmp_path):
    found = entries(tmp_path, "path,label\nx.png,a\ny.png,7\nz.png,A", labels_are_names=True)
    assert found == [("x.png", 2), ("y.png", 0), ("z.png", 1)]


MANY = "ant bee blood_test bullet_train cow dog eel"


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("train/cat Test/cat val/dog", [("Test", "cat"), ("train", "cat"), ("val", "dog")]),
        ("train/cat train/dog/more", [("train", "cat"), ("train", "dog")]),
        ("test train/cat extra/dog", [("extra", "dog"), ("test", None), ("train", "cat")]),
        ("train2017 val2017", [("train2017", None), ("val2017", None)]),
        ("cat/train dog/valid", [("train", "cat"), ("valid", "dog")]),
        ("pets/seg_test/cat pets/seg_train/dog", [("seg_test", "cat"), ("seg_train", "dog")]),
        ("bus train/steam", [(None, "bus"), (None, "train")]),
        ("freight_train steam_train", [(None, "freight_train"), (None, "steam_train")]),
        ("train/train/cat test/test/dog", [("test", "dog"), ("train", "cat")]),
        (
            "test/train train/bus train/train",
            [("test", "train"), ("train", "bus"), ("train", "train")],
        ),
        (
            "bus/test train/test train/train",
            [("test", "bus"), ("test", "train"), ("train", "train")],
        ),
        ("train/cat/images val/images", [("train", "cat"), ("val", None)]),
        ("archive/pets/test/cat archive/pets/train/dog", [("test", "cat"), ("train", "dog")]),
        ("pets/cat/train pets/dog/val", [("train", "cat"), ("val", "dog")]),
        ("cat/a cat/b", [(None, "cat"), (None, "cat")]),
        (MANY, [(None, name) for name in MANY.split()]),
        ("train", [(None, "train")]),
    ],
)
def test_split_folders_are_told_from_classes(tmp_path, paths, expected):
    for path in paths.split():
        picture(tmp_path / path / "1.png")
    listing = ImageFolder(str(tmp_path)).listing({}, {})
    assert [(entry["split"], entry["category"]) for entry in listing.entries] == expected
    assert ("split" in listing.fields.names) == any(split for split, _ in expected)


def test_a_list_with_names_or_without_labels(tmp_path):
    names = CsvOptions(names=("label", "path", "note"))
    assert entries(tmp_path, "3,a.png,x\n", options=names) == [("a.png", 3)]
    (path := tmp_path / "list.csv").write_text("path,author\na.png,Ann\n")
    with pytest.raises(UserError, match="--as images"):
        ImageCsv(str(path))
    [entry] = ImageCsv(str(path), needs_label=False).listing({}, {}).entries
    assert entry["author"] == "Ann"
