"""What a task does with its batches, without Spark."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from pyspark.sql import types as T

from ndspark.ml.search.decoding import VectorColumn, VectorDecoder, VectorRows
from ndspark.ml.search.options import MemoryLimits, NeighbourOptions
from ndspark.ml.search.tasks import PieceSearch, merge_sorted
from ndspark.spark_ext import NDArrayType, cells
from ndspark.spark_ext.errors import UserError

LIST_TYPE = pa.list_(pa.struct([("key", pa.float64()), ("score", pa.float64())]))
OPTIONS = NeighbourOptions(k=2, measure="dot", limits=MemoryLimits(block_numbers=2000))


def decoder(data_type):
    column = VectorColumn("v", "the corpus", data_type, "id")
    return VectorDecoder(column, 2, "the first", OPTIONS.measure, OPTIONS.limits)


def batch_of(vectors, first_id=0):
    ids = first_id + np.arange(len(vectors))
    return pa.record_batch({"id": ids, "key": ids, "vector": vectors})


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        ([1, np.inf], "has an infinity"),
        (np.float16([np.nan, 1]), "has a NaN"),
        ([1, -1e200], r"has -1e\+200, but dot takes up to 1e\+150"),
        ([1, 1j], "has complex numbers"),
        ([[1], [2]], r"has an array of shape \(2, 1\)"),
        (1, r"has an array of shape \(\)"),
        ([1], "has a vector of length 1, but the first has one of length 2"),
    ],
)
def test_a_bad_vector_is_named_by_its_key(vector, message):
    batch = batch_of(cells.from_numpy([None, np.zeros(0), np.ones(2), np.array(vector)]))
    with pytest.raises(UserError, match=f"column 'v' of the corpus, where id is 3, {message}"):
        decoder(NDArrayType()).decode([batch])


def test_a_null_in_a_list_is_named_by_its_key():
    batch = batch_of(pa.array([[0, 0], [], [1, 2], [None, 1]]))[1:]
    with pytest.raises(UserError, match="where id is 3, has a null among its numbers"):
        decoder(T.ArrayType(T.LongType())).decode([batch])


@pytest.mark.parametrize("key", [1.0, np.nan])
def test_a_key_that_repeats_in_the_next_batch_is_refused(key):
    nulls = {"id": pa.nulls(1, pa.int64()), "list": pa.nulls(1, LIST_TYPE)}
    batches = [pa.record_batch({**nulls, "key": [value]}) for value in (0.0, key, key)]
    with pytest.raises(UserError, match=f"duplicate key {key}"):
        list(merge_sorted(batches, options=OPTIONS, key_name="id"))


def test_a_querys_lists_are_merged_across_batches():
    rows = [(0, [(9, 1)]), (1, [(5, 3), (7, 2)]), (1, []), (1, [(6, 2)]), (2, [(8, 0)])]
    no_key = pa.nulls(1, pa.float64())
    batches = [
        pa.record_batch({"id": [query], "key": no_key, "list": pa.array([found], LIST_TYPE)})
        for query, found in rows
    ]
    merged = pa.Table.from_batches(merge_sorted(batches, options=OPTIONS, key_name="id"))
    keys = [(row["id"], [item["key"] for item in row["list"]]) for row in merged.to_pylist()]
    assert keys == [(0, [9]), (1, [5, 6]), (2, [8])]


def test_a_longer_corpus_takes_no_more_memory():
    rng = np.random.default_rng(0)
    queries = VectorRows(np.arange(100), pa.array(range(100)), rng.normal(size=(100, 2)))
    search = PieceSearch(queries, decoder(NDArrayType()), OPTIONS, is_one_table=False)

    def peak_bytes(batch_count):
        batches = (
            batch_of(cells.from_numpy(rng.normal(size=(1000, 2))), 1000 * index)
            for index in range(batch_count)
        )
        tracemalloc.start()
        for _ in search.search_corpus(batches, lists_keys=True):
            pass
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    assert peak_bytes(40) < 1.2 * peak_bytes(4)
