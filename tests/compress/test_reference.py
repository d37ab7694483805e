"""Every figure is against the user's own file, whatever preparing the model does to it."""

import functools

import numpy as np
import pytest

from ndspark.compress import compress
from ndspark.compress.graph.editor import apply_edits, set_constants
from ndspark.compress.stages import load
from ndspark.spark_ext.errors import UserError
from tests.compress import zoo

X = zoo.normal(300, 32)
MODEL = zoo.build(
    "g (float[N, 32] x) => (float[N, 16] y) { h = MatMul(x, a) y = MatMul(h, b) }",
    a=zoo.normal(32, 4) @ zoo.normal(4, 24, seed=1),
    b=(24, 16),
)


def prepare_wrongly(monkeypatch, factor):
    prepare = load.prepare

    def faulty(*arguments):
        network = prepare(*arguments)
        scaled = {"b": network.array("b") * np.float32(factor)}
        return apply_edits(network, functools.partial(set_constants, scaled))

    monkeypatch.setattr(load, "prepare", faulty)


def test_a_slight_fault_in_preparing_shows_in_the_report(monkeypatch):
    prepare_wrongly(monkeypatch, 1.03)

    def size(model):
        return float(np.abs(zoo.run(model, {"x": X})[0]).mean())

    report = compress(MODEL, keep=0.8, data=X).report
    assert report["after"]["relative_error"] == pytest.approx(0.03, abs=1e-3)
    report = compress(MODEL, keep=0.8, eval_func=size).report
    assert report["before"]["eval_func"] == size(MODEL)


def test_a_working_model_that_differs_is_refused_before_the_long_work(monkeypatch):
    prepare_wrongly(monkeypatch, 2.33)
    with pytest.raises(UserError, match=r"changed its output 'y' by 133%"):
        compress(MODEL, keep=0.8, data=X)
