"""Files whose columns differ from their table's in name, type or calendar, and wide tables."""

import datetime
import json

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import ndspark as nd
from ndspark.ml.data import Reader
from ndspark.ml.data.parquet import filters, scan
from ndspark.spark_ext import UserError, columns
from tests.conftest import NEEDS_DELTA
from tests.ml.data.tables import ids_of, pictures, write


def only(table, **settings):
    (batch,) = Reader(table, **settings)
    return batch


def test_letter_case_counts_at_no_depth(spark, tmp_path):
    write(tmp_path / "a.parquet", {"id": [1], "s": [{"x": 2}], "l": [[{"y": 3}]]})
    write(tmp_path / "b.parquet", {"ID": [4], "S": [{"X": 5}], "L": [[{"Y": 6}]]})
    expected = sorted(spark.read.parquet(str(tmp_path)).collect())
    batch = only(tmp_path, filter=pc.field("id") > 0)
    assert batch["id"].tolist() == [row.id for row in expected] == [1, 4]
    assert batch["s"]["x"].tolist() == [row.s.x for row in expected] == [2, 5]
    assert batch["l"]["y"].tolist() == [[row.l[0].y] for row in expected] == [[3], [6]]
    write(tmp_path / "c.parquet", {"Id": [7], "iD": [8]})
    with pytest.raises(UserError, match=r"c\.parquet: 'id' could be any of"):
        Reader(tmp_path)


def mapped(folder, mode):
    """Write a Delta table whose file has its columns' physical names swapped, but not their ids."""

    def declared(name, kind, number, physical):
        notes = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": physical}
        return {"name": name, "type": kind, "nullable": True, "metadata": notes}

    def stored(name, kind, number):
        return pa.field(name, kind, metadata={"PARQUET:field_id": str(number)})

    inner = pa.struct([stored("q", pa.int64(), 4), stored("p", pa.int64(), 5)])
    schema = pa.schema(
        [stored("y", pa.int64(), 1), stored("x", pa.int64(), 2), stored("z", inner, 3)]
    )
    pq.write_table(pa.table([[1], [2], [(4, 5)]], schema), folder / "a.parquet")
    struct = {"type": "struct", "fields": [declared("c", "long", 4, "p")]}
    fields = [
        declared("a", "long", 1, "x"),
        declared("b", "long", 2, "y"),
        declared("s", struct, 3, "z"),
    ]
    metadata = {
        "id": "t",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": [],
        "configuration": {"delta.columnMapping.mode": mode, "delta.columnMapping.maxColumnId": "5"},
    }
    add = {"path": "a.parquet", "size": (folder / "a.parquet").stat().st_size}
    actions = [
        {"protocol": {"minReaderVersion": 2, "minWriterVersion": 5}},
        {"metaData": metadata},
        {"add": add | {"partitionValues": {}, "modificationTime": 0, "dataChange": True}},
    ]
    (folder / "_delta_log").mkdir()
    (folder / "_delta_log" / f"{0:020}.json").write_text("\n".join(map(json.dumps, actions)))
    return str(folder)


@pytest.mark.parametrize(("mode", "expected"), [("id", (1, 2, 4)), ("name", (2, 1, 5))])
@NEEDS_DELTA
def test_deltas_mapping_modes(spark, tmp_path, mode, expected):
    batch = only(table := mapped(tmp_path, mode))
    found = batch["a"].item(), batch["b"].item(), batch["s"]["c"].item()
    assert (
        found == expected == spark.read.format("delta").load(table).select("a", "b", "s.c").first()
    )


@pytest.mark.xfail(pa.cpp_version_info.major < 26, reason="it reads no null list of fixed size")
@pytest.mark.parametrize("through", ["parquet", "delta"])
def test_arrows_own_layouts_reach_batches(tmp_path, through):
    grid = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    words = [["a"], ["b"], ["c"], ["d"]]
    table = {
        "id": range(4),
        "fixed": pa.array(grid.tolist(), pa.list_(pa.list_(pa.float32(), 3), 2)),
        "holes": pa.array([None, [1, 2], None, [3, 4]], pa.list_(pa.int8(), 2)),
        "large": pa.array(words, pa.large_list(pa.large_string())),
    }
    if through == "delta":
        deltalake.write_deltalake(tmp_path, pa.table(table))
    else:
        table |= {
            "views": pa.array(words, pa.list_(pa.string_view())),
            "coded": pa.array(words, pa.list_(pa.dictionary(pa.int8(), pa.string()))),
            "halves": pa.FixedSizeListArray.from_arrays(grid.astype("f2").ravel(), 6),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(grid),
        }
        write(tmp_path / "a.parquet", table, row_group_size=2)
    batch = only(tmp_path, shuffle=True)
    order = batch["id"]
    np.testing.assert_array_equal(batch["fixed"], grid[order], strict=True)
    holes = [None if row is None else row.tolist() for row in batch["holes"]]
    assert holes == table["holes"].take(order).to_pylist()
    for name in {"large", "views", "coded"} & table.keys():
        assert batch[name].tolist() == [words[n] for n in order]
    if through == "parquet":
        np.testing.assert_array_equal(batch["tensor"], grid[order], strict=True)
        halves = grid.astype("f2").reshape(4, 6)[order]
        np.testing.assert_array_equal(batch["halves"], halves, strict=True)


