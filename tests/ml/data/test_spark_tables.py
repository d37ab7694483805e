"""Tables that Spark really wrote: `write_table`'s layout, and Delta's features."""

import numpy as np
import pyarrow.compute as pc
import pytest
from pyspark.ml.linalg import Vectors
from torch.utils.data import DataLoader

from ndspark.ml.data import Reader
from ndspark.ml.data.parquet import pages
from ndspark.ml.torch import Dataset
from ndspark.spark_ext import Box2d, UserError, view, write_table
from tests.conftest import DELTA_FORMAT, NEEDS_DELTA
from tests.ml.data.tables import ids_of, pictures


@pytest.mark.parametrize("format", ["parquet", DELTA_FORMAT])
def test_write_tables_arrays_take_the_direct_path(spark, tmp_path, monkeypatch, format):
    rows = [
        (n, view(pictures(n)), view(pictures(n, (300, 300))), Vectors.sparse(3, {n % 3: 1}))
        for n in range(12)
    ]
    df = spark.createDataFrame(rows, ["id", "x", "large", "vector"])
    write_table(df.coalesce(1), tmp_path / "t", format=format)
    sizes, take = set(), pages.take_cells
    monkeypatch.setattr(pages, "take_cells", lambda *a: sizes.add(a[1].cell_bytes) or take(*a))
    (batch,) = Reader(tmp_path / "t", shuffle=True)
    assert sorted(ids_of([batch])) == list(range(12)) and sizes == {24, 360_000}
    np.testing.assert_array_equal(batch["large"], pictures(batch["id"], (300, 300)), strict=True)
    np.testing.assert_array_equal(batch["vector"], np.eye(3)[batch["id"] % 3], strict=True)


@pytest.fixture(scope="module")
def delta(spark, tmp_path_factory):
    """Return a table with a history, and a reader that was opened before it had one."""
    path = tmp_path_factory.mktemp("delta") / "a table"
    rows = [
        (n, view(pictures(n)), ["a b%/c", None][n % 2], n, [(n, Box2d(0, 0, 1, n))] * (n % 3), 0)
        for n in range(40)
    ]
    df = spark.createDataFrame(rows, ["id", "x", "split", "old", "objects", "gone"])
    spark.conf.set("parquet.block.row.count.limit", "6")
    try:
        write_table(df.coalesce(1), path, format="delta", partition_by=["split"])
    finally:
        spark.conf.unset("parquet.block.row.count.limit")
    early = Reader(path)
    for statement in [
        "ALTER TABLE {} SET TBLPROPERTIES "
        "('delta.enableDeletionVectors' = true, 'delta.columnMapping.mode' = 'name')",
        "DELETE FROM {} WHERE id IN (0, 13, 14, 38) OR id BETWEEN 24 AND 35",
        "ALTER TABLE {} RENAME COLUMN old TO `new name`",
        "ALTER TABLE {} RENAME COLUMN split TO part",
        "ALTER TABLE {} RENAME COLUMN objects.element._1 TO label",
        "ALTER TABLE {} DROP COLUMN gone",
        "ALTER TABLE {} ADD COLUMNS (gone long, objects.element.score double)",
        "UPDATE {} SET gone = 7, `new name` = -1 WHERE id = 5",
    ]:
        spark.sql(statement.format(f"delta.`{path}`"))
    assert list(path.glob("deletion_vector*"))
    return path, early


LIVE = [n for n in range(40) if n not in (0, 13, 14, 38) and not 24 <= n <= 35]


@NEEDS_DELTA
def test_deletion_vectors_column_mapping_and_partitions(spark, delta):
    path, _ = delta
    expected = {row.id: row for row in spark.read.format("delta").load(str(path)).collect()}
    (batch,) = Reader(path, shuffle=True)
    assert sorted(ids_of([batch])) == sorted(expected) == LIVE
    for n, row in enumerate(map(expected.get, batch["id"])):
        for name in ("part", "new name", "gone"):
            assert batch[name][n] == row[name]
        objects = {name: values[n] for name, values in batch["objects"].items()}
        assert objects["label"].tolist() == [found.label for found in row.objects]
        assert objects["_2"].tolist() == [list(found._2) for found in row.objects]
        assert list(objects["score"]) == [None] * len(row.objects)


@NEEDS_DELTA
def test_filters_and_ranks_count_only_live_rows(delta):
    wanted = (pc.field("part") == "a b%/c") & (pc.field("new name") > 3)
    shares = [ids_of(Reader(delta[0], filter=wanted, rank=r, world_size=2)) for r in (0, 1)]
    assert shares == [[4, 6, 8, 10, 12], [16, 18, 20, 22, 36]]


@NEEDS_DELTA
def test_a_reader_stays_on_its_version(delta):
    path, early = delta
    assert sorted(ids_of(early)) == list(range(40))
    first = Reader(path, version=0)
    first.load_state_dict(early.state_dict())
    assert list(first) == [] and "old" in next(iter(first))
    with pytest.raises(UserError, match=r"version 0\), but .*version 8\).*version=0"):
        Reader(path).load_state_dict(early.state_dict())
    with pytest.raises(UserError, match="versions 0 to 8, not 9"):
        Reader(path, version=9)


@NEEDS_DELTA
def test_forked_workers_never_touch_deltalake(delta):
    dataset = Dataset(delta[0], columns=["id", "x"], batch_size=4)
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork")
    assert sorted(ids_of(loader)) == LIVE
