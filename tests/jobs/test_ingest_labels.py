"""Ingest keeps what labels meant: numbered folders, metadata files and Hugging Face's names."""

import json

import datasets
import numpy as np
import pytest
from pyspark.sql import functions as F

from ndspark.compress.execution.table import TableSource
from ndspark.jobs.sources.images.folder import ImageFolder
from ndspark.ml.evaluation.label_scan import stored_names
from ndspark.ml.inference import Metric, evaluate
from ndspark.spark_ext import UserError, read_table, write_table
from ndspark.spark_ext.errors import explain_spark_errors
from ndspark.spark_ext.storage import class_names
from ndspark.spark_ext.storage.catalog import open_table
from tests.jobs.test_ingest_images import picture
from tests.ml.metrics.measuring import parsed


def listed(folder, paths, *keys, table_classes=None, **options):
    for path in paths.split():
        picture(folder / path)
    listing = ImageFolder(str(folder), **options).listing(table_classes or {}, {})
    assert set(keys) <= set(listing.fields.names)
    return [tuple(entry[key] for key in keys) for entry in listing.entries]


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        ("0 10 2", {}, [0, 10, 2]),
        ("001 002 010", {}, [1, 2, 10]),
        ("10 2 cat", {}, [0, 1, 2]),
        ("20240101 20240102", {}, [0, 1]),
        ("10 2", {"labels_are_names": True}, [0, 1]),
        ("01 15", {"table_classes": {"0": 0, "1": 1}}, [1, 15]),
        ("02 10 15", {"table_classes": {"1": 0, "10": 1, "2": 2}}, [2, 1, 3]),
    ],
)
def test_folders_that_are_named_by_number(tmp_path, names, options, expected):
    paths = " ".join(f"{name}/a.png" for name in names.split())
    assert listed(tmp_path, paths, "label", **options) == [(label,) for label in expected]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_each_split_has_its_own_metadata(tmp_path):
    write(tmp_path / "train/metadata.csv", "file_name,label,kg\n./x/b.png,dog,9\na.png,cat,4\n")
    write(tmp_path / "val/metadata.csv", "label,file_name,kg\ndog,a.png,8.5\n")
    paths = "train/a.png train/x/b.png val/a.png test/a.png"
    assert listed(tmp_path, paths, "path", "split", "label", "category", "kg") == [
        ("train/x/b.png", "train", 1, "dog", 9),
        ("train/a.png", "train", 0, "cat", 4),
        ("val/a.png", "val", 1, "dog", 8.5),
        ("test/a.png", "test", None, None, None),
    ]


@pytest.mark.parametrize(
    ("text", "keys", "options", "expected"),
    [
        ("file_name,label\nx/a.png,10\ny/b.png,2", ["label"], {}, [(10,), (2,)]),
        (
            "file_name,text\nx/a.png,hi\ny/b.png,",
            ["category", "text"],
            {},
            [("x", "hi"), ("y", None)],
        ),
        (
            "file_name,pet\nx/a.png,dog\ny/b.png,cat",
            ["label"],
            {"label_column": "pet"},
            [(1,), (0,)],
        ),
        (
            "file_name,label,category\nx/a.png,5,a\ny/b.png,3,b",
            ["label", "category"],
            {},
            [(5, "a"), (3, "b")],
        ),
        ("file_name,mask_file_name,split\nx/a.png,y/b.png,dev", ["split"], {}, [("dev",)]),
        ("camera,price\nold,3", ["category"], {}, [("x",), ("y",)]),
    ],
)
def test_what_metadata_may_hold(tmp_path, text, keys, options, expected):
    write(tmp_path / "metadata.csv", text + "\n")
    assert listed(tmp_path, "x/a.png y/b.png", *keys, **options) == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("id,label\na,cat", {}, "no column file_name"),
        ("file_name,label\na.png,cat\n../b.png,dog", {}, "row 2.*within the folder"),
        ("file_name,label\na.png,cat", {"label_column": "pet"}, "column named 'pet'"),
    ],
)
def test_metadata_that_cannot_be_followed(tmp_path, text, options, message):
    write(tmp_path / "metadata.csv", text + "\n")
    with pytest.raises(UserError, match=message):
        listed(tmp_path, "a.png", **options)


def hub_file(path, features, **columns):
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(path)


def test_metadata_in_parquet_keeps_its_class_names(tmp_path):
    features = {
        "file_name": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["z", "a"]),
    }
    hub_file(tmp_path / "metadata.parquet", features, file_name=["a.png", "b.png"], label=[0, -1])
    assert listed(tmp_path, "a.png b.png", "label", "category") == [(0, "z"), (None, None)]


