"""Files in the layouts and footers of Rikai's two writers, and the "rikai" data source."""

import datetime
import decimal
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import Row
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.spark_ext import (
    Box2d,
    Box3d,
    Image,
    Mask,
    Point,
    Segment,
    UserError,
    Video,
    columns,
    files,
    kinds,
    read_table,
    view,
)
from ndspark.spark_ext.errors import explain_spark_errors
from ndspark.spark_ext.rikai.writer import RikaiWriter
from ndspark.spark_ext.storage.catalog import open_table
from ndspark.spark_ext.versions import to_arrow_type
from tests.spark_ext.media import noise

ARRAY = np.arange(6, dtype=np.float32).reshape(2, 3)
IMAGE = Image.from_array(noise(2, 3, 3))
REGION = Mask([[0, 1, 1], [0, 0, 1]])
DOUBLE, INT, STRING = T.DoubleType(), T.IntegerType(), T.StringType()


def struct(required=True, **fields):
    return T.StructType([T.StructField(name, t, not required) for name, t in fields.items()])


def mask_layout(tag):
    shapes = {"polygon": T.ArrayType(T.ArrayType(T.FloatType())), "rle": T.ArrayType(INT)}
    return T.StructType([*struct(type=tag, height=INT, width=INT), *struct(False, **shapes)])


POINT = struct(x=DOUBLE, y=DOUBLE, z=DOUBLE)
LAYOUTS = {
    "NDArrayType": struct(type=STRING, shape=T.ArrayType(INT, False), data=T.BinaryType()),
    "vision.ImageType": struct(False, data=T.BinaryType(), uri=STRING),
    "geometry.Box2dType": struct(xmin=DOUBLE, ymin=DOUBLE, xmax=DOUBLE, ymax=DOUBLE),
    "geometry.PointType": POINT,
    "geometry.Box3dType": struct(
        center=POINT, length=DOUBLE, width=DOUBLE, height=DOUBLE, heading=DOUBLE
    ),
    "geometry.MaskType": mask_layout(INT),
    "VideoStreamType": struct(uri=STRING),
    "SegmentType": struct(start_fno=INT, end_fno=INT),
    "YouTubeVideoType": struct(vid=STRING),
}


def udt(name, layout=None):
    return {
        "type": "udt",
        "class": "org.apache.spark.sql.rikai." + name.rpartition(".")[2],
        "pyClass": "rikai.spark.types." + name,
        "sqlType": (layout or LAYOUTS[name]).jsonValue(),
    }


def fields(**types):
    listed = [{"name": n, "type": t, "nullable": True, "metadata": {}} for n, t in types.items()]
    return {"type": "struct", "fields": listed}


def array_of(element):
    return {"type": "array", "elementType": element, "containsNull": True}


def write(path, arrays, footer):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(arrays)
    with pq.ParquetWriter(path, table.schema, store_schema=False) as file:
        file.write_table(table)
        file.add_key_value_metadata(
            {"org.apache.spark.sql.parquet.row.metadata": json.dumps(footer)}
        )


def by_spark(folder):
    cell = ("float32", [2, 3], ARRAY.tobytes())
    cases = {
        "array": ("NDArrayType", cell, ARRAY),
        "image": ("vision.ImageType", (IMAGE.data, None), IMAGE),
        "box": ("geometry.Box2dType", (1, 2, 3, 4), Box2d(1, 2, 3, 4)),
        "point": ("geometry.PointType", (1, 2, 3), Point(1, 2, 3)),
        "cuboid": (
            "geometry.Box3dType",
            ((1, 2, 3), 4, 5, 6, 1),
            Box3d(Point(1, 2, 3), 4, 5, 6, 1),
        ),
        "by_rows": ("geometry.MaskType", (2, 2, 3, None, [1, 2, 2, 1]), REGION),
        "by_columns": ("geometry.MaskType", (3, 2, 3, None, [2, 1, 1, 2]), REGION),
        "video": ("VideoStreamType", ("s3://a/b.mp4",), Video("s3://a/b.mp4")),
        "segment": ("SegmentType", (3, -1), Segment(3)),
        "youtube": ("YouTubeVideoType", ("abc",), Row(vid="abc")),
    }
    arrays = {n: pa.array([v], to_arrow_type(LAYOUTS[t])) for n, (t, v, _) in cases.items()}
    nested = T.ArrayType(struct(False, x=LAYOUTS["NDArrayType"]))
    arrays["nested"] = pa.array([[(cell,)]], to_arrow_type(nested))
    types = {name: udt(case[0]) for name, case in cases.items()}
    footer = fields(**types, nested=array_of(fields(x=udt("NDArrayType"))))
    write(folder / "split=train" / "part-00000.snappy.parquet", arrays, footer)
    files.write_bytes(folder / "_rikai" / "metadata.json", b'{"options":{}}')
    return {n: case[2] for n, case in cases.items()} | {"nested": [(ARRAY,)], "split": "train"}


