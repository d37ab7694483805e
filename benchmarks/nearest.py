"""Time `nearest` against NumPy, FAISS and a cross join, and on a corpus ten times as large.

`nearest` and the cross join start from Parquet tables. NumPy and FAISS start from arrays in memory.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import pyarrow as pa
from pyspark.sql import Window
from pyspark.sql import functions as F
from pyspark.sql import types as T
from threadpoolctl import threadpool_limits

import ndspark as nd
from benchmarks.common import PeakMemory
from ndspark.spark_ext import cells, functions

WIDTH = 384
K = 10
CORES = 2
CHUNK_ROWS = 500  # Vectors are drawn so many at a time, each time from a seed of their own.
QUERY_SEED, CORPUS_SEED = 0, 1


def draw(seed, chunk):
    """Return random vectors of length 1, for which the product is the cosine."""
    values = np.random.default_rng([seed, chunk]).standard_normal((CHUNK_ROWS, WIDTH), np.float32)
    return values / np.linalg.norm(values, axis=1, keepdims=True)


def array(seed, rows):
    return np.concatenate([draw(seed, chunk) for chunk in range(rows // CHUNK_ROWS)])


def table(spark, folder, seed, rows):
    """Write the vectors of `array` as `predict` would, and return the table's path."""

    def fill(batches):
        for batch in batches:
            for chunk in batch["id"].to_pylist():
                ids = chunk * CHUNK_ROWS + np.arange(CHUNK_ROWS)
                yield pa.record_batch({"id": ids, "embedding": cells.from_numpy(draw(seed, chunk))})

    schema = T.StructType().add("id", T.LongType()).add("embedding", nd.NDArrayType())
    path = f"{folder}/{seed}-{rows}"
    vectors = spark.range(rows // CHUNK_ROWS).mapInArrow(fill, schema)
    nd.write_table(vectors, path, mode="overwrite")
    return path


def keys_of(found):
    """Collect the neighbours' keys, as (queries, K)."""
    rows = found.select("id", F.col("neighbours.key").alias("keys")).toArrow().sort_by("id")
    return rows["keys"].combine_chunks().flatten().to_numpy().reshape(-1, K)


def with_nearest(spark, queries, corpus):
    tables = nd.read_table(spark, queries), nd.read_table(spark, corpus)
    return keys_of(nd.nearest(*tables, corpus_key="id", k=K))


def with_cross_join(spark, queries, corpus):
    """Send the queries whole, so that no pair is shuffled before each task has kept its best."""
    left = nd.read_table(spark, queries).withColumnRenamed("embedding", "query")
    right = nd.read_table(spark, corpus).withColumnRenamed("id", "key")
    score = functions.cosine("query", "embedding").alias("score")
    pairs = right.crossJoin(left.hint("broadcast")).select("id", "key", score)
    rank = F.row_number().over(Window.partitionBy("id").orderBy(F.desc("score"), "key"))
    best = pairs.withColumn("rank", rank).where(F.col("rank") <= K).toArrow()
    return (
        best.sort_by([("id", "ascending"), ("rank", "ascending")])["key"].to_numpy().reshape(-1, K)
    )


def with_numpy(queries, corpus):
    """Give each core its own queries, since a partial sort would otherwise use only one."""

    def search(start):
        scores = queries[start : start + CHUNK_ROWS] @ corpus.T
        best = np.argpartition(scores, -K)[:, -K:]
        return np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1)), 1)

    with threadpool_limits(1), ThreadPoolExecutor(CORES) as pool:
        return np.concatenate(list(pool.map(search, range(0, len(queries), CHUNK_ROWS))))


def with_faiss(queries, corpus):
    with threadpool_limits(CORES):
        index = faiss.IndexFlatIP(WIDTH)
        index.add(corpus)
        return index.search(queries, K)[1]


def timed(repeats, function, *arguments):
    """Return the least seconds of so many calls, and the result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def show(name, seconds, keys, expected):
    print(
        f"  {name:12}{seconds:8.2f} s   the same key in {(keys == expected).mean():.3%} of places"
    )


def against_libraries(spark, folder, query_rows, corpus_rows):
    print(f"{query_rows:,} queries in {corpus_rows:,} vectors, the best of 2", flush=True)
    sides = (QUERY_SEED, query_rows), (CORPUS_SEED, corpus_rows)
    ours, expected = timed(2, with_nearest, spark, *(table(spark, folder, *side) for side in sides))
    print(f"  {'nearest':12}{ours:8.2f} s")
    arrays = [array(*side) for side in sides]
    others = []
    for name, function in (("NumPy", with_numpy), ("FAISS", with_faiss)):
        seconds, keys = timed(2, function, *arrays)
        show(name, seconds, keys, expected)
        others.append(seconds)
    print(f"  nearest takes {ours / min(others):.2f}× the faster one's time (target: at most 1.5×)")


def against_cross_join(spark, folder, query_rows, corpus_rows):
    print(f"{query_rows:,} queries in {corpus_rows:,} vectors", flush=True)
    paths = (
        table(spark, folder, QUERY_SEED, query_rows),
        table(spark, folder, CORPUS_SEED, corpus_rows),
    )
    ours, expected = timed(5, with_nearest, spark, *paths)
    print(f"  {'nearest':12}{ours:8.2f} s   the best of 5")
    seconds, keys = timed(1, with_cross_join, spark, *paths)
    show("cross join", seconds, keys, expected)
    print(f"  nearest is {seconds / ours:.0f}× as fast (target: 100×)")


def growth(spark, folder, query_rows, corpus_rows):
    print(
        f"{query_rows:,} queries, with the peak MB of the largest process of each kind", flush=True
    )
    queries = table(spark, folder, QUERY_SEED, query_rows)
    corpora = {
        rows: table(spark, folder, CORPUS_SEED, rows) for rows in (corpus_rows, 10 * corpus_rows)
    }
    with_nearest(spark, queries, corpora[corpus_rows])  # This warms the JVM and the workers up.
    times = []
    for rows, corpus in corpora.items():
        with PeakMemory() as memory:
            times.append(timed(1, with_nearest, spark, queries, corpus)[0])
        print(f"  {rows:>9,} vectors{times[-1]:8.2f} s   {memory.peaks}")
    print(f"  ten times the corpus takes {times[1] / times[0]:.1f}× the time")


# Each has its numbers of queries and of vectors. Growth is first, while the workers are still new.
PARTS = {
    "growth": (growth, 5_000, 100_000),
    "libraries": (against_libraries, 20_000, 200_000),
    "cross-join": (against_cross_join, 1_000, 20_000),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="by default all")
    options = parser.parse_args()
    spark = nd.session(f"local[{CORES}]", {"spark.ui.showConsoleProgress": "false"})
    for name, (part, *sizes) in PARTS.items():
        if name in (options.only or PARTS):
            with tempfile.TemporaryDirectory() as folder:
                part(spark, folder, *sizes)


if __name__ == "__main__":
    main()
