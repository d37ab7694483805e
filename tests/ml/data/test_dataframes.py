"""A DataFrame as the source."""

import copy
import gc
import multiprocessing
import os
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
