"""Estimates and refits where a row is worth few samples, or where a gradient misleads."""

import numpy as np
import pytest

from ndspark.compress.analysis import influence_pass, sensitivity
from ndspark.compress.analysis.influence import PositionWeighting
from ndspark.compress.analysis.moments import Moments, join_halves
from ndspark.compress.analysis.moments_collector import MomentsCollector
from ndspark.compress.analysis.shrinkage import unseen_shares
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layer_scales import fold_layer_scales
from ndspark.compress.graph.prepare import prepare
from ndspark.compress.stages import analyse
from tests.compress import zoo
from tests.compress.zoo import build, normal


@pytest.fixture
def spy(monkeypatch):
    """Give a function that records what a module's function returns. No candidate runs whole."""
    monkeypatch.setattr(sensitivity, "_MAX_RUN_MACS", 0)

    def spy(module, name):
        function, results = getattr(module, name), []

        def recording(*arguments, **keywords):
            results.append(function(*arguments, **keywords))
            return results[-1]

        monkeypatch.setattr(module, name, recording)
        return results

    return spy


def test_a_cut_of_saturated_attention_is_priced_at_what_it_really_loses(spy, monkeypatch):
    """Each token attends only to itself, so the softmax has no slope until the queries are cut."""
    identity = np.eye(16, dtype="f4")
    model = build(
        """g (float[N, 12, 16] x) => (float[N, 12, 16] y) {
            queries = MatMul(x, wq) keys = Transpose<perm=[0, 2, 1]>(x)
            logits = MatMul(queries, keys) shares = Softmax(logits) mixed = MatMul(shares, x)
            y = MatMul(mixed, wo) }""",
        wq=8 * identity,
        wo=identity,
    )
    x = normal(300, 12, 16)
    x *= 4 / np.linalg.norm(x, axis=-1, keepdims=True)
    measured = spy(sensitivity, "measure_curves")

    def estimate_of_rank_two():
        options = {"methods": ["factorise"], "force": {"queries": 0.25}, "only": ["queries"]}
        result = zoo.even_if_failed(model, keep=0.99, data=x, **options)
        (curve,) = measured[-1][0].values()
        return curve.losses["svd", (2,)], result.model

    estimate, cut = estimate_of_rank_two()
    real = zoo.relative_error(zoo.run(cut, {"x": x})[0], zoo.run(model, {"x": x})[0]) ** 2
    assert estimate == pytest.approx(real, rel=0.2)
    monkeypatch.setattr(analyse, "find_attention_paths", lambda *_: {})
    assert estimate_of_rank_two()[0] < real / 100


def test_no_direction_looks_free_when_the_gradient_lies_on_one_token_of_few_rows(spy):
    """All 128 directions matter alike, and 32 rows reach only a quarter of them."""
    model = build(
        """g (float[N, 100, 16] x) => (float[N, 128] y) <int64 zero = {0}> {
            h = MatMul(x, w) totals = ReduceMean<axes=[1]>(h) scaled = Mul(totals, tiny)
            both = Add(h, scaled) y = Gather<axis=1>(both, zero) }""",
        w=(16, 128),
        tiny=np.array(1e-4, "f4"),
    )
    measured = spy(influence_pass, "measure_influences")
    zoo.even_if_failed(model, keep=0.8, data=normal(72, 100, 16), rows=64, methods=["factorise"])
    (influence,) = measured[0].values()
    assert np.linalg.eigvalsh(influence.matrix[0]).min() > 0.7


def test_halves_that_agree_on_a_low_rank_leave_nothing_unseen():
    directions = normal(3, 40)
    first, second = (normal(20, 3, seed=seed) @ directions for seed in (1, 2))
    assert unseen_shares((first.T @ first)[None], (second.T @ second)[None]) < 0.01


def refitted_change(true_change, noise):
    """Refit on 48 rows of 50 nearly equal positions, whose noise is the same within a row."""
    halves = []
    for seed in (1, 2):
        patches = np.repeat(normal(24, 32, seed=seed), 50, axis=0)
        patches += 0.3 * normal(1200, 32, seed=seed + 2)
        drifts = patches @ true_change.T + noise * np.repeat(normal(24, 8, seed=seed + 4), 50, 0)
        halves.append(Moments.from_patches(patches[None], drifts[None], np.ones(1200, "f4")))
    weight = normal(1, 8, 32, seed=7)
    return (join_halves(*halves).refit_weight(weight, centred=True)[0] - weight)[0]


def test_a_refit_keeps_the_original_weight_where_rows_show_only_noise():
    # Least squares on these rows would add an error that is half as large as the noise, or more.
    assert (refitted_change(np.zeros((8, 32), "f4"), noise=1) ** 2).sum() / 8 < 0.05


def test_a_refit_still_learns_a_drift_that_other_rows_confirm():
    change = normal(8, 32, seed=8)
    assert zoo.relative_error(refitted_change(change, noise=0), change) < 0.03


def test_a_heavy_first_token_is_taken_from_every_row_and_not_memorised():
    network = prepare(
        build("g (float[N, T, 64] x) => (float[N, T, 8] y) { y = MatMul(x, w) }", w=(64, 8))
    )
    x = np.ones((8, 101, 64), "f4")
    x[:, 0] = normal(8, 64)
    weighting = PositionWeighting(first_token=100)
    collector = MomentsCollector(network, find_layers(network)[0], 2, [0], weighting)
    collector.add({"x": x}, np.ones(8, bool))
    moments = collector.result()
    np.testing.assert_allclose(moments.mean[0], (x[:, 0].mean(axis=0) + 1) / 2, atol=1e-6)
    moments.count = 10**6  # However many other positions there are, the rows are still eight.
    assert np.linalg.eigvalsh(moments.covariance(centred=True)[0]).min() > 0.02


@pytest.mark.parametrize(
    ("layer", "weight", "scale", "folds"),
    [
        ("p = MatMul(x, w) h = Add(p, b)", (8, 8), (8,), True),
        ("h = Conv(x, w, b)", (8, 8, 1), (1, 8, 1), True),
        ("p = MatMul(x, w) h = Add(p, b)", (8, 8), (8, 1), False),  # It scales tokens.
        ("p = MatMul(x, w) q = Add(p, b) h = Add(q, x)", (8, 8), (8,), False),
    ],
)
def test_a_layer_scale_is_folded_so_that_a_refit_reaches_the_sum(layer, weight, scale, folds):
    model = build(
        f"""g (float[N, 8, 8] x) => (float[N, 8, 8] y) {{
            {layer} scaled = Mul(gamma, h) y = Add(x, scaled) }}""",
        w=normal(*weight),
        b=(8,),
        gamma=normal(*scale, seed=1),
    )
    network = fold_layer_scales(prepare(model))
    assert (find_layers(network)[0].refit_target == "y") == folds
    feeds = {"x": normal(2, 8, 8, seed=2)}
    np.testing.assert_allclose(zoo.run(network.to_model(), feeds), zoo.run(model, feeds), atol=1e-5)
