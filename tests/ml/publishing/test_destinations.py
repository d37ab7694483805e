"""Where models are saved: files, folders and MLflow's registry, from Python and from the jobs."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer

import ndspark as nd
from ndspark.compress import CompressionFailed, compress, pipeline
from ndspark.compress.result import ResultWarning
from ndspark.ml.hub.card import Card
from ndspark.ml.publishing import sentence_folder
from tests.compress import zoo
from tests.compress.test_failures import full_rank
from tests.ml.feeding import models

SENTENCES = "sentence-transformers"


def unary(operator):
    return models.parsed(f"(float[N,2] x) => (float[N,2] y) {{ y = {operator}(x) }}")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_each_form_of_an_mlflow_uri_is_read_back(mlflow, cli):
    onnx.save(unary("Neg"), "first.onnx")
    printed = cli("export", "first.onnx", "--out", "models:/m").out
    assert printed.startswith("Registered models:/m/1 in sqlite:///")
    with mlflow.start_run() as run:
        assert nd.save(unary("Abs"), "models:/m") == "models:/m/2"
        assert mlflow.active_run() is run
    client = mlflow.MlflowClient()
    client.set_registered_model_alias("m", "champion", "1")
    latest = client.get_model_version("m", "2")
    assert latest.run_id == run.info.run_id

    folder = Path(nd.save(unary("Exp"), "folder", format="mlflow"))
    description = folder / "MLmodel"
    description.write_text(description.read_text().replace("ndspark.ml.publishing", "absent"))
    expected = {"models:/m/1": "Neg", "models:/m@champion": "Neg", folder: "Exp"}
    for uri in ("models:/m", "models:/m/latest", f"runs:/{latest.run_id}/model", latest.source):
        expected[uri] = "Abs"
    assert {uri: nd.export(uri).graph.node[0].op_type for uri in expected} == expected
    assert mlflow.onnx.load_model("models:/m/1").graph.node[0].op_type == "Neg"

    nd.save(unary("Relu"), "models:/m")  # The cache must not hide a new version.
    assert cli("inspect", "models:/m", "--json").json["operators"] == {"Relu": 1}


def test_compress_logs_each_report_and_registers_no_failure(mlflow, cli):
    onnx.save(full_rank(), "full.onnx")
    outcome = cli(
        "compress", "full.onnx", "--keep", "0.07,0.95", "--out", "models:/small", "--json"
    )
    assert outcome.code == 3
    failed, passed = json.loads(outcome.out)["results"]
    assert [model.name for model in mlflow.search_registered_models()] == ["small-0.95"]
    assert passed["out"] == "models:/small-0.95/1"
    for report in (failed, passed):
        assert zoo.parameters(nd.export(report["out"])) == report["after"]["parameters"]
        run_id = mlflow.models.Model.load(report.pop("out")).run_id
        metrics = mlflow.get_run(run_id).data.metrics
        assert metrics["parameters"] == report["after"]["parameters"]
        assert metrics["original_bytes"] == Path("full.onnx").stat().st_size
        assert mlflow.artifacts.load_dict(f"runs:/{run_id}/report.json") == report
        assert "<html" in mlflow.artifacts.load_text(f"runs:/{run_id}/report.html")

    with pytest.raises(CompressionFailed) as failure:
        compress(full_rank(), keep=0.07)
    with pytest.warns(ResultWarning, match="not registered"):
        failure.value.results[0].save("models:/small-0.95")
    assert len(mlflow.search_model_versions()) == 1


def test_a_result_is_kept_if_the_registry_fails_after_the_job(mlflow, cli, monkeypatch):
    def run_and_break(*arguments, run=pipeline.run):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "gone://")
        return run(*arguments)

    monkeypatch.setattr(pipeline, "run", run_and_break)
    onnx.save(zoo.mlp(), "model.onnx")
    Path("compressed-1.onnx").write_text("the user's")
    job = ["--keep", "0.9", "--out", "models:/small", "--report", "report.json"]
    outcome = cli("compress", "model.onnx", *job)
    assert outcome.code == 2 and "export compressed-2.onnx --out models:/small" in outcome.err
    report = json.loads(Path("report.json").read_text())
    assert zoo.parameters(onnx.load("compressed-2.onnx")) == report["after"]["parameters"]
    assert Path("compressed-1.onnx").read_text() == "the user's"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--out models:/m", "cannot register models:/m: "),
        ("--out models:/m/3", "no version and no alias"),
        ("--out models:/m --format onnx", "only the format mlflow"),
        ("--out runs:/1/m", "Name a file, a folder or models:/NAME"),
        ("--out m --format mlfow", "Did you mean 'mlflow'"),
        ("--out .", "choose --format"),
        ("--out m.onnx --format mlflow", "is a folder"),
        ("--out m --format mlflow --report m/report.html", "inside --out"),
        (f"--out m --format {SENTENCES}", "is for text embedders"),
        ("--out . --format mlflow --overwrite", "files that ndspark did not write"),
    ],
)
def test_a_destination_is_refused_before_the_job(flags, cause, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:1")  # Nothing listens there.
    monkeypatch.delattr(pipeline, "run")
    onnx.save(zoo.mlp(), "model.onnx")
    outcome = cli("compress", "model.onnx", "--keep", "0.5", *flags.split())
    assert outcome.code == 2 and cause in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize("flags", ["--out models:/m", "--out m --format mlflow"])
def test_a_missing_extra_is_named(flags, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    outcome = cli("export", "model.onnx", *flags.split())
    assert outcome.code == 2 and "pip install '.[mlflow]'" in outcome.err


def test_a_folder_is_replaced_whole_and_only_if_it_is_ours(tmp_path, monkeypatch):
    model, folder = models.text("embed"), tmp_path / "folder"
    folder.mkdir()
    nd.save(model, folder, format="mlflow")
    before = contents(tmp_path)
    with pytest.raises(nd.UserError, match="Pass --overwrite"):
        nd.save(model, folder, format=SENTENCES)
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.setattr(sentence_folder, "json", None)  # It fails once the graphs are written.
        nd.save(model, folder, format=SENTENCES, overwrite=True)
    assert contents(tmp_path) == before

    nd.save(model, folder, format=SENTENCES, overwrite=True)
    assert (folder / "modules.json").exists() and not (folder / "MLmodel").exists()
    (folder / "README.md").write_text("the user's")
    with pytest.raises(nd.UserError, match=r"did not write, such as README\.md"):
        nd.save(model, folder, format=SENTENCES, overwrite=True)


@pytest.mark.parametrize("format", ["mlflow", SENTENCES])
def test_a_folder_in_a_store(format, s3):
    model, folder = models.text("embed"), s3.uri()
    assert nd.save(model, folder, format=format) == folder
    found = nd.load(folder)("w1 w2")["embedding"][0]
    np.testing.assert_allclose(found, models.TABLE[[1, 3, 4]].mean(axis=0), atol=1e-6)
    with pytest.raises(nd.UserError, match="cannot replace a folder"):
        nd.save(model, folder, format=format, overwrite=True)


def test_an_older_file_gets_a_tokeniser_that_cuts_and_pads(tmp_path, cli):
    def lengths(model):
        tokenizer = Tokenizer.from_str(Card.of(model).text.tokenizer)
        return list(map(len, tokenizer.encode_batch(["w1 " * 50, "w1"])))

    old = models.text("embed")
    onnx.save(old, tmp_path / "old.onnx")
    assert cli("export", tmp_path / "old.onnx", "--out", tmp_path / "new.onnx").code == 0
    for renewed in (onnx.load(tmp_path / "new.onnx"), nd.export(old), compress(old, keep=1).model):
        assert lengths(renewed) == [models.LIMIT] * 2
    assert lengths(old) == [51, 2]
    card = Card.of(old)
    for change in ({"never_pad": True}, {"pads": {"input_ids": 0}}):  # Padding would change these.
        replace(card, text=replace(card.text, **change)).write(old)
        assert lengths(nd.export(old)) == [models.LIMIT, 2]


def test_export_names_the_classes(tmp_path, cli):
    onnx.save(unary("Neg"), tmp_path / "bare.onnx")
    flags = ["--classes", "cat, dog", "--format", "mlflow", "--out", tmp_path / "model"]
    assert cli("export", tmp_path / "bare.onnx", *flags).code == 0
    assert nd.load(tmp_path / "model")([[0, 1], [1, 0]])["prediction"].tolist() == ["cat", "dog"]


def test_compress_is_given_the_prefix(tmp_path, cli):
    onnx.save(models.text("embed"), tmp_path / "model.onnx")
    flags = ["--keep", "0.5", "--prefix", "w1 ", "--out", tmp_path / "small.onnx"]
    outcome = cli("compress", tmp_path / "model.onnx", *flags)
    assert outcome.code == 2 and "prefix" in outcome.err and "needs" in outcome.err
