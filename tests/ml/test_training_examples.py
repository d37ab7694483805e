"""The three training examples, on a small table that is sorted by label."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from tests.ml.data.tables import write

ROOT = Path(__file__).parents[2]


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


def test_two_processes_train_together(table):
    command = [sys.executable, ROOT / "examples" / "train_ddp.py", table, "--epochs", "6"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    right, rows = map(int, re.search(r"(\d+) of (\d+) training rows", result.stdout).groups())
    assert rows == 641 and right > 0.55 * rows
