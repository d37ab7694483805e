"""`predict` against bare onnxruntime and against Spark's `predict_batch_udf`, on the same cores.

Each Spark contender reads a Parquet table and sends its outputs to the `noop` sink.
"""

import argparse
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


def race(title, rows, contenders, rounds, warm_up=None):
    """Run each of `warm_up`, or else of the contenders, then those in turn. Print median rates."""
    for run in (warm_up or contenders).values():
        run()
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    rates = np.array([rows / np.median(seconds) for seconds in times.values()])
    print(f"{title}, {rows:,} rows: rows per second")
    for name, rate, ratio in zip(times, rates, rates / rates[0], strict=True):
        print(f"  {name:<44}{rate:>12,.0f} {ratio:5.2f}×", flush=True)


def table(spark, folder, block, copies, as_lists=False):
    """Return a table of `copies` of the block's rows, as array cells or as Spark arrays."""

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


def drain(df):
    return lambda: df.write.format("noop").mode("overwrite").save()


def bare(model, images, sessions, batch):
    """Run on arrays in memory, with the cores divided among so many sessions."""
    opened = [make_session(model, threads=CORES // sessions) for _ in range(sessions)]

    def work(runner, share):
        for start in range(0, len(share), batch):
            runner.run(None, {"image": share[start : start + batch]})

    def run():
        with ThreadPoolExecutor(sessions) as pool:
            list(pool.map(work, opened, np.array_split(images, sessions)))

    return run


def reference(spark, folder, rows, rounds):
    model, block = load_model(MODEL), scaled(fashion("test")[0][:1000])
    trials = {}
    for setting in [(n, batch) for n in {1, CORES} for batch in (4, 16, 64, 256)]:
        run = bare(model, block[:512], *setting)
        run()
        start = time.perf_counter()
        run()
        trials[setting] = time.perf_counter() - start
    sessions, batch = min(trials, key=trials.get)
    copies = rows // len(block)
    images = np.tile(block, (copies, 1, 1, 1))
    scored = predict(table(spark, folder, block, copies), MODEL).select("logits")
    contenders = {
        f"onnxruntime, {sessions} sessions, batches of {batch}": bare(
            model, images, sessions, batch
        ),
        "predict": drain(scored),
    }
    race("The reference model", len(images), contenders, rounds)


def zeros(column: pa.Array) -> pa.Array:
    return pa.array(np.zeros(len(column), np.int32))


def tiny(spark, folder, features, rows, rounds):
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        linear (float[N,{features}] x) => (float[N,10] y) {{ y = MatMul(x, w) }}""")
    weights = rng.normal(size=(features, 10)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    data = model.SerializeToString()

    def make_predict_fn():
        runner = make_session(data, threads=1)
        return lambda x: runner.run(None, {"x": x})[0]

    peer = predict_batch_udf(
        make_predict_fn,
        return_type=T.ArrayType(T.FloatType()),
        batch_size=4096,
        input_tensor_shapes=[[features]],
    )
    block = rng.normal(size=(10_000, features)).astype(np.float32)
    copies = rows // len(block)
    lists, arrays = (table(spark, folder, block, copies, as_lists) for as_lists in (True, False))
    ignore = arrow_udf(zeros, "int")
    contenders = {
        "predict_batch_udf, array<float> column": drain(lists.select(peer("x"))),
        "predict, array<float> column": drain(predict(lists, model).select("y")),
        "predict, ndarray column": drain(predict(arrays, model).select("y")),
        "an Arrow UDF that only receives that column": drain(arrays.select(ignore("x"))),
    }
    race(f"A linear model of {features} features", copies * len(block), contenders, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["reference", "tiny"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    quiet = {"spark.log.level": "OFF", "spark.ui.showConsoleProgress": "false"}
    spark = session(f"local[{CORES}]", quiet)
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "tiny":
            reference(spark, folder, 16_000, options.rounds)
        if options.only != "reference":
            tiny(spark, folder, 784, 240_000, options.rounds)
            tiny(spark, folder, 16, 1_000_000, options.rounds)


if __name__ == "__main__":
    main()
