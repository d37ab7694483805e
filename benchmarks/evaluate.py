"""The speed of `evaluate` and `compare`.

`overhead` times them against the predictions alone, which go to Spark's `noop` sink. `growth` shows
how their time and the driver's memory grow up to a million rows. Each timing is of a whole job from
a Parquet table.
"""

import argparse
import os
import tempfile
import time
import tracemalloc

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import MODEL, fashion, scaled
from benchmarks.predict import CORES, time_contenders
from ndspark.ml.inference import compare, evaluate, predict
from ndspark.spark_ext import read_table, session, view, write_table

SLICES = 20
SLICED_METRICS = {"label": "label", "by": "site", "metrics": ["accuracy", "f1", "auc"]}
FEATURES, CLASSES = 16, 4  # These are the sizes of the linear models that `growth` runs.


def predict_only(df, *models):
    for index, model in enumerate(models):
        df = predict(df, model, outputs={"logits": f"logits{index}"})
    df.select(df.columns[-len(models) :]).write.format("noop").mode("overwrite").save()


def fashion_table(spark, folder, row_count):
    images, labels = (part[:row_count] for part in fashion("train"))
    rows = [
        (view(image), int(label), index % SLICES)
        for index, (image, label) in enumerate(zip(scaled(images), labels, strict=True))
    ]
    df = spark.createDataFrame(rows, ["image", "label", "site"]).repartition(CORES)
    write_table(df, f"{folder}/fashion")
    return read_table(spark, f"{folder}/fashion")


def slightly_changed_model():
    """Return the reference model with its largest weight rounded, to serve as a candidate."""
    model = onnx.load(MODEL)
    weight = max(model.graph.initializer, key=lambda tensor: tensor.ByteSize())
    rounded = onnx.numpy_helper.to_array(weight).round(2)
    weight.CopyFrom(onnx.numpy_helper.from_array(rounded, weight.name))
    return model


def jobs_to_time(df, function, models):
    """Return the jobs by name. `function` is `evaluate` or `compare`."""
    return {
        "predict": lambda: predict_only(df, *models),
        "accuracy": lambda: function(df, *models, label="label"),
        f"accuracy, f1 and auc, by {SLICES} slices": lambda: function(
            df, *models, **SLICED_METRICS
        ),
    }


def overhead(spark, folder, row_count, rounds):
    df = fashion_table(spark, folder, row_count)
    few_rows = df.sample(min(300 / row_count, 1.0), seed=0)
    for function, models in [(evaluate, [MODEL]), (compare, [MODEL, slightly_changed_model()])]:
        warm_up = jobs_to_time(few_rows, function, models)
        time_contenders(
            function.__name__, row_count, jobs_to_time(df, function, models), rounds, warm_up
        )


def linear_model(weight):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[N,{FEATURES}] x) => (float[N,{CLASSES}] logits) {{ logits = MatMul(x, w) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def write_linear_table(path, row_count, weight, rng):
    """Write random rows, a file for each core, whose labels are a noisy function of `weight`."""
    os.mkdir(path)
    for part in range(CORES):
        x = rng.normal(size=(row_count // CORES, FEATURES)).astype("f4")
        label = (x @ weight + rng.normal(size=(len(x), CLASSES))).argmax(1)
        lists = pa.FixedSizeListArray.from_arrays(x.ravel(), FEATURES).cast(pa.list_(pa.float32()))
        table = pa.table({"x": lists, "label": label, "site": rng.integers(0, SLICES, len(x))})
        pq.write_table(table, f"{path}/{part}.parquet")


def seconds_and_driver_megabytes(function, df, models):
    tracemalloc.start()
    start = time.perf_counter()
    function(df, *models, **SLICED_METRICS)
    seconds = time.perf_counter() - start
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak_bytes / 1e6


def growth(spark, folder, max_rows):
    """Time models of one MatMul, so that all the time is the metrics' own."""
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(FEATURES, CLASSES)).astype("f4")
    baseline, candidate = (
        linear_model(weight + rng.normal(0, noise, weight.shape).astype("f4")) for noise in (0, 0.1)
    )
    print(
        f"accuracy, f1 and auc by {SLICES} slices: "
        "rows, seconds and driver MB of evaluate, of compare"
    )
    for run, row_count in enumerate([1000, max_rows // 4, max_rows // 2, max_rows]):
        path = f"{folder}/growth{run}"
        write_linear_table(path, row_count, weight, rng)
        df = read_table(spark, path)
        line = f"{row_count:>12,}"
        for function, models in [(evaluate, [baseline]), (compare, [baseline, candidate])]:
            seconds, megabytes = seconds_and_driver_megabytes(function, df, models)
            line += f"{seconds:8.1f}{megabytes:6.1f}"
        if run > 0:  # The first run only warms Spark up.
            print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["overhead", "growth"])
    parser.add_argument("--rows", type=int, help="by default 16,000, or up to 1,000,000")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    quiet = {"spark.ui.showConsoleProgress": "false", "spark.log.level": "OFF"}
    spark = session(f"local[{CORES}]", quiet)
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.part == "overhead":
            overhead(spark, scratch, arguments.rows or 16_000, arguments.rounds)
        else:
            growth(spark, scratch, arguments.rows or 10**6)


if __name__ == "__main__":
    main()
