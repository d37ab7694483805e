"""The training examples, on a small table that is sorted by label, and trainers of two ranks."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import PIL.Image
import pytest

from tests.ml.data.tables import write
from tests.ml.hub.checkpoints import timm_model

ROOT = Path(__file__).parents[2]
ROWS = 101


@pytest.fixture(scope="module")
def sample():
    with np.load(ROOT / "jobs" / "demo" / "fashion_sample.npz") as arrays:
        return arrays["image"], arrays["label"]


@pytest.fixture(scope="module")
def table(sample, tmp_path_factory):
    images, labels = sample
    rows = np.argsort(labels[:641])  # split in two, 641 rows would give one rank an extra batch
    columns = {"image": images[rows], "label": labels[rows]}
    return str(write(tmp_path_factory.mktemp("fashion") / "t", columns, row_group_size=50))


@pytest.mark.parametrize("name", ["train_torch.py", "train_keras.py"])
def test_the_exported_model_has_learnt(name, sample, table, tmp_path):
    out = str(tmp_path / "model.onnx")
    runpy.run_path(str(ROOT / "examples" / name))["main"]([table, out, "--epochs", "6"])
    images, labels = (array[641:] for array in sample)
    (logits,) = onnxruntime.InferenceSession(out).run(None, {"image": images})
    assert (logits.argmax(1) == labels).mean() > 0.55


def test_the_whole_way_from_folders_to_a_gated_model(spark, cli, tmp_path, capsys):
    colours = {"bus": (220, 40, 40), "lake": (40, 40, 220), "train": (40, 220, 40)}
    random = np.random.default_rng(0)
    for split, count in {"train": 100, "test": 20}.items():
        for name, colour in colours.items():
            (folder := tmp_path / "photos" / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = colour + random.integers(-30, 30, (20, 24, 3))
                PIL.Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    timm_model(tmp_path / "start", ["another", "task"])
    out = tmp_path / "out"
    options = f"--model local-dir:{tmp_path}/start --size 32 --batch-size 8 --learning-rate 0.01"
    main = runpy.run_path(str(ROOT / "examples" / "fine_tune.py"))["main"]
    # The script's command runs in this process, since a JVM of its own would take long to start.
    main.__globals__["subprocess"] = SimpleNamespace(run=lambda command, check: cli(*command[3:]))
    main([str(tmp_path / "photos"), str(out), *options.split(), "--keep=0.8", "--max-drop=10"])

    gate = json.loads((out / "gate.json").read_text())
    assert gate["passed"] and gate["rows"] == 60
    assert gate["metrics"]["accuracy"]["candidate"] > 0.9
    assert (out / "small.onnx").stat().st_size < (out / "full.onnx").stat().st_size / 2
    assert re.search(r"test/(\w+)/\d+\.png\n.*\n0 +\1 ", capsys.readouterr().out)


def test_two_processes_train_together(table):
    command = [sys.executable, ROOT / "examples" / "train_ddp.py", table, "--epochs", "6"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    right, rows = map(int, re.search(r"(\d+) of (\d+) training rows", result.stdout).groups())
    assert rows == 641 and right > 0.55 * rows


def launch(folder, count, *command):
    launcher = [sys.executable, ROOT / "tests/ml/ranks/launch.py", str(count)]
    result = subprocess.run(
        ["unshare", "-rnup", "--kill-child", "--mount-proc", *launcher, *command],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def pair(script, fashion, folder):
    """Return what two ranks printed, and for each way of loading, each rank's ids by epoch."""
    ids = write(folder / "t", {"id": range(ROWS), "tokens": [[7] * (n % 3) for n in range(ROWS)]})
    said = launch(folder, 2, ROOT / "tests/ml/ranks" / script, ROOT / "examples", fashion, ids)
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(2))
    return said, {
        name: {e: (first[name][e], second[name][e]) for e in first[name]} for name in first
    }


def result_of(said, example):
    found = re.search(rf"example {example}\n.*?accuracy[\w ]*: ([\d.]+)(, of (\d+))?", said, re.S)
    return float(found[1]), found[3] and int(found[3])


@pytest.fixture(scope="module")
def with_torch(table, tmp_path_factory):
    return pair("with_torch.py", table, tmp_path_factory.mktemp("torch"))


@pytest.fixture(scope="module")
def with_tf(table, tmp_path_factory):
    return pair("with_tf.py", table, tmp_path_factory.mktemp("tf"))


@pytest.mark.parametrize(
    ("way", "fillers"),
    [
        ("rows", 1),  # Accelerate repeats rows to give all processes the same last batch size
        ("batches", 1),
        ("rows in workers", 1),
        ("batches in workers", 1),
        ("ranks given", 1),
        ("not dispatched", 7),
        ("not prepared", 0),
        ("Trainer", 1),
    ],
)
def test_two_processes_of_accelerate_see_every_row(with_torch, way, fillers):
    first, second = (a + b for a, b in with_torch[1][way].values())
    assert set(first) == set(second) == set(range(ROWS)) and first != second
    assert len(first) == len(second) == ROWS + fillers


def test_trainer_resumes_in_the_middle_of_an_epoch(with_torch):
    whole, (rest,) = with_torch[1]["Trainer"]["1"], with_torch[1]["Trainer, resumed"].values()
    assert rest == tuple(ids[3 * 6 :] for ids in whole)


def test_accelerate_is_given_no_list_of_rows_to_cut(with_torch):
    assert "column 'tokens' is a list of rows" in with_torch[0]


def test_two_processes_of_lightning_see_all_but_the_remainder(with_torch):
    first, second = (a + b for a, b in with_torch[1]["Lightning"].values())
    assert len(first) == len(set(first)) == len(set(second)) == ROWS - 1 and first != second


def test_two_processes_evaluate_every_row_once(with_torch):
    for first, second in with_torch[1]["Lightning, validating"].values():
        assert sorted(first + second) == list(range(ROWS))
    for first, second in with_torch[1]["Trainer.predict"].values():
        assert first == second == list(range(ROWS))


def test_a_rank_with_another_seed_is_refused(with_torch):
    accepted, refused = sorted(with_torch[1]["seeds"]["by rank"])
    assert accepted == "accepted" and "Give all ranks the same seed" in refused


@pytest.mark.parametrize(
    ("example", "rows"), [("accelerate", 641), ("transformers", 641), ("lightning", None)]
)
def test_the_trainers_examples_learn(with_torch, example, rows):
    accuracy, counted = result_of(with_torch[0], example)
    assert accuracy > 0.55 and counted == rows


def test_two_workers_of_tensorflow_see_every_row_once(with_tf):
    said, ways = with_tf
    for way, epochs in ways.items():
        first, second = (a + b for a, b in epochs.values())
        assert sorted(first) == sorted(second) == list(range(ROWS)) and first != second, way
    accuracy, rows = result_of(said, "tf_distribute")
    assert len(ways) == 4 and accuracy > 0.55 and rows == 640


def test_sparks_distributor_trains_with_two_processes(table, tmp_path):
    said = launch(tmp_path, 1, ROOT / "examples/train_on_spark.py", table)
    accuracy, rows = re.search(r"last epoch: ([\d.]+), of (\d+) rows", said).groups()
    assert float(accuracy) > 0.55 and rows == "640"
