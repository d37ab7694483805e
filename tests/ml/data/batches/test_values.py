"""What each type of column becomes."""

import datetime
from dataclasses import dataclass

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from PIL import Image as PIL
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import types as T

import ndspark as nd
from ndspark.ml.data import Reader
from ndspark.spark_ext import (
    Box2d,
    Box2dType,
    Image,
    ImageType,
    NDArrayType,
    UserError,
    cells,
    kinds,
)
from tests.ml.data.tables import ids_of, numbered, write
from tests.spark_ext.media import encoded, noise, tiff

BOXES = T.ArrayType(Box2dType())


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def only(reader):
    (batch,) = reader
    return batch


class SpanType(T.UserDefinedType):
    @classmethod
    def sqlType(cls):
        return T.StructType().add("start", T.IntegerType()).add("stop", T.IntegerType())

    @classmethod
    def module(cls):
        return __name__

    def serialize(self, obj):
        return obj.start, obj.stop

    def deserialize(self, datum):
        return Span(*datum)


@dataclass
class Span(nd.ToNumpy):
    __UDT__ = SpanType()
    start: int
    stop: int

    def to_numpy(self):
        return np.array([self.start, self.stop], np.int16)


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_arrays_keep_every_dtype_and_are_safe_to_keep(tmp_path, compression):
    values = np.random.default_rng(0).integers(0, 100, (23, 2, 3))
    columns = {name: values.astype(name) for name in cells.DTYPES}
    path = write(tmp_path / "t", columns, row_group_size=7, compression=compression)
    reader = Reader(path, batch_size=5)
    for _ in range(2):
        batches = list(reader)
        for name, expected in columns.items():
            for start, batch in zip(range(0, 23, 5), batches, strict=True):
                same(batch[name], expected[start : start + 5])
                batch[name][...] = 0  # must reach no other batch, and no later epoch


@pytest.mark.parametrize("shape", [(), (0,), (0, 4), (1,)])
def test_arrays_with_no_axes_or_no_elements(tmp_path, shape):
    values = np.arange(5 * np.prod(shape), dtype=np.float32).reshape(5, *shape)
    path = write(tmp_path / "t", {"x": values}, {"x": NDArrayType()}, row_group_size=2)
    same(only(Reader(path))["x"], values)


def test_plain_parquet(tmp_path):
    grid = np.arange(36, dtype=np.uint8).reshape(6, 2, 3)
    days = np.arange(6).astype("datetime64[D]")
    columns = {
        "small": np.arange(6, dtype=np.uint8),
        "half": np.arange(6, dtype=np.float16),
        "flag": np.arange(6) > 2,
        "day": days,
        "text": list("abcdeé"),
        "view": pa.array(list("abcdeé"), pa.string_view()),
        "coded": pa.array(list("xyxyxy")).dictionary_encode(),
        "list": pa.array(grid.tolist(), pa.large_list(pa.list_(pa.uint8()))),
        "fixed": pa.FixedSizeListArray.from_arrays(grid.ravel(), 6),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(grid),
        "a.b": [{"c": float(n)} for n in range(6)],
        "map": pa.array([{"k": n} for n in range(6)], pa.map_(pa.string(), pa.int64())),
    }
    path = write(
        tmp_path / "t", columns, row_group_size=4, compression="snappy", use_dictionary=True
    )
    batch = only(Reader(path, shuffle=True))
    order = batch["small"]
    assert sorted(order) == list(range(6)) and order.dtype == np.uint8
    for name in ("half", "flag", "day"):
        same(batch[name], columns[name][order])
    assert batch["text"].tolist() == batch["view"].tolist() == ["abcdeé"[n] for n in order]
    assert batch["coded"].tolist() == ["xy"[n % 2] for n in order]
    same(batch["list"], grid[order])
    same(batch["fixed"], grid.reshape(6, 6)[order])
    same(batch["tensor"], grid[order])
    same(batch["a.b"]["c"], order.astype(float))
    assert batch["map"] == [{"k": n} for n in order]
    assert all(batch[name].flags.writeable for name in ("small", "list", "fixed", "tensor"))


