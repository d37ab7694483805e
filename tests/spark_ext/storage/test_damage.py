"""A damaged or malformed table gives an error that names the file, and never wrong rows."""

import json
import random
import shutil

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import Row
from pyspark.sql import types as T

from ndspark.spark_ext import UserError, array, cells, columns, kinds, read_table, write_table
from ndspark.spark_ext.errors import explain_spark_errors
from ndspark.spark_ext.storage import deletions
from ndspark.spark_ext.storage.catalog import open_table
from ndspark.spark_ext.storage.schemas import SPARK_SCHEMA
from tests.conftest import DELTA_FORMAT
from tests.spark_ext.storage.writers import put

ODD = [None, [], {}, -1, 2**70, 1.5, "", "x" * 999, [[]], {"type": "udt"}, True]


@pytest.mark.parametrize("format", ["parquet", DELTA_FORMAT, "rikai"])
def test_a_flipped_bit_in_an_appended_page(spark, tmp_path, format):
    table, x = tmp_path / "t", np.random.default_rng(0).normal(size=(2, 99))
    own = spark.newSession() if format != "rikai" else spark
    if own is not spark:
        own.conf.set("parquet.page.write-checksum.enabled", "false")
        own.conf.set("spark.sql.files.ignoreCorruptFiles", format == "parquet")
    for row in x:
        df = own.createDataFrame([Row(X=array(row))]).coalesce(1)
        if format == "rikai":
            df.write.format("rikai").mode("append").save(str(table))
        else:
            write_table(df, table, format=format, mode="append")
    (file,) = [f for f in table.glob("*.parquet") if x[1].tobytes() in f.read_bytes()]
    blob = pq.read_metadata(file).row_group(0).column(2)
    assert not blob.has_dictionary_page and not blob.is_stats_set
    assert not [name for name in own.conf.getAll if "#" in name]  # the write's settings are gone
    assert own is spark or own.conf.get("parquet.page.write-checksum.enabled") == "false"
    file.write_bytes(file.read_bytes().replace(x[1].tobytes(), (-x[1]).tobytes()))
    for checksum in table.glob(".*.crc"):  # as on S3, or after a copy
        checksum.unlink()
    frames = [read_table(own, table)]
    frames += [spark.read.format("rikai").load(str(table))] if format == "rikai" else []
    for df in frames:
        with pytest.raises(UserError, match=f"{file.name}.*CRC"), explain_spark_errors():
            df.collect()


def spoiled(node, rng):
    """Return JSON with one part replaced by something odd, or left out."""
    if not node or not isinstance(node, dict | list) or rng.random() < 0.15:
        return rng.choice(ODD)
    copy = node.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.15:
        del copy[key]
    elif key in ("schemaString", "stats", "ndspark") and copy[key] and rng.random() < 0.8:
        copy[key] = json.dumps(spoiled(json.loads(copy[key]), rng))
    else:
        copy[key] = spoiled(copy[key], rng)
    return copy


@pytest.mark.parametrize(
    "name", ["_ndspark.json", "_pending-1", "_spark_metadata/0", f"_delta_log/{0:020d}.json"]
)
def test_malformed_records_never_give_a_traceback(tmp_path, cli, name):
    table, rng = tmp_path / "t", random.Random(0)
    data = put(table / "p=1" / "0.parquet", {"x": cells.from_numpy(np.ones((1, 2)))})
    schema = T.StructType().add("x", kinds.stored(kinds.builtins()["ndarray"]())).add("p", "long")
    records = {
        "_ndspark.json": [{"version": 1, "schema": schema.jsonValue(), "partition_by": ["p"]}],
        "_pending-1": [["p=1/1.parquet"]],
        "_spark_metadata/0": [{"path": data.as_uri()}],
    }.get(name)
    if records is None:
        shutil.rmtree(table)
        deltalake.write_deltalake(table, pa.table({"x": [[1]], "p": [1]}), partition_by=["p"])
        records = [json.loads(line) for line in (table / name).read_text().splitlines()]
    (path := table / name).parent.mkdir(exist_ok=True)
    head = "v1\n" * name.startswith("_spark")
    for text in ["", "[" * 100_000, "\0\xff", json.dumps(records[0])[:-2]]:
        path.write_text(head * bool(text) + text)
        outcome = cli("inspect", table)
        assert outcome.code == 2 and name in outcome.err, outcome
    refused = 0
    for _ in range(300):
        lines = [spoiled(record, rng) if rng.random() < 0.6 else record for record in records]
        path.write_text(head + "\n".join(map(json.dumps, lines)))
        try:
            opened = open_table(table)
            assert opened.rows >= 0 and opened.fingerprint and kinds.describe(opened.schema)
        except UserError as error:
            refused += 1
            assert len(str(error)) < 1500
    assert refused > 30


