"""`nearest` on Spark finds what brute force in float64 finds, whichever side it sends."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import functions as F
from pyspark.sql import types as T

import ndspark as nd
from ndspark.ml.search.joining import add_neighbours
from ndspark.ml.search.options import MemoryLimits, NeighbourOptions

WIDTH = 5
FLOATS = T.ArrayType(T.FloatType())
# These make several pieces of 20 rows and blocks of 7, out of tables of a few dozen rows.
TINY = MemoryLimits(rows=20, few_rows=12, block_numbers=7 * WIDTH)


def make_rows(count, seed):
    """Return {key: vector}, with many copies, a null, an empty vector and a vector of zeros."""
    rng = np.random.default_rng(seed)
    distinct = np.random.default_rng(0).normal(size=(12, WIDTH)).astype(np.float32)
    vectors = [None, [], [0.0] * WIDTH, *distinct[rng.integers(12, size=count - 3)].tolist()]
    return {f"k{key}": vectors[key] for key in rng.permutation(count)}


def as_frame(spark, rows):
    """Arrow's rows stay in the JVM, where a list's would start a Python worker for each scan."""
    vectors = pa.array([*rows.values()], pa.list_(pa.float32()))
    return spark.createDataFrame(
        pa.table({"name": pa.array([*rows], "string"), "embedding": vectors})
    )


def as_typed_frame(spark, rows, vector_type=FLOATS, key_type=None):
    schema = T.StructType().add("name", key_type or T.StringType()).add("embedding", vector_type)
    return spark.createDataFrame(list(rows.items()), schema).coalesce(1)


def score(first, second, measure):
    first, second = np.array(first), np.array(second)
    if measure == "l2":
        return -np.linalg.norm(first - second)
    lengths = np.linalg.norm(first) * np.linalg.norm(second) if measure == "cosine" else 1
    return first @ second / (lengths or 1)


def brute_force(queries, corpus, k, measure="cosine", larger_keys_first=False):
    expected = {}
    for name, query in queries.items():
        others = {key: row for key, row in (corpus or queries).items() if corpus or key != name}
        keys = sorted((key for key in others if query and others[key]), reverse=larger_keys_first)
        pairs = [(key, score(query, others[key], measure)) for key in keys]
        expected[name] = sorted(pairs, key=lambda pair: -pair[1])[:k]
    return expected


def collected(result):
    return {row.name: [tuple(pair) for pair in row.neighbours] for row in result.collect()}


def assert_same(found, expected):
    assert found == {
        name: [(key, pytest.approx(value, abs=1e-14)) for key, value in pairs]
        for name, pairs in expected.items()
    }


def search(queries, corpus, **options):
    names = {"query_column": "embedding", "corpus_column": "embedding", "corpus_key": "name"}
    return add_neighbours(queries, corpus, NeighbourOptions(**options), **names, name="neighbours")


@pytest.mark.parametrize(
    ("query_count", "corpus_count", "measure", "larger_keys_first"),
    [
        pytest.param(10, 50, "cosine", True, id="the queries whole"),
        pytest.param(50, 15, "dot", True, id="the corpus whole"),
        pytest.param(25, 45, "l2", False, id="the queries in pieces"),
        pytest.param(45, 25, "cosine", False, id="the corpus in pieces"),
        pytest.param(30, None, "cosine", False, id="one table in pieces"),
    ],
)
def test_each_plan_finds_the_best(spark, query_count, corpus_count, measure, larger_keys_first):
    queries = make_rows(query_count, 1)
    corpus = corpus_count and make_rows(corpus_count, 2)
    options = {"k": 6, "measure": measure, "larger_keys_first": larger_keys_first}
    corpus_frame = corpus and as_frame(spark, corpus)
    found = collected(search(as_frame(spark, queries), corpus_frame, limits=TINY, **options))
    assert_same(found, brute_force(queries, corpus, **options))


def test_few_queries_go_in_pieces_if_their_neighbours_are_many(spark):
    queries, corpus = make_rows(6, 1), make_rows(50, 2)
    limits = MemoryLimits(rows=20, results=12)
    found = search(as_frame(spark, queries), as_frame(spark, corpus), k=4, limits=limits)
    assert_same(collected(found), brute_force(queries, corpus, 4))


def test_the_result_does_not_depend_on_the_partitions(spark):
    queries, corpus = as_frame(spark, make_rows(9, 1)), as_frame(spark, make_rows(60, 2))
    whole = nd.nearest(queries, corpus.coalesce(1), corpus_key="name", k=8)
    assert whole.columns == ["name", "embedding", "neighbours"]
    split = search(queries.repartition(3), corpus.repartition(5), k=8, limits=TINY)
    assert collected(whole) == collected(split)


def test_a_minimum_of_one_finds_exact_duplicates(spark):
    rows = make_rows(20, 3)
    found = nd.nearest(as_frame(spark, rows), corpus_key="name", k=10**12, min_score=1)
    assert collected(found) == {
        name: [(key, 1) for key in sorted(rows) if key != name and rows[key] == row and any(row)]
        if row
        else []
        for name, row in rows.items()
    }


def test_arrays_and_mllib_vectors_may_be_mixed(spark):
    rng = np.random.default_rng(4)
    queries = {f"q{i}": rng.integers(-3, 4, WIDTH).tolist() for i in range(4)} | {"none": None}
    corpus = {f"d{i}": rng.normal(size=WIDTH).tolist() for i in range(6)} | {"empty": []}
    forms = [np.float16, np.int64, np.float64, lambda row: np.float32([row])]
    arrays = {
        name: nd.view(form(queries[name])) for name, form in zip(queries, forms, strict=False)
    }
    vectors = {name: Vectors.dense(row) for name, row in corpus.items()}
    vectors["d0"] = Vectors.sparse(WIDTH, {1: 2.0, 4: -1.0})
    corpus["d0"] = [0, 2, 0, 0, -1]
    of_arrays = as_typed_frame(spark, arrays | {"none": None}, nd.NDArrayType())
    of_vectors = as_typed_frame(spark, vectors | {"none": None}, VectorUDT())
    corpus["none"] = None
    found = nd.nearest(of_arrays, of_vectors, corpus_key="name")
    assert_same(collected(found), brute_force(queries, corpus, 10))
    found = nd.nearest(of_vectors, of_arrays, corpus_key="name", k=2**20)
    assert_same(collected(found), brute_force(corpus, queries, 10))


@pytest.mark.parametrize("k", [3, 2**20], ids=["the queries are sent", "the corpus is sent"])
def test_a_key_may_be_a_struct_of_any_plain_types(spark, k):
    fields = "n long, text string, at timestamp, day date, price decimal(4,1), raw binary"
    at, day, price = datetime.datetime(2020, 1, 2), datetime.date(2020, 1, 2), decimal.Decimal(1)
    keys = [(2**62 + n, text, at, day, price, b"x") for n, text in [(1, "a"), (0, "é"), (0, "z")]]
    corpus = as_typed_frame(
        spark, dict.fromkeys(keys, (1.0,)), key_type=T.StructType.fromDDL(fields)
    )
    found = nd.nearest(as_frame(spark, {"q": [2.0]}), corpus, corpus_key="name", k=k)
    assert collected(found) == {"q": [(key, 1) for key in sorted(keys)]}


def test_random_rows_are_computed_once_and_keep_their_own_neighbours(spark):
    calls = spark.sparkContext.accumulator(0)

    @F.udf("long", useArrow=False)
    def draw():
        calls.add(1)
        return int(np.random.default_rng().integers(2**40))

    # The keys of the corpus are random too, so a second pass would be seen.
    corpus = spark.range(8).select(draw.asNondeterministic()().alias("key"), "id")
    corpus = corpus.withColumn("embedding", F.array((F.col("key") % 1000).cast("double")))
    queries = corpus.select("embedding", F.lit("same").alias("twice"), F.lit("same").alias("twice"))
    rows = nd.nearest(queries, corpus, corpus_key="key", k=1, measure="l2").collect()
    assert calls.value == 16
    assert len(rows) == 8
    for row in rows:
        ((key, found_score),) = row.neighbours
        assert found_score == -abs(row.embedding[0] - key % 1000)


def test_other_columns_come_through_whole_and_in_order(spark):
    rows = [(nd.view(np.full((2, 3), row)), [1.0, row]) for row in (3.0, 1.0, 2.0)]
    schema = T.StructType().add("a.b", nd.NDArrayType(), metadata={"unit": "m"})
    queries = spark.createDataFrame(rows, schema.add("embedding", FLOATS))
    found = nd.nearest(
        queries, as_frame(spark, {"d": [0.0, 1.0]}), corpus_key="name", measure="dot"
    )
    assert found.schema.fields[:2] == queries.schema.fields
    assert [(row[0].sum(), row.neighbours[0].score) for row in found.collect()] == [
        (18, 3),
        (6, 1),
        (12, 2),
    ]


def test_an_empty_side_gives_no_neighbours(spark):
    full, empty = as_frame(spark, {"a": [1.0]}), as_frame(spark, {})
    assert collected(nd.nearest(full, empty, corpus_key="name")) == {"a": []}
    nothing = nd.nearest(empty, full, corpus_key="name")
    assert nothing.schema["neighbours"].dataType.simpleString() == (
        "array<struct<key:string,score:double>>"
    )
    assert nothing.count() == 0


@pytest.mark.parametrize(
    ("query_count", "corpus_count"), [(4, 30), (30, 4), (45, 25)], ids=["few", "many", "pieces"]
)
def test_a_key_that_repeats_in_another_partition_is_refused(spark, query_count, corpus_count):
    corpus = as_frame(spark, make_rows(corpus_count, 1)).union(as_frame(spark, {"k3": None}))
    with pytest.raises(nd.UserError, match="column 'name' holds the duplicate key 'k3'"):
        search(as_frame(spark, make_rows(query_count, 2)), corpus, limits=TINY)


@pytest.mark.parametrize(
    ("query", "row", "message"),
    [
        ([np.nan], {"d": [1.0]}, "'embedding' of the queries, where name is 'q', has a NaN"),
        ([1.0], {"d": [1.0, 2.0]}, "corpus, where name is 'd', .* length 2, .* 'q', .* length 1"),
        ([1.0], {None: [1.0]}, "column 'name' holds a null"),
    ],
)
def test_a_bad_row_is_refused_by_name(spark, query, row, message):
    with pytest.raises(nd.UserError, match=message):
        nd.nearest(as_frame(spark, {"q": query}), as_frame(spark, row), corpus_key="name")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k is 0"),
        ({"k": 2.5}, "k is 2.5"),
        ({"measure": "cosin"}, "Did you mean 'cosine'"),
        ({"min_score": 90}, "no cosine is above 1"),
        ({"min_score": np.nan}, "expected a number"),
        ({"min_score": 0.5, "measure": "l2"}, "give -0.5"),
        ({"column": "embeding"}, "Did you mean 'embedding'"),
        ({"column": "name"}, "column 'name' of the table is string, expected vectors"),
        ({"column": "chunks"}, "give each its own row"),
        ({"corpus_key": "embedding"}, "a key must be"),
        ({}, "already have a column 'neighbours'"),
    ],
)
def test_a_mistake_in_the_call_is_refused(spark, options, message):
    others = {"Neighbours": F.lit(1), "chunks": F.array(F.struct("embedding"))}
    table = as_frame(spark, {"a": [1.0]}).withColumns(others)
    with pytest.raises(nd.UserError, match=message):
        nd.nearest(table, **{"corpus_key": "name", **options})
