"""The merge job, and models whose tensors are in external files."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

from ndspark.ml.graph import merge
from ndspark.ml.graph.model import loading, weights
from ndspark.ml.graph.running import runtime
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

X = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(3, 32, 32)).astype(np.float32) / 6
HEAD = '<ir_version: 8, opset_import: ["": 17]>'


def layer(folder, index):
    """Save `y = x @ W[index]`. Every layer's data file has the same name."""
    text = "g (float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }"
    model = onnx.parser.parse_model(HEAD + text)
    model.graph.initializer.append(numpy_helper.from_array(W[index], "w"))
    (folder / str(index)).mkdir()
    path = folder / str(index) / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="data")
    return path


def check(model, expected):
    session = ort.InferenceSession(model) if isinstance(model, str) else runtime.make_session(model)
    np.testing.assert_allclose(session.run(["y"], {"x": X})[0], expected, atol=1e-5)


def test_a_chain_of_files_becomes_one_file(cli, tmp_path):
    paths, out = [layer(tmp_path, index) for index in range(3)], tmp_path / "new" / "all.onnx"
    facts = cli("merge", *paths, "--match", "y=x", "--out", out, "--json").json
    assert (facts["files"], facts["parameters"]) == ([str(out)], W.size)
    check(str(out), X @ W[0] @ W[1] @ W[2])
    kept = cli("merge", paths[0], paths[0], "--keep-output", "y", "--out", out, "--overwrite")
    assert kept.out.count("output ") == 2
    for flags, message in [
        ([*paths], "--overwrite"),
        ([*paths, "--overwrite", "--match", "y=z"], "--match y=z fits no step"),
        ([*paths[:2], "--overwrite", "--match", "y=z"], "model.onnx named 'z'"),
        ([paths[0], "--overwrite"], "two or more"),
        ([paths[0], paths[1].with_name("data"), "--overwrite"], "not an ONNX model"),
    ]:
        outcome = cli("merge", *flags, "--out", out)
        assert outcome.code == 2
        assert message in outcome.err
    check(str(out), X @ W[0] @ W[0])


def test_past_the_limit_a_model_is_replaced_whole_or_not_at_all(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "ONE_FILE_BYTES", 5000)
    first, second, third = (layer(tmp_path, index) for index in range(3))
    out = tmp_path / "out" / "all.onnx"
    assert cli("merge", first, second, "--out", out, "--json").json["files"][1] == f"{out}.data"
    written = cli("merge", out, third, "--out", out, "--overwrite", "--json").json["files"]
    third.with_name("data").write_bytes(b"short")
    assert "cut short" in cli("merge", out, third, "--out", out, "--overwrite").err
    assert sorted(map(str, out.parent.iterdir())) == written
    check(str(out), X @ W[0] @ W[1] @ W[2])
    check(loading.load_model(out), X @ W[0] @ W[1] @ W[2])


def test_external_data_on_s3(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "ONE_FILE_BYTES", 5000)
    uri = f"{s3.uri()}/all.onnx"
    loading.save_model(merge(layer(tmp_path, 0), layer(tmp_path, 1)), uri)
    assert files.exists(f"{uri}.data")
    check(merge(uri, layer(tmp_path, 2)), X @ W[0] @ W[1] @ W[2])


def test_external_data_must_be_loaded_and_beside_its_model(tmp_path):
    path = layer(tmp_path, 0)
    model = onnx.load(path, load_external_data=False)
    with pytest.raises(UserError, match="Pass the model's path"):
        merge(model, model)
    (tmp_path / "cache").mkdir()
    for name in ("model.onnx", "data"):
        (tmp_path / "cache" / name).symlink_to(path.with_name(name))
    check(loading.load_model(tmp_path / "cache" / "model.onnx"), X @ W[0])
    for location in ("../0/data", "data"):
        model.graph.initializer[0].external_data[0].value = location
        (tmp_path / "cache" / "other.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(UserError, match="outside its folder"):
            loading.load_model(tmp_path / "cache" / "other.onnx")


def test_inspect_overwrites_only_an_out_file(cli, tmp_path):
    outcome = cli("inspect", layer(tmp_path, 0), "--overwrite")
    assert outcome.code == 2 and "applies to --out" in outcome.err