def by_pandas(folder):
    """pyarrow infers these columns from dicts, and its older versions sorted their keys."""
    polygon = [0.0, 0.0, 3.0, 0.0, 3.0, 2.0]
    row = {
        "id": 7,
        "image": {"data": IMAGE.data},
        "boxes": [{"xmax": 3.0, "xmin": 1.0, "ymax": 4.0, "ymin": 2.0}],
        "mask": {"type": 1, "width": 3, "height": 2, "polygon": [polygon], "rle": None},
    }
    footer = fields(
        id="integer",
        image=udt("vision.ImageType"),
        boxes=array_of(udt("geometry.Box2dType")),
        mask=udt("geometry.MaskType", mask_layout(T.ShortType())),
    )
    write(folder / "part-0.parquet", {name: [value] for name, value in row.items()}, footer)
    mask = Mask.from_polygons([polygon], 2, 3)
    return {"id": 7, "image": IMAGE, "boxes": [Box2d(1, 2, 3, 4)], "mask": mask}


@pytest.mark.parametrize("make", [by_spark, by_pandas])
def test_rikai_tables_open_with_our_types(spark, tmp_path, make):
    expected = make(tmp_path)
    for df in (read_table(spark, tmp_path), spark.read.format("rikai").load(str(tmp_path))):
        [row] = df.collect()
        np.testing.assert_equal(row.asDict(), expected)
    table = open_table(tmp_path)
    stored = pq.ParquetFile(table.files[0].uri).read()
    for name, value in expected.items():
        items = value if isinstance(value, list) else [value]
        if isinstance(items[0], kinds.ToNumpy | np.ndarray):
            tensor = columns.to_numpy(stored[name], table.column_type(name))
            wanted = [item if isinstance(item, np.ndarray) else item.to_numpy() for item in items]
            np.testing.assert_array_equal(tensor[0] if items is value else tensor, wanted)
    with pytest.raises(UserError, match="Rikai's own layout"):
        RikaiWriter(str(tmp_path), table.schema, False, 1000)


def test_the_data_source_writes_what_read_table_opens(spark, tmp_path):
    row = Row(
        id=1,
        x=view(ARRAY),
        objects=[Row(box=Box2d(1, 2, 3, 4), mask=REGION)],
        images={"a": IMAGE},
        vector=Vectors.sparse(3, {1: 2.0}),
        time=datetime.datetime(2020, 1, 2, 3, 4, 5, 6),
        price=decimal.Decimal("1.5"),
    )
    rows, uri = [tuple(row), (2, *[None] * 6)], str(tmp_path / "a b")
    df = spark.createDataFrame(rows, spark.createDataFrame([row]).schema)
    df.write.format("rikai").mode("append").save(uri)
    for found in (read_table(spark, uri), spark.read.format("rikai").load(uri)):
        np.testing.assert_equal(sorted(found.collect(), key=lambda row: row.id), rows)
    assert os.listdir(tmp_path) == ["a b"]


def test_a_failed_overwrite_keeps_the_table_and_one_from_itself_works(spark, tmp_path):
    uri = str(tmp_path / "t")
    spark.range(4).write.parquet(uri)
    failing = spark.range(4).select(F.when(F.col("id") < 3, 9).otherwise(F.raise_error("stop")))
    with pytest.raises(Exception, match="stop"):
        failing.write.format("rikai").mode("overwrite").save(uri)
    itself = spark.read.format("rikai").load(uri).selectExpr("id * 2 AS twice").coalesce(1)
    relative = os.path.relpath(uri)  # Spark's workers have another working folder
    itself.write.format("rikai").mode("overwrite").save(relative)
    assert sorted(pq.read_table(uri)["twice"].to_pylist()) == [0, 2, 4, 6]
    with pytest.raises(UserError, match="no option named 'mergeschema'"), explain_spark_errors():
        spark.read.format("rikai").option("mergeSchema", True).load(uri)


def attempt(uri, ids, overwrite=False, name="id", block_size=2**20):
    """Do what Spark does up to the commit, with a task that ran twice."""
    writer = RikaiWriter(uri, T.StructType().add(name, T.LongType()), overwrite, block_size)
    batches = [pa.record_batch({name: ids})] if len(ids) else []
    writer.write(iter(batches))
    return writer, [writer.write(iter(batches))]


def commit(writer, messages):
    writer.commit(messages)
    return open_table(writer.uri).rows


def test_only_committed_tasks_count_on_disk_and_on_s3(tmp_path, s3):
    for uri in (str(tmp_path / "t"), s3.uri() + "/t"):
        assert commit(*attempt(uri, [])) == 0
        assert commit(*attempt(uri, [1, 2])) == 2
        assert len({name.split("/")[0] for name in files.walk(uri[:-2])}) == 1
        attempt(uri, [9], overwrite=not files.is_remote(uri))  # killed before its commit
        assert commit(*attempt(uri, [3])) == 3
        with pytest.raises(UserError, match="'id' is missing"):
            attempt(uri, [4], name="other")
    with pytest.raises(UserError, match="would lose the table"):
        attempt(uri, [4], overwrite=True)


def test_the_block_size_bounds_row_groups(tmp_path):
    commit(*attempt(str(tmp_path / "t"), np.arange(1000), block_size=800))
    assert open_table(tmp_path / "t").files[0].footer().num_row_groups == 10