def test_vectors_images_and_a_users_nested_type(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 5, 4, 3), np.uint8)
    nested = T.StructType().add("spans", T.ArrayType(SpanType())).add("x", NDArrayType())
    columns = {
        "vector": [Vectors.dense(1, 2, 3), Vectors.sparse(3, {1: 5}), Vectors.sparse(3, {})],
        "image": [Image.from_array(p, format="png") for p in pixels],
        "nested": [{"spans": [Span(n, 9)] * n, "x": nd.array([n])} for n in range(3)],
    }
    types = {"vector": VectorUDT(), "image": ImageType(), "nested": nested}
    path = write(tmp_path / "t", columns, types, row_group_size=2)
    batch = only(Reader(path))
    same(batch["vector"], np.array([[1.0, 2, 3], [0, 5, 0], [0, 0, 0]]))
    same(batch["image"], pixels)
    same(batch["nested"]["x"], np.arange(3)[:, None])
    for n, single in enumerate(Reader(path, batch_size=1)):
        expected = np.array([[n, 9]] * n, np.int16).reshape(n, 2)
        same(batch["nested"]["spans"][n], expected)
        same(single["nested"]["spans"][0], expected)


def test_class_masks_and_wide_samples_reach_a_batch_as_their_numbers(tmp_path):
    classes, depths = noise(3, 5, 4) % 21, noise(3, 5, 4) * -1.5
    masks = [PIL.fromarray(mask) for mask in classes]
    for mask in masks:
        mask.putpalette(noise(256, 3, seed=1).tobytes())
    columns = {
        "mask": [Image(encoded(mask)) for mask in masks],
        "depth": [Image(tiff(depths[0])), None, Image(tiff(depths[2]))],
    }
    path = write(tmp_path / "t", columns, dict.fromkeys(columns, ImageType()))
    with pytest.raises(UserError, match="the mode 'raw' gives its numbers"):
        list(Reader(path))
    batch = only(Reader(path, modes={"mask": "P", "depth": "raw"}))
    same(batch["mask"], classes[..., None])
    same(batch["depth"][2], depths[2][..., None])
    assert batch["depth"][1] is None
    for modes, message in [({"masks": "P"}, "'mask'"), ({"mask": "p"}, "no mode"), ("P", "a dict")]:
        with pytest.raises(UserError, match=message):
            Reader(path, modes=modes)


def test_a_broken_image_names_its_column(tmp_path):
    path = write(tmp_path / "t", {"photo": [Image(b"not a picture")]}, {"photo": ImageType()})
    with pytest.raises(UserError, match="column 'photo'"):
        list(Reader(path))


@pytest.fixture
def ragged(tmp_path):
    columns = {
        "boxes": [[Box2d(0, 1, 2, 3 + n)] * n for n in (0, 0, 2, 2, 1)],
        "x": [np.full(shape, 7, np.int8) for shape in [(1, 2), (1, 2), (3, 1), (1, 4), (2, 2)]],
        "tokens": [[1], [2], [], [3, 4], [5]],
    }
    return write(tmp_path / "t", columns, {"boxes": BOXES, "x": NDArrayType()}, row_group_size=2)


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_ragged_columns_are_lists_even_where_a_batch_is_regular(ragged, batch_size):
    batches = list(Reader(ragged, batch_size=batch_size))
    assert all(isinstance(values, list) for batch in batches for values in batch.values())
    boxes = [row for batch in batches for row in batch["boxes"]]
    assert [row.shape for row in boxes] == [(0, 4), (0, 4), (2, 4), (2, 4), (1, 4)]
    same(boxes[4], np.array([[0, 1, 2, 4]], np.float32))
    assert [row.shape for b in batches for row in b["x"]] == [
        (1, 2),
        (1, 2),
        (3, 1),
        (1, 4),
        (2, 2),
    ]


def test_padding(ragged):
    empty, batch, _ = Reader(ragged, batch_size=2, pad={"boxes": 0, "x": -1, "tokens": 9})
    assert empty["boxes"].shape == (2, 0, 4)
    same(empty["boxes_length"], np.array([0, 0]))
    same(batch["tokens"], np.array([[9, 9], [3, 4]]))
    same(batch["tokens_length"], np.array([0, 2]))
    same(batch["x_shape"], np.array([[3, 1], [1, 4]]))
    expected = np.full((2, 3, 4), -1, np.int8)
    expected[0, :, 0] = expected[1, 0] = 7
    same(batch["x"], expected)
    with pytest.raises(UserError, match="with 300: its dtype is int8"):
        list(Reader(ragged, pad={"x": 300}))


