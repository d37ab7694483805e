"""A DataFrame as the source."""

import copy
import gc
import multiprocessing
import os
import random
import signal

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
from pyspark.sql import functions as F
from torch.utils.data import DataLoader

from ndspark.ml.data import Reader, dataframes
from ndspark.ml.torch import Dataset
from ndspark.spark_ext import UserError, read_table
from tests.ml.data.tables import ids_of, numbered


def tables(folder):
    gc.collect()
    return list(folder.glob("frames/*/table"))


def test_a_frame_is_written_once_and_goes_with_its_last_loader(spark, tmp_path, monkeypatch):
    from ndspark.ml.tf import from_table

    monkeypatch.setenv("NDSPARK_CACHE", str(tmp_path))
    df = read_table(spark, numbered(tmp_path / "t", [20, 10])).withColumn("u", F.expr("uuid()"))
    train = Dataset(df, batch_size=4, part=(0, 0.7), key="u", shuffle=True)
    test = Reader(df, columns=["id"], part=(0.7, 1), key="u")
    loader = DataLoader(train, None, num_workers=2, multiprocessing_context="fork")
    assert sorted(ids_of(loader) + ids_of(test)) == list(range(30)) and len(tables(tmp_path)) == 1
    assert next(iter(train))["x"].numpy().dtype == np.int32
    kept = copy.deepcopy(test)
    del train, test, loader
    assert len(tables(tmp_path)) == 1 and len(ids_of(kept)) > 0
    dataset = from_table(df, batch_size=8)
    assert sorted(ids_of(dataset)) == list(range(30))
    del kept, dataset
    assert not tables(tmp_path) and not list(tmp_path.glob("frames/*"))


def test_a_state_fits_the_same_rows_written_again_but_no_others(spark, tmp_path):
    def reader(rows):
        df = spark.range(0, rows, 1, 2).withColumn("unread", F.raise_error("it was computed"))
        return Reader(df, columns=["id"], batch_size=7, shuffle=True, cache=tmp_path)

    first, second = reader(30), reader(30)
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert len(tables(tmp_path)) == 2 and ids_of(second) == ids_of(batches)
    with pytest.raises(UserError, match="the state is of the table"):
        reader(31).load_state_dict(first.state_dict())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_what_a_kill_or_a_failure_leaves_is_removed(spark, tmp_path):
    def doomed():
        dataframes._lock_new_folder(folder := tmp_path / "frames" / ("a" * 32))
        numbered(folder / "table", [1])
        os.kill(os.getpid(), signal.SIGKILL)

    (process := multiprocessing.get_context("fork").Process(target=doomed)).start()
    process.join()
    assert len(tables(tmp_path)) == 1
    with pytest.raises(Exception, match="no luck"):
        Reader(spark.range(1).select(F.raise_error("no luck").cast("int")), cache=tmp_path)
    assert not list(tmp_path.glob("frames/*"))
    for settings, message in [({"version": 0}, "is for a table"), ({"columns": ["di"]}, "no col")]:
        with pytest.raises(UserError, match=message):
            Reader(spark.range(1), **settings)
    with pytest.raises(UserError, match=r"or a Spark DataFrame, found pandas\.DataFrame"):
        Reader(pd.DataFrame({"id": [0]}))
    assert ids_of(Reader(spark.range(3), columns=["id"], filter=pc.field("id") > 0)) == [1, 2]


def coin():
    return F.udf(lambda: random.random() < 0.5, "boolean").asNondeterministic()()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda df: df.orderBy(F.rand()), "at random"),
        (lambda df: df.sample(0.5), "at random"),
        (lambda df: df.withColumn("u", F.expr("uuid()")).where("u < '8'"), "at random"),
        (lambda df: df.where(coin()), "at random"),
        (lambda df: df.orderBy(F.rand()).localCheckpoint(), "checkpoint"),
        (lambda df: df.repartition(3), "no fixed order"),
        (lambda df: df.orderBy("label"), "no fixed order"),
        (lambda df: df.orderBy("label").withColumn("label", F.col("id")), "no fixed order"),
        (lambda df: df.repartition(3).limit(9).orderBy("id"), "no fixed order"),
        (lambda df: df.orderBy("id").groupBy("label").count(), "no fixed order"),
    ],
)
def test_ranks_are_refused_a_frame_that_they_may_compute_differently(
    spark, tmp_path, change, message
):
    df = change(spark.range(0, 30, 1, 2).withColumn("label", F.col("id") % 3))
    with pytest.raises(UserError, match=f"{message}.* write_table"):
        Reader(df, world_size=2, cache=tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda df: df.withColumn("noise", F.rand()),
        lambda df: df.sample(fraction=0.999, seed=1).orderBy(F.rand(7)),
        lambda df: df.repartition(3).orderBy(F.desc("label"), "id"),
        lambda df: df.where(F.udf(lambda n: n >= 0, "boolean")("id")),
    ],
)
def test_ranks_share_out_a_frame_that_they_compute_alike(spark, tmp_path, change):
    def share(rank):
        df = change(spark.range(0, 30, 1, 2).withColumn("label", F.col("id") % 3))
        return ids_of(Reader(df, shuffle=True, rank=rank, world_size=2, cache=tmp_path))

    assert sorted(share(0) + share(1)) == list(range(30))


def test_every_loader_refuses_but_one_process_is_free(spark, tmp_path):
    from ndspark.ml.tf import from_table

    df = spark.range(30).orderBy(F.rand())
    alone = Reader(df, cache=tmp_path)
    assert sorted(ids_of(alone)) == list(range(30))
    for loader in (Dataset, from_table):
        with pytest.raises(UserError, match="at random"):
            list(loader(df, world_size=2, cache=tmp_path))
