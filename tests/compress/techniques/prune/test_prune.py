"""Ranking units against least squares, and whole runs on models with planted redundancy."""

import numpy as np
import pytest

from ndspark.compress import compress
from ndspark.compress.analysis import sensitivity
from ndspark.compress.techniques.prune import ranking
from tests.compress import zoo
from tests.compress.zoo import build, normal


@pytest.mark.parametrize("width", [1, 3])
def test_each_loss_is_the_residual_of_least_squares_on_the_units_that_stay(width):
    x = np.float64(normal(500, 12 * width) @ normal(12 * width, 12 * width, seed=1))
    weight = np.float64(normal(5, 12 * width, seed=2))
    columns = np.random.default_rng(0).permutation(12 * width).reshape(12, width)
    sizes = [11, 9, 5, 2, 0]
    order, losses = ranking.rank_units([ranking.BrainSurgeon(weight, x.T @ x, columns)], 12, sizes)

    def residual(units):
        kept, y = x[:, columns[units].ravel()], x @ weight.T
        return ((y - kept @ np.linalg.lstsq(kept, y)[0]) ** 2).sum()

    assert sorted(order) == list(range(12))
    np.testing.assert_allclose(losses, [residual(order[12 - size :]) for size in sizes], rtol=1e-7)
    assert order[0] == min(range(12), key=lambda unit: residual(np.delete(np.arange(12), unit)))


def error(result, model, feeds):
    return zoo.relative_error(zoo.run(result.model, feeds)[0], zoo.run(model, feeds)[0])


def doubled():
    """Every neuron has a twin that is twice as large, so half of them can go at no loss."""
    up, bias = normal(16, 24), normal(24, seed=1)
    return build(
        """g (float[N, 16] x) => (float[N, 16] y) {
            up = Gemm(x, w1, b1) a = Relu(up) y = Gemm(a, w2, b2) }""",
        w1=np.hstack([up, 2 * up]),
        b1=np.hstack([bias, 2 * bias]),
        w2=normal(48, 16, seed=2),
        b2=(16,),
    )


def test_twins_are_cut_and_the_reader_makes_up_for_them():
    result = compress(doubled(), keep=0.51, data=normal(3000, 16), methods=["prune"])
    assert zoo.stored(result.model)["w1"].shape == (16, 24)
    assert error(result, doubled(), {"x": normal(200, 16, seed=9)}) < 0.01
    assert result.report["sites"][0]["choice"] == "24 of 48 neurons"
    assert zoo.layers(result)["y"]["parameters_after"] == 24 * 16


def test_one_allocation_prunes_where_that_is_free_and_factorises_where_that_is():
    model = doubled()
    more = build(
        "g (float[N, 16] y) => (float[N, 64] z) { z = MatMul(y, w3) }",
        w3=normal(16, 2, seed=3) @ normal(2, 64, seed=4),
    ).graph
    model.graph.node.extend(more.node)
    model.graph.initializer.extend(more.initializer)
    model.graph.output.extend(more.output)
    errors = {}
    for name, methods in (("both", None), ("prune", ["prune"]), ("factorise", ["factorise"])):
        result = zoo.even_if_failed(model, keep=0.42, data=normal(3000, 16), methods=methods)
        feeds = {"x": normal(200, 16, seed=9)}
        pairs = zip(zoo.run(result.model, feeds), zoo.run(model, feeds), strict=True)
        errors[name] = max(zoo.relative_error(*pair) for pair in pairs)
    assert errors["both"] < 0.01 < 0.1 < min(errors["prune"], errors["factorise"])


def test_a_branch_that_adds_nearly_a_constant_goes_and_its_mean_stays():
    model = build(
        """g (float[N, 16] x) => (float[N, 16] y) {
            up = Gemm(x, w1, b1) a = Relu(up) down = Gemm(a, w2, b2) y = Add(x, down) }""",
        w1=1e-4 * normal(16, 32),
        b1=1 + np.abs(normal(32)),
        w2=normal(32, 16, seed=1),
        b2=(16,),
    )
    result = compress(model, keep=0.02, data=normal(600, 16))
    assert [node.op_type for node in result.model.graph.node] == ["Add"]
    assert error(result, model, {"x": normal(50, 16, seed=3)}) < 1e-3


def test_channels_tied_by_a_residual_sum_are_cut_together():
    x = normal(400, 3, 8, 8)
    result = compress(zoo.resnet(), keep=0.35, data=x, methods=["prune"])
    stored = zoo.stored(result.model)
    assert stored["w0"].shape[0] == stored["w2"].shape[0] == stored["w3"].shape[1] < 16
    assert error(result, zoo.resnet(), {"x": normal(50, 3, 9, 7, seed=1)}) < 0.1


def test_a_skipped_layer_keeps_its_units_and_the_report_says_why():
    model = zoo.mlp()
    result = compress(model, keep=0.8, data=normal(600, 32), methods=["prune"], skip=["one"])
    for name in ("w1", "b1"):
        np.testing.assert_array_equal(zoo.stored(result.model)[name], zoo.stored(model)[name])
    assert any("it was skipped" in entry["reason"] for entry in result.report["left"])


def test_losses_from_gradients_are_near_those_from_runs(monkeypatch):
    def losses():
        report = compress(zoo.mlp(), keep=0.5, data=normal(3000, 32), score="squared").report
        points = [point for site in report["sites"] for point in site["sensitivity"]]
        middling = [point["loss"] for point in points if 0.05 < point["share"] < 0.3]
        return report["losses"], np.array(middling)

    first_source, from_runs = losses()
    monkeypatch.setattr(sensitivity, "_MAX_RUN_MACS", 0)
    second_source, from_gradients = losses()
    assert (first_source, second_source) == ("runs", "gradients")
    assert np.abs(np.log(from_gradients / from_runs)).mean() < np.log(2)