def test_metadata_in_json_lines_keeps_lists_and_objects(spark, cli, tmp_path):
    picture(tmp_path / "photos/images/a.png")
    row = {"labels": ["cat", "dog"], "objects": {"bbox": [[1.5, 2.0]], "ids": [7]}}
    write(tmp_path / "photos/metadata.jsonl", json.dumps({"file_name": "images/a.png", **row}))
    assert cli("ingest", tmp_path / "photos", tmp_path / "t").code == 0
    (found,) = read_table(spark, tmp_path / "t").drop("image").collect()
    assert found.asDict(recursive=True) == {"path": "images/a.png", **row}


def test_class_names_are_found_at_any_depth(tmp_path):
    label = datasets.ClassLabel(names=["b", "a"])
    features = {"y": label, "tags": datasets.List(label), "objects": datasets.List({"kind": label})}
    hub_file(tmp_path / "0.parquet", features, y=[0], tags=[[1]], objects=[[{"kind": 1}]])
    assert class_names.by_path(open_table(tmp_path).schema) == dict.fromkeys(
        [("y",), ("tags",), ("objects", "kind")], label.names
    )


def pets(path, names, true):
    """Write rows whose `x` is the answer of a perfect model with the classes a, b and c."""
    label = datasets.ClassLabel(names=list(names))
    features = {
        "x": datasets.List(datasets.Value("float32")),
        "y": label,
        "ys": datasets.List(label),
    }
    x = np.eye(3)[[max("abc".find(name), 0) for name in true]].tolist()
    y = [names.find(name) for name in true]
    hub_file(path, features, x=x, y=y, ys=[[number] for number in y])


def test_class_names_survive_appends_and_never_mix(spark, cli, tmp_path):
    first, second, table = tmp_path / "hub/0.parquet", tmp_path / "hub/1.parquet", tmp_path / "t"
    pets(first, "cba", "aab?")
    pets(second, "bac", "abc")
    with pytest.raises(UserError, match="0 is 'b', but it is 'c'"), explain_spark_errors():
        read_table(spark, tmp_path / "hub").select("y").collect()
    assert cli("ingest", first, table).code == 0
    with pytest.raises(UserError, match="0 is 'b', but it is 'c' in the table"):
        write_table(read_table(spark, second), table, mode="append")
    assert cli("ingest", second, table, "--mode=append").code == 0
    unnamed = read_table(spark, first).withColumn("y", F.col("y") + 0)
    write_table(unnamed, table, mode="append")
    for file in table.glob("*.parquet"):
        assert class_names.of_field(open_table(file).schema["y"]) == list("cba")

    rows = read_table(spark, table)
    assert all(row.ys == [row.y] for row in rows.collect())
    same = parsed("(float[N,3] x) => (float[N,3] scores) { scores = Identity(x) }")
    found = evaluate(rows, same, label="y", metrics=Metric("accuracy", classes="a,b,c"))
    assert found == {"accuracy": 1, "rows": 9, "skipped": 2}
    assert TableSource(rows, rows.schema).class_names("y") == dict(enumerate("cba"))


def test_names_that_spark_dropped_hold_while_the_numbers_are_the_files(spark, tmp_path):
    pets(tmp_path / "my pets/0.parquet", "cba", "bbac")
    rows = spark.read.parquet(str(tmp_path / "my pets"))
    same = parsed("(float[N,3] x) => (float[N,3] scores) { scores = Identity(x) }")
    metric = Metric("accuracy", classes="a,b,c")
    for y in (F.col("y").cast("int"), 2 - F.col("y")):
        assert evaluate(rows.withColumn("y", y), same, label="y", metrics=metric)["accuracy"] == 1
    assert stored_names(rows.where("y > 0"), "ys") == dict(enumerate("cba"))
    with pytest.raises(UserError, match="0 is 'c', which is the model's class 2"):
        evaluate(rows.union(rows), same, label="y", metrics=metric)
    by_name = Metric("accuracy", classes="a,b,c", match="names")
    assert evaluate(rows.union(rows), same, label="y", metrics=by_name)["accuracy"] == 1


def test_a_table_that_numbers_its_categories_otherwise_is_not_appended(spark, cli, tmp_path):
    for name, categories in {"t": ["cat", "dog"], "more": ["dog"]}.items():
        rows = spark.createDataFrame(list(enumerate(categories)), "label long, category string")
        write_table(rows.coalesce(1), tmp_path / name)
    refused = cli("ingest", tmp_path / "more", tmp_path / "t", "--mode=append")
    assert "gives 'dog' the number 0, but in the table 0 is 'cat'" in refused.err
