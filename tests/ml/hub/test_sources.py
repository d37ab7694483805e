"""Names of models: files, folders, the hub and MLflow."""

import logging
import os
import traceback

import numpy as np
import onnx
import pytest
from huggingface_hub import constants

from ndspark import UserError, export
from ndspark.ml.hub import library_messages, origins
from ndspark.ml.hub.sources import resolve
from tests.ml.hub.server import REPO


@pytest.fixture
def model():
    return onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 20]> g (float[n] x) => (float[n] y) {y = Neg(x)}'
    )


WEIGHTS = np.arange(600, dtype=np.float32)  # onnx keeps a tensor apart only if it is over 1 kB.


def with_weights():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 20]> g (float[n] x) => (float[n] y) {y = Mul(x, w)}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    return model


def weights_of(model):
    return onnx.numpy_helper.to_array(model.graph.initializer[0])


def test_onnx_passes_through(model, tmp_path):
    onnx.save(model, tmp_path / "m.onnx")
    for source in (model, model.SerializeToString(), tmp_path / "m.onnx", "s3://bucket/m.onnx"):
        assert resolve(source) is source


def test_a_folders_revision_follows_its_weights_and_not_its_logs(tmp_path):
    def revision(name, content):
        (tmp_path / name).write_text(content)
        return origins.FolderOrigin(str(tmp_path)).revision

    assert revision("model.safetensors", "a") == revision("optimizer.pt", "b")
    assert revision("model.safetensors", "a") != revision("model.safetensors", "b")


def test_external_data_of_any_name_is_fetched_and_is_part_of_the_revision(hub, tmp_path):
    (tmp_path / "m/onnx").mkdir(parents=True)
    graph, data = tmp_path / "m/onnx/model.onnx", tmp_path / "m/onnx/weights.bin"
    onnx.save(with_weights(), graph, save_as_external_data=True, location=data.name)
    hub.push(
        {f"onnx/{file.name}": file.read_bytes() for file in (graph, data)} | {"config.json": b"{}"}
    )
    for source in (tmp_path / "m", f"hf:{REPO}"):
        np.testing.assert_array_equal(weights_of(export(source)), WEIGHTS)
    data.write_bytes((-WEIGHTS).tobytes())
    np.testing.assert_array_equal(weights_of(export(tmp_path / "m")), -WEIGHTS)


def test_an_endpoints_password_is_in_no_log_line_and_no_error(hub, monkeypatch, caplog):
    hub.stop()
    monkeypatch.setattr(constants, "ENDPOINT", hub.url.replace("//", "//user:dummy-password@"))
    caplog.set_level(logging.DEBUG)
    with pytest.raises(UserError, match=r"\*\*\*@127") as caught:
        resolve(f"hf:{REPO}")
    assert "dummy-password" not in "".join(traceback.format_exception(caught.value))

    error = OSError(
        "x" * 220 + " http://user:dummy-password@host/a?X-Amz-Signature=dummy-signature"
    )
    with library_messages.redacted_logs():
        logging.getLogger("client").warning("Retrying: %s", error, exc_info=error)
    assert "Retrying" in caplog.text
    assert "dummy" not in caplog.text + library_messages.first_line(error)


@pytest.mark.parametrize(
    ("name", "cause"), [("hf:a/b/c", "not a hub name"), ("someone/net", "write hf:someone/net")]
)
def test_a_mistaken_name_is_explained(name, cause):
    with pytest.raises(UserError, match=cause):
        resolve(name)


def test_an_export_is_cached_by_its_commit_and_outlasts_the_hub(hub, model):
    def push(operator, *tags):
        model.graph.node[0].op_type = operator
        files = {"config.json": b"{}", "model.onnx": model.SerializeToString()}
        return hub.push(files | {"own.py": b"", "pytorch_model.bin": b""}, *tags)

    first = push("Neg", "v1")
    old = resolve(f"hf:{REPO}")
    made = os.stat(old).st_mtime_ns
    push("Abs")
    new = resolve(f"hf:{REPO}")
    assert [onnx.load(path).graph.node[0].op_type for path in (old, new)] == ["Neg", "Abs"]
    assert resolve(f"hf:{REPO}@v1") == resolve(f"hf:{REPO}@{first}") == old
    assert os.stat(old).st_mtime_ns == made
    assert sorted(hub.sent) == ["config.json", "model.onnx", "model.onnx"]
    hub.stop()
    assert resolve(f"hf:{REPO}") == new


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("hf:org/absent", "the hub has no such model"),
        (f"hf:{REPO}@v9", "no branch, tag or commit named 'v9'"),
        (f"hf:{REPO}", "does not unpickle"),
        (f"hf:{REPO}@down", "cannot be reached"),
    ],
)
def test_what_the_hub_cannot_give_gets_one_line(hub, name, cause, cli, tmp_path):
    hub.push({"config.json": b'{"model_type": "bert"}', "pytorch_model.bin": b"", "own.py": b""})
    if name.endswith("down"):
        hub.stop()
    outcome = cli("export", name, "--out", tmp_path / "m.onnx")
    assert (outcome.code, outcome.err.count("\n")) == (2, 1), outcome.err
    assert cause in outcome.err
    assert set(hub.sent) <= {"config.json"}


def test_mlflow_gives_onnx_and_nothing_pickled(model, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    import mlflow
    import mlflow.onnx

    with mlflow.start_run() as run:
        for name, operator in (("first", "Neg"), ("second", "Abs")):
            model.graph.node[0].op_type = operator
            mlflow.onnx.log_model(model, name=name, registered_model_name="m", pip_requirements=[])
        mlflow.onnx.log_model(
            with_weights(), name="large", registered_model_name="large", pip_requirements=[]
        )
        mlflow.onnx.save_model(with_weights(), "saved", pip_requirements=[])
        mlflow.log_artifacts("saved", "copied")
        onnx.save(model, "bare.onnx")
        mlflow.log_artifact("bare.onnx")
        mlflow.log_dict({"flavors": {"sklearn": {"pickled_model": "m.pkl"}}}, "other/MLmodel")
    runs = f"runs:/{run.info.run_id}"
    expected = {"models:/m/1": "Neg", "models:/m/latest": "Abs"}
    expected |= {f"{runs}/first": "Neg", f"{runs}/bare.onnx": "Abs"}
    assert {uri: export(uri).graph.node[0].op_type for uri in expected} == expected
    for source in ("saved", "models:/large/1", f"{runs}/large", f"{runs}/copied/model.onnx"):
        np.testing.assert_array_equal(weights_of(export(source)), WEIGHTS)
    assert cli("inspect", "models:/m/2", "--json").json["operators"] == {"Abs": 1}
    with pytest.raises(UserError, match="holds no ONNX, only sklearn"):
        export(f"{runs}/other")
    with pytest.raises(UserError, match="cannot get models:/absent/1 from MLflow"):
        export("models:/absent/1")