def test_nulls_are_none_and_touch_only_their_own_batch(tmp_path):
    x = [np.ones(2), None, np.ones(2), np.ones(2)]
    columns = {"n": [1, None, 3, 4], "x": x, "list": [[1, 2], [None, 2], [3, 4], [5, 6]]}
    path = write(tmp_path / "t", columns, {"x": NDArrayType()})
    first, second = Reader(path, batch_size=2)
    assert first["n"] == [1, None] and first["x"][1] is None and first["list"][1] == [None, 2]
    same(first["list"][0], np.array([1, 2]))
    same(second["n"], np.array([3, 4]))
    same(second["x"], np.ones((2, 2)))
    with pytest.raises(UserError, match="'x', which has a null"):
        list(Reader(path, pad=["x"]))
    same(only(Reader(path, filter=pc.field("x").is_valid()))["n"], np.array([1, 3, 4]))


def test_partitions_and_files_that_lack_a_column(tmp_path):
    write(tmp_path / "day=2024-01-02/k=1/a.parquet", {"id": [0], "new": [1.5]})
    write(
        tmp_path / "day=a%2Fb/k=__HIVE_DEFAULT_PARTITION__/a.parquet", {"id": pa.array([1], "int8")}
    )
    batch = only(Reader(tmp_path))
    same(batch["id"], np.array([0, 1]))
    assert batch["day"].tolist() == ["2024-01-02", "a/b"]
    assert batch["k"] == [1, None] and batch["new"] == [1.5, None]
    assert only(Reader(tmp_path, columns=["day"], filter=pc.field("k").is_null()))["day"] == ["a/b"]
    write(tmp_path / "day=z/k=1/a.parquet", {"id": [datetime.date.today()]})
    with pytest.raises(UserError, match=r"'id' is date32.* in .*day=z"):
        list(Reader(tmp_path))


@pytest.mark.parametrize(
    ("first", "later"),
    [(np.float32(1), 0.1), ([np.float32(1)], [0.1]), ({"n": 1}, {"n": "007"}), (True, 2)],
)
def test_a_later_file_is_not_rounded_or_parsed_to_fit_the_first(tmp_path, first, later):
    write(tmp_path / "a.parquet", {"v": [first]})
    write(tmp_path / "b.parquet", {"v": [later]})
    with pytest.raises(UserError, match=r"'v' is .* in .*b\.parquet, but"):
        list(Reader(tmp_path))


def test_delta_timestamps(tmp_path):
    times = np.array(["2020-01-01T05", "2021-06-01"], "datetime64[us]")
    zoned = pa.array(times, pa.timestamp("us", "UTC"))
    table = pa.table({"at": zoned, "part": zoned, "local": times})
    deltalake.write_deltalake(tmp_path, table, partition_by=["part"])
    batch = only(Reader(tmp_path, filter=pc.field("at") > zoned[0]))
    for name in table.column_names:
        same(batch[name], times[1:])


def test_a_users_type_that_holds_one_of_ours_is_restored():
    class CellType(SpanType):
        @classmethod
        def sqlType(cls):
            return T.StructType().add("cell", NDArrayType())

    assert kinds.restored(kinds.stored(CellType())) == CellType()


def test_an_empty_table_or_selection_has_no_batches(tmp_path):
    for reader in (
        Reader(numbered(tmp_path / "a", [0]), shuffle=True),
        Reader(numbered(tmp_path / "b", [5]), filter=pc.field("id") > 9),
    ):
        assert len(reader) == 0 and ids_of(reader) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["lable"]}, "Did you mean 'label'"),
        ({"columns": []}, "one or more names"),
        ({"columns": [0]}, "expected the names of columns"),
        ({"pad": ["y"]}, "no column named 'y'"),
        ({"pad": True}, "pad is True, expected the names"),
        ({"shuffle": "false"}, "expected True or False"),
        ({"filter": "id > 1"}, "expected a pyarrow expression"),
        ({"filter": pc.field("idd") > 1}, "idd.*The columns are: id, label, x"),
        ({"filter": pc.field("id")}, "gives int64"),
        ({"filter": pc.field("id") == "a"}, "cannot filter by"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"seed": None}, "seed is None"),
        ({"rank": 2, "world_size": 2}, "rank is 2, expected 0 to 1"),
        ({"remainder": "pad"}, "'drop' or 'uneven'"),
        ({"memory_mb": 0}, "memory_mb is 0"),
        ({"version": 1}, "has no versions"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        Reader(numbered(tmp_path, [3]), **options)
