"""`ndspark loss`"""

import numpy as np
import onnx
import pytest
from scipy.special import log_softmax

from ndspark.ml.graph import op
from ndspark.ml.graph.running.runtime import make_session

X = np.array([[1, -2, 4], [0, 3, 1]], np.float32)
USER_LOSSES = """
import numpy as np
print("loading")

def cubed(y, guess, scale=1.0):
    return scale * np.mean(np.abs(guess - y) ** 3)

def branching(guess, y):
    return guess if guess.sum() > 0 else y
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(op.Neg("x").to_onnx({"x": X}), "model.onnx")
    (tmp_path / "own.py").write_text(USER_LOSSES)
    (tmp_path / "broken.py").write_text("def f(:")


def run(**feed):
    return make_session(onnx.load("out.onnx")).run(["loss"], feed)[0]


def test_a_built_in_loss_alone(cli):
    flags = "--set delta=2 --reduction sum --dtype float64 --rank 1 --weighted --out out.onnx"
    assert cli("loss", "huber", *flags.split()).code == 0
    actual = run(prediction=np.array([1.0, 5.0]), label=np.zeros(2), weight=np.array([2.0, 1.0]))
    assert actual == 2 * 0.5 + 2 * (5 - 1)


def test_alone_it_takes_any_number_of_classes(cli):
    assert cli("loss", "cross_entropy", "--label-dtype", "float32", "--out", "out.onnx").code == 0
    actual = run(prediction=X, label=np.eye(3, dtype=np.float32)[:2])
    assert actual == pytest.approx(-log_softmax(X, 1).diagonal().mean())


def test_a_built_in_loss_on_a_model(cli):
    arguments = ["loss", "cross-entropy", "--model", "model.onnx", "--out", "out.onnx"]
    assert cli(*arguments, "--json").json["files"] == ["out.onnx"]
    assert run(x=X, label=np.arange(2)) == pytest.approx(-log_softmax(-X, 1).diagonal().mean())
    assert "--overwrite" in cli(*arguments).err
    assert cli(*arguments, "--overwrite", "--reduction", "none").code == 0
    assert run(x=X, label=np.arange(2)).shape == (2,)


def test_a_function_in_a_file(cli):
    arguments = [
        "loss",
        "own.py:cubed",
        "--prediction",
        "guess",
        "--set",
        "scale=2",
        "--out",
        "out.onnx",
        "--overwrite",
    ]
    assert cli(*arguments, "--json").json
    assert run(guess=X, y=X + 2) == 16
    assert cli(*arguments, "--model", "model.onnx").code == 0
    assert run(x=X, y=3 - X) == 54


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hubber", "Did you mean 'huber'"),
        ("huber --set delt=1", "Did you mean 'delta'"),
        ("huber --set delta=big", "huber failed"),
        ("huber --set output=y --model model.onnx", "output is the job's own"),
        ("huber --reduction avg", "no reduction named"),
        ("huber --label-dtype text", "expected a dtype"),
        ("huber --model model.onnx --rank 3", "without --model"),
        ("huber --model model.onnx --output z", "no model output named 'z'"),
        ("own.py", "own.py:FUNCTION"),
        ("own.py:cube", "Did you mean 'cubed'"),
        ("own.py:cubed --weighted", "no parameter `weight`"),
        ("own.py:branching", "Python `if`"),
        ("broken.py:f", "SyntaxError"),
        ("absent.py:f", "not a local file"),
    ],
)
def test_mistakes(cli, tmp_path, arguments, message):
    outcome = cli("loss", *arguments.split(), "--out", "out.onnx")
    assert outcome.code == 2 and message in outcome.err
    assert not (tmp_path / "out.onnx").exists()
