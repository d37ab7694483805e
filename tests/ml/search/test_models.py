"""`nearest` mixes the embeddings of a model and its compressed forms, and of no other model."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from pyspark.sql import types as T

import ndspark as nd
from ndspark.compress import compress
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.graph.model import mapped
from ndspark.ml.hub.card import Card
from ndspark.ml.scoring.predictions import PredictionColumns
from ndspark.ml.scoring.provenance import PROVENANCE_KEY, check_related
from ndspark.ml.scoring.scorer import Model
from tests.conftest import HAS_DELTA

pytestmark = pytest.mark.filterwarnings("error:.*metadata does not show")
WIDTH = 48


def embedder(seed=0, bias=0.0, source=None):
    """Return one layer whose singular values fall quickly, so that it compresses well."""
    rng = np.random.default_rng(seed)
    left, right = np.linalg.qr(rng.normal(size=(2, WIDTH, WIDTH))).Q
    weight = left * 0.6 ** np.arange(WIDTH) @ right
    weights = {"weight": weight, "bias": np.full(WIDTH, bias)}
    graph = helper.make_graph(
        [helper.make_node("Gemm", ["x", "weight", "bias"], ["embedding"])],
        "embedder",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", WIDTH])],
        [helper.make_tensor_value_info("embedding", TensorProto.FLOAT, ["n", WIDTH])],
        [numpy_helper.from_array(np.float32(value), name) for name, value in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    if source:
        Card(None, source=source).write(model)
    return model


def column_of(model, **changes):
    """Return the column that `predict` would add, without Spark."""
    loaded, options = Model(model), ScoringOptions()
    columns = PredictionColumns.of(loaded, loaded.make_feeder(["x"], options), None, [], options)
    record = {name: value for name, value in {**columns.provenance, **changes}.items() if value}
    return T.StructField("embedding", nd.NDArrayType(), metadata={PROVENANCE_KEY: record})


def check(first, second):
    check_related(column_of(first), column_of(second), "mix them")


def test_all_the_forms_of_one_model_may_be_mixed(tmp_path, monkeypatch):
    original = embedder()
    once = compress(original, keep=0.7).model
    assert original == embedder()
    twice = compress(once, keep=0.8).model
    onnx.save(embedder(), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    with monkeypatch.context() as patch:
        patch.setattr(mapped, "LARGE_MODEL_BYTES", 1)
        from_linked = compress(tmp_path / "model.onnx", keep=0.4).model
    rows = np.random.default_rng(0).normal(size=(64, WIDTH)).astype(np.float32)
    quantised = compress(original, int8=True, data=rows, rows=32, held_out=32).model
    for form in (once, twice, quantised, from_linked, tmp_path / "model.onnx"):
        check(original, form)
        check(form, once)
        with pytest.raises(nd.UserError, match="unrelated"):
            check(form, embedder(1))


def test_a_fine_tuned_model_is_unrelated_to_its_base():
    with pytest.raises(
        nd.UserError, match=r"by hf:a/b@1, .* by the model with SHA-256 .* mix them"
    ):
        check(embedder(source="hf:a/b@1"), embedder(bias=1e-3))


def test_two_exports_of_one_commit_may_be_mixed():
    check(embedder(source="hf:a/b@1"), embedder(bias=1e-7, source="hf:a/b@1"))


def test_a_column_from_a_release_is_not_refused_without_evidence():
    released = column_of(embedder(), model_lineage=None)
    check_related(released, column_of(embedder()), "")
    with pytest.warns(UserWarning, match="metadata does not show"):
        check_related(released, column_of(embedder(1)), "")


def test_the_command_reads_the_models_from_stored_tables(spark, cli, tmp_path):
    inputs = np.random.default_rng(0).normal(size=(5, WIDTH))
    rows = spark.createDataFrame(list(enumerate(inputs.tolist())), "id long, x array<float>")
    corpus, other, out = tmp_path / "corpus", tmp_path / "other", tmp_path / "out"
    nd.write_table(nd.predict(rows, embedder()), corpus, format="delta" if HAS_DELTA else None)
    nd.write_table(nd.predict(rows, embedder(bias=1e-3)), other)

    with pytest.raises(nd.UserError, match="unrelated"):
        nd.nearest(nd.read_table(spark, other), nd.read_table(spark, corpus), corpus_key="id")
    job = ["nearest", other, corpus, "--corpus-key", "id", "--out", out, "--k", "1"]
    assert "--mix-models" in cli(*job).err
    facts = cli(*job, "--mix-models", "--columns", "id", "--where", "id > 1", "--json").json
    assert (facts["rows"], facts["with_neighbours"]) == (3, 3)
    found = nd.read_table(spark, out).select("id", "neighbours.key").collect()
    assert {row.id: row.key for row in found} == {2: [2], 3: [3], 4: [4]}
    assert "--overwrite" in cli(*job, "--mix-models").err

    job = ["nearest", other, "--corpus-key", "id", "--measure", "l2", "--min-score", "-0.001"]
    assert cli(*job, "--columns", "x", "--out", out, "--overwrite").out.splitlines() == [
        f"Wrote 5 rows to {out}: x, neighbours",
        "Rows that have a neighbour: 0.",
    ]
    assert "--out and QUERIES are one table" in cli(*job, "--out", other, "--overwrite").err