def test_hugging_face_images_are_pixels(tmp_path):
    import datasets
    import PIL.Image

    pixels = np.random.default_rng(0).integers(0, 256, (4, 5, 6, 3), np.uint8)
    images = [PIL.Image.fromarray(picture) for picture in pixels]
    features = datasets.Features({"image": datasets.Image(), "pair": [datasets.Image()]})
    rows = {"image": images, "pair": [[image, images[0]] for image in images]}
    datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / "t.parquet")
    batch = only(tmp_path / "t.parquet", filter=pc.field("image").is_valid())
    np.testing.assert_array_equal(batch["image"], pixels, strict=True)
    np.testing.assert_array_equal(batch["pair"][:, 0], pixels, strict=True)


def test_a_column_that_was_not_asked_for_stops_nothing(tmp_path):
    odd = {
        "time": pa.array([1], pa.time64("ns")),
        "wide": pa.array([1], pa.decimal256(50, 0)),
        "nothing": pa.nulls(1),
        "uuid": pa.array([bytes(16)], pa.uuid()),
    }
    write(tmp_path / "a.parquet", {"id": [0], **odd})
    write(tmp_path / "b.parquet", {"id": [1], "time": ["noon"], "Wide": [1], "WIDE": [2]})
    assert ids_of(Reader(tmp_path, columns=["id"], filter=pc.field("id") < 5)) == [0, 1]


def test_timestamps_of_any_unit_are_the_same_instants(spark, tmp_path):
    times = np.array(["1969-12-31T23:59:59.5", "2024-03-10T10:30"], "datetime64[us]")
    for name, unit in [("a", "us"), ("b", "ms"), ("int96", "us")]:
        column = pa.array(times).cast(pa.timestamp(unit, "Asia/Tokyo"))
        write(tmp_path / name, {"at": column}, use_deprecated_int96_timestamps=name == "int96")
    micros = spark.read.parquet(str(tmp_path)).selectExpr("unix_micros(at)").collect()
    assert sorted(only(tmp_path)["at"].view(np.int64)) == sorted(row[0] for row in micros)


@pytest.mark.parametrize(
    ("first", "later"),
    [(datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 12)), ("a", True), ([1], {"a": 1})],
)
def test_a_later_file_is_not_cut_or_spelled_to_fit(tmp_path, first, later):
    write(tmp_path / "a.parquet", {"v": [first]})
    write(tmp_path / "b.parquet", {"v": [later]})
    with pytest.raises(UserError, match=r"'v' is .* in .*b\.parquet, but"):
        list(Reader(tmp_path))


def test_sparks_old_calendar_is_refused_where_it_differs(spark, tmp_path):
    df = spark.sql("SELECT array(date'1000-01-01') early, date'1600-01-01' late")
    spark.conf.set("spark.sql.parquet.datetimeRebaseModeInWrite", "LEGACY")
    try:
        df.write.parquet(str(tmp_path / "old"))
    finally:
        spark.conf.unset("spark.sql.parquet.datetimeRebaseModeInWrite")
    assert only(tmp_path / "old", columns=["late"])["late"] == np.datetime64("1600-01-01")
    with pytest.raises(UserError, match=r"'early' has early dates.*write it again"):
        only(tmp_path / "old")
    nd.write_table(nd.read_table(spark, tmp_path / "old"), tmp_path / "new")
    assert only(tmp_path / "new")["early"] == np.datetime64("1000-01-01")


def test_what_costs_time_for_every_column_is_not_done_for_each(tmp_path, monkeypatch):
    calls = []

    def counted(function):
        return lambda *arguments: calls.append(1) or function(*arguments)

    monkeypatch.setattr(scan.LeafColumns, "__init__", counted(scan.LeafColumns.__init__))
    monkeypatch.setattr(
        filters.RowFilter, "_binding_error", counted(filters.RowFilter._binding_error)
    )
    table = {"id": range(4)} | {f"x{n}": pictures(range(4)) for n in range(100)}
    batch = only(write(tmp_path / "t", table), filter=pc.field("id") > 1)
    assert len(columns.rows(batch)) == 2 and len(calls) < 30


def test_files_that_number_their_classes_differently_are_refused(tmp_path):
    for number, names in enumerate([["cat", "dog"], ["dog", "cat"]]):
        features = {"label": {"_type": "ClassLabel", "names": names}}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        rows = pa.table({"id": [number], "label": [0]}, metadata=metadata)
        pq.write_table(rows, tmp_path / f"{number}.parquet")
    with pytest.raises(UserError, match="0 is 'dog', but it is 'cat'"):
        Reader(tmp_path)
    assert next(iter(Reader(tmp_path, columns=["id"])))["id"].tolist() == [0, 1]