def test_a_gap_or_an_unknown_feature_in_deltas_log(tmp_path):
    for n in range(3):
        deltalake.write_deltalake(tmp_path, pa.table({"id": [n]}), mode="append")
    commit = tmp_path / "_delta_log" / f"{1:020d}.json"
    commit.write_text('{"protocol": {"minReaderVersion": 3, "readerFeatures": ["catalogManaged"]}}')
    with pytest.raises(UserError, match="feature catalogManaged"):
        open_table(tmp_path)
    commit.unlink()
    with pytest.raises(UserError, match=f"lacks {commit.name}"):
        open_table(tmp_path)


def test_a_deletion_vector_in_the_log():
    vector = {
        "storageType": "i",
        "pathOrInlineDv": "^Bg9^0rr910000000000iXQKl0rr91000f55c8Xg0@@D72lkbi5=-{L",
        "sizeInBytes": 44,
        "cardinality": 6,
    }
    assert deletions.deleted_rows(vector, None, 30).tolist() == [3, 4, 7, 11, 18, 29]
    with pytest.raises(ValueError, match="does not hold 6"):
        deletions.deleted_rows(vector, None, 29)


def test_nesting_has_a_limit(spark, tmp_path):
    def nested(depth):
        return pa.int32() if not depth else pa.struct({"a": nested(depth - 1)})

    put(tmp_path / "64.parquet", {"x": pa.nulls(1, nested(63))}, store_schema=False)
    assert open_table(tmp_path / "64.parquet").rows == 1
    put(tmp_path / "70.parquet", {"x": pa.nulls(1, nested(70))}, store_schema=False)
    with pytest.raises(UserError, match=r"70\.parquet.*more than 64 deep"):
        open_table(tmp_path / "70.parquet")
    with pytest.raises(UserError, match="more than 64 deep"):
        write_table(spark.sql(f"SELECT {'array(' * 65}1{')' * 65} x"), tmp_path / "t")
    deep = '{"type": "array", "elementType": ' * 5000 + '"long"' + "}" * 5000
    recorded = f'{{"type": "struct", "fields": [{{"name": "x", "type": {deep}}}]}}'
    put(tmp_path / "t.parquet", pa.table({"x": [1]}, metadata={SPARK_SCHEMA: recorded}))
    with pytest.raises(UserError, match=r"t\.parquet is nested too deeply"):
        open_table(tmp_path / "t.parquet")


@pytest.mark.parametrize(
    "mark",
    ["[" * 9999, '{"kind": "ndarray"}', '{"kind": "ndarray", "version": 1}'],
    ids=["deep", "no version", "untrue"],
)
def test_a_bad_mark(tmp_path, mark):
    kind = pa.struct([pa.field("a", pa.int8(), metadata={"ndspark": mark})])
    with pytest.raises(UserError, match=r"t\.parquet: a column.*mark"):
        open_table(put(tmp_path / "t.parquet", {"x": pa.nulls(1, kind)}))


@pytest.mark.parametrize("shape", [[1] * 65, [0, *[2**31 - 1] * 3], [2**31 - 1] * 2, [None], [-1]])
def test_a_cell_that_declares_too_much(shape):
    data = b"" if 0 in shape else b"1"
    with pytest.raises(UserError, match=r"damaged array cell|65 axes"):
        cells.to_numpy(pa.array([("uint8", shape, data)], cells.ARROW_TYPE))


@pytest.mark.parametrize(("size", "indices"), [(2**31 - 1, [0]), (3, [3]), (3, [-1]), (3, [])])
def test_a_sparse_vector_that_declares_too_much(size, indices):
    from pyspark.ml.linalg import VectorUDT

    column = pa.array([{"type": 0, "size": size, "indices": indices, "values": [1.0]}])
    with pytest.raises(UserError, match="sparse vector"):
        columns.to_numpy(column, VectorUDT())
