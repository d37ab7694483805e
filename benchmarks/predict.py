"""Time `predict` against bare onnxruntime and Spark's `predict_batch_udf`, on the same cores.

Each Spark contender reads a Parquet table and sends its outputs to the `noop` sink.
"""

import argparse
import itertools
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pyarrow as pa
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import types as T

from benchmarks.common import MODEL, fashion, scaled
from ndspark.ml.graph.model.loading import load_model
from ndspark.ml.graph.running.runtime import make_session
from ndspark.ml.inference import predict
from ndspark.spark_ext import NDArrayType, cells, read_table, session, write_table
from ndspark.spark_ext.versions import arrow_udf

CORES = len(os.sched_getaffinity(0))


def time_contenders(title, rows, contenders, rounds, warm_up=None):
    """Time each of the named functions in `contenders`, and print its median rate.

    They take turns in every round, so that a busy moment of the machine hits all alike. First each
    function of `warm_up`, by default the same ones, runs once untimed.
    """
    for run in (warm_up or contenders).values():
        run()
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            times[name].append(seconds_of(run))
    rates = np.array([rows / np.median(seconds) for seconds in times.values()])
    print(f"{title}, {rows:,} rows: rows per second")
    for name, rate, ratio in zip(times, rates, rates / rates[0], strict=True):
        print(f"  {name:<44}{rate:>12,.0f} {ratio:5.2f}×", flush=True)


def seconds_of(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def make_table(spark, folder, block, copies, as_lists=False):
    """Write and open a table of `copies` of the block's rows, as ndarrays or as Spark arrays."""

    def generate(batches):
        for _ in range(sum(batch.num_rows for batch in batches)):
            if as_lists:
                offsets = np.arange(len(block) + 1, dtype=np.int32) * block.shape[1]
                yield pa.record_batch({"x": pa.ListArray.from_arrays(offsets, block.ravel())})
            else:
                yield pa.record_batch({"x": cells.from_numpy(block)})

    schema = T.StructType().add("x", T.ArrayType(T.FloatType()) if as_lists else NDArrayType())
    path = tempfile.mkdtemp(dir=folder)
    write_table(spark.range(copies, numPartitions=CORES).mapInArrow(generate, schema), path)
    return read_table(spark, path)


def spark_run(df):
    """Return a function that computes every row of `df`, and stores none."""
    return lambda: df.write.format("noop").mode("overwrite").save()


def onnxruntime_run(model, images, session_count, batch_size):
    """Return a function that scores images in memory, with the cores shared among the sessions."""
    sessions = [make_session(model, threads=CORES // session_count) for _ in range(session_count)]

    def score(ort_session, share):
        for start in range(0, len(share), batch_size):
            ort_session.run(None, {"image": share[start : start + batch_size]})

    def run():
        with ThreadPoolExecutor(session_count) as pool:
            list(pool.map(score, sessions, np.array_split(images, session_count)))

    return run


def fastest_onnxruntime_settings(model, images):
    """Return the number of sessions and the batch size with which bare onnxruntime is fastest."""
    seconds = {}
    for settings in itertools.product({1, CORES}, (4, 16, 64, 256)):
        run = onnxruntime_run(model, images, *settings)
        run()  # The first run warms up.
        seconds[settings] = seconds_of(run)
    return min(seconds, key=seconds.get)


def benchmark_reference_model(spark, folder, rows, rounds):
    """Compare with bare onnxruntime on a ResNet, where the model should take most of the time."""
    model = load_model(MODEL)
    block = scaled(fashion("test")[0][:1000])
    session_count, batch_size = fastest_onnxruntime_settings(model, block[:512])
    copies = rows // len(block)
    images = np.tile(block, (copies, 1, 1, 1))
    scored = predict(make_table(spark, folder, block, copies), MODEL).select("logits")
    baseline_name = f"onnxruntime, {session_count} sessions, batches of {batch_size}"
    contenders = {
        baseline_name: onnxruntime_run(model, images, session_count, batch_size),
        "predict": spark_run(scored),
    }
    time_contenders("The reference model", len(images), contenders, rounds)


def zeros(column: pa.Array) -> pa.Array:
    return pa.array(np.zeros(len(column), np.int32))


def benchmark_tiny_model(spark, folder, features, rows, rounds):
    """Compare with `predict_batch_udf` on one MatMul, where moving the rows takes all the time."""
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        linear (float[N,{features}] x) => (float[N,10] y) {{ y = MatMul(x, w) }}""")
    weights = rng.normal(size=(features, 10)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    serialized = model.SerializeToString()

    def make_predict_fn():
        ort_session = make_session(serialized, threads=1)
        return lambda x: ort_session.run(None, {"x": x})[0]

    spark_udf = predict_batch_udf(
        make_predict_fn,
        return_type=T.ArrayType(T.FloatType()),
        batch_size=4096,
        input_tensor_shapes=[[features]],
    )
    block = rng.normal(size=(10_000, features)).astype(np.float32)
    copies = rows // len(block)
    lists = make_table(spark, folder, block, copies, as_lists=True)
    arrays = make_table(spark, folder, block, copies)
    idle_udf = arrow_udf(zeros, "int")
    contenders = {
        "predict_batch_udf, array<float> column": spark_run(lists.select(spark_udf("x"))),
        "predict, array<float> column": spark_run(predict(lists, model).select("y")),
        "predict, ndarray column": spark_run(predict(arrays, model).select("y")),
        "an Arrow UDF that only receives that column": spark_run(arrays.select(idle_udf("x"))),
    }
    time_contenders(
        f"A linear model of {features} features", copies * len(block), contenders, rounds
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["reference", "tiny"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    quiet = {"spark.log.level": "OFF", "spark.ui.showConsoleProgress": "false"}
    spark = session(f"local[{CORES}]", quiet)
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "tiny":
            benchmark_reference_model(spark, folder, rows=16_000, rounds=options.rounds)
        if options.only != "reference":
            benchmark_tiny_model(spark, folder, features=784, rows=240_000, rounds=options.rounds)
            benchmark_tiny_model(spark, folder, features=16, rows=1_000_000, rounds=options.rounds)


if __name__ == "__main__":
    main()
