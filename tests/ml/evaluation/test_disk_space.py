"""Evaluating one checkpoint after another does not fill the driver's disk."""

import gc
from pathlib import Path

import numpy as np
import onnx
from pyspark import SparkFiles

from ndspark.ml.inference import evaluate, predict
from ndspark.spark_ext.spark import ship


def checkpoint(best_class):
    graph = "g (float[N, 1] x) => (float[N, 7001] y) { y = MatMul(x, w) }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    weight = (np.arange(7001) == best_class).astype("f4")[None]
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def test_only_the_last_two_models_stay_and_a_lazy_prediction_keeps_its_own(spark):
    df = spark.sql("SELECT array(float(1)) x, 0 label")
    lazy = predict(df, checkpoint(0))
    found = [evaluate(df, checkpoint(best), label="label")["accuracy"] for best in range(4)]
    assert found == [1, 0, 0, 0]
    gc.collect()
    outbox = Path(ship._outbox().name).glob("*.bin")
    for copies in (outbox, Path(SparkFiles.getRootDirectory()).glob("*.bin")):
        size = checkpoint(0).ByteSize()
        assert sum(path.stat().st_size == size for path in copies) == 3
    assert lazy.first().y.argmax() == 0
    assert evaluate(df, checkpoint(0), label="label")["accuracy"] == 1
