"""The jobs' answers and prefixes, and how a keyed output that has or lacks answers goes on."""

from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pyspark.sql import types as T

import ndspark as nd
from ndspark.compress import compress
from ndspark.jobs.resuming import spot_check
from tests.ml.feeding import models
from tests.ml.feeding.models import TABLE, ids
from tests.ml.hub import checkpoints
from tests.ml.scoring.test_answer_columns import NAMES, classifier

TEXTS = models.sentences(8, seed=1)
JOB = ["--data", "rows", "--out", "out", "--key", "id", "--partitions", 1, "--json"]


@pytest.fixture(autouse=True)
def _in_tmp_path(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "model.onnx")


def put(texts, **columns):
    Path("rows").mkdir(exist_ok=True)
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts, **columns}), "rows/0.parquet")


def best_classes(texts):
    return [int(TABLE[ids(text)].mean(0).argmax()) for text in texts]


def test_a_keyed_job_adds_answers_and_goes_on_only_with_its_options(cli):
    job = ["predict", "model.onnx", *JOB]
    put(TEXTS[:5])
    facts = cli(*job, "--prefix", "w3 w3 ").json
    assert facts["columns"] == ["id", "text", "embedding", "prediction", "confidence"]
    put(TEXTS)
    assert "a job with --prefix 'w3 w3 '" in cli(*job).err
    assert cli(*job, "--prefix", "w3 w3 ").json["added"] == 3
    expected = best_classes(["w3 w3 " + text for text in TEXTS])
    assert expected != best_classes(TEXTS)
    found = pq.read_table("out").sort_by("id")["prediction"].to_pylist()
    assert found == [NAMES[best] for best in expected]


def test_an_output_without_answers_keeps_its_columns_with_a_new_export(cli, monkeypatch):
    model = checkpoints.bert(Path("bert"))
    job = ["predict", "bert", *JOB]
    put(["a b", "c"])
    first = cli(*job, "--output", "logits").json

    def export_with_other_bytes(source):
        exported = nd.export(source)
        exported.producer_version = "another"
        return exported

    monkeypatch.setattr("ndspark.ml.scoring.scorer.resolve", export_with_other_bytes)
    put(["a b", "c", "b a"])
    facts = cli(*job).json
    assert facts["model_sha256"] != first["model_sha256"]
    assert (facts["added"], facts["columns"]) == (1, ["id", "text", "logits"])

    with torch.no_grad():
        model.classifier.bias += 0.05
    model.save_pretrained("bert")
    put(["a b", "c", "b a", "a"])
    assert "another model's output" in cli(*job).err


def test_lists_of_answers_are_compared_field_by_field():
    item = T.StructType().add("type", T.StringType()).add("confidence", T.DoubleType())
    person = {"type": "PER", "confidence": 0.5}
    before = [[person], None, [], [person, person], [person], [person], None, [person]]
    now = [[person], None, [], [person, person | {"confidence": 0.6}]]
    now += [[person | {"type": "LOC"}], [], [], [person]]
    found = spot_check._differences(pa.array(now), pa.array(before), T.ArrayType(item))
    np.testing.assert_allclose(found, [0, 0, 0, 0.2, np.inf, np.inf, np.inf, 0])


def test_evaluate_and_compare_put_the_prefix_before_each_text(cli):
    labels = best_classes(["w3 w3 " + text for text in TEXTS])
    put(TEXTS, label=labels)
    job = ["--data", "rows", "--label", "label", "--prefix", "w3 w3 ", "--json"]
    assert np.mean(np.equal(labels, best_classes(TEXTS))) < 1
    assert cli("evaluate", "model.onnx", *job).json["accuracy"] == 1
    accuracy = cli("compare", "model.onnx", "model.onnx", *job).json["metrics"]["accuracy"]
    assert (accuracy["baseline"], accuracy["candidate"]) == (1, 1)


def test_compress_fits_to_the_prefixed_texts_and_caches_them_apart():
    checkpoints.bert(Path("bert"))
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(list("abc"), 6)) for _ in range(60)]

    def weights(texts, **options):
        result = compress("bert", keep=0.8, data={"text": texts}, cache="cache", **options)
        return [tensor.raw_data for tensor in result.model.graph.initializer]

    plain = weights(texts)
    prefixed = weights(texts, prefix="z y ")
    assert prefixed != plain
    assert prefixed == weights(["z y " + text for text in texts])
