"""The judge on a feeder's batches, and its intervals."""

import pickle

import numpy as np
import onnx
import pytest
from scipy import stats
from scipy.special import log_softmax

from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.graph.running.runtime import make_session
from ndspark.ml.metrics import intervals
from ndspark.ml.metrics.local_evaluator import LocalEvaluator, drop_between
from ndspark.spark_ext.errors import UserError
from tests.ml.metrics import photos
from tests.ml.metrics.measuring import bound, drop, measured, observed, parsed


def judged(evaluator, model, cells, labels=None):
    feeder, session = Feeder(model, list(cells), strict=True), make_session(model)
    batches = feeder.batches(cells, 8)
    runs = (session.run(evaluator.outputs, batch.feeds) for batch in batches)
    results = [dict(zip(evaluator.outputs, run, strict=True)) for run in runs]
    return pickle.loads(pickle.dumps(evaluator.observe(feeder, batches, results, labels)))


def test_perplexity_leaves_padding_out_and_drops_in_percent():
    rng = np.random.default_rng(0)
    texts = [rng.integers(0, 9, rng.integers(1, 7)) for _ in range(30)]
    cells = {"input_ids": texts, "attention_mask": list(map(np.ones_like, texts))}
    seen, expected = [], []
    for table in rng.normal(size=(2, 9, 9)).astype("f4"):
        model = parsed("""(int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,9] y)
            { y = Gather(table, input_ids) }""")
        model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
        evaluator = pickle.loads(pickle.dumps(LocalEvaluator(model, "perplexity")))
        seen.append([judged(evaluator, model, cells)] * 2)
        losses = [-log_softmax(table, 1)[text[:-1], text[1:]] for text in texts]
        expected.append(np.exp(np.concatenate(losses).mean()))
    assert not evaluator.needs_label
    assert list(map(evaluator.value, seen)) == pytest.approx(expected, rel=1e-6)
    assert evaluator.drop(*seen).drop == pytest.approx(
        100 * (expected[1] / expected[0] - 1), abs=1e-3
    )


def test_the_default_metric_and_one_that_cannot_gate():
    model = parsed("(float[N,3] x) => (float[N,3] y) { y = Neg(x) }")
    evaluator = LocalEvaluator(model)
    seen = judged(evaluator, model, {"x": -np.eye(3, dtype="f4")}, np.array([0, 1, 1]))
    assert (evaluator.name, evaluator.points(evaluator.value([seen]))) == (
        "accuracy",
        pytest.approx(200 / 3),
    )
    with pytest.raises(UserError, match="cannot gate"):
        LocalEvaluator(model, "confusion")


def flipped(rows, lost, gained):
    baseline, candidate = np.ones((2, rows), int)
    candidate[:lost], baseline[rows - gained :] = 0, 0
    return drop("accuracy", baseline, candidate, np.ones(rows, int))


def test_accuracy_has_the_paired_error_and_no_change_is_no_certainty():
    found, each = flipped(2000, 70, 50), np.repeat([100, -100, 0], [70, 50, 1880])
    assert (found.drop, found.error) == pytest.approx((1, stats.sem(each)))
    assert found.low == pytest.approx(stats.ttest_1samp(each, 0).confidence_interval().low)
    exact = 100 * stats.binomtest(0, 200).proportion_ci().high
    assert flipped(200, 0, 0).high == pytest.approx(exact)
    assert flipped(5, 5, 0).low < 0 < flipped(12, 12, 0).low
    needed = LocalEvaluator.rows_needed(flipped(200, 0, 0), 1, 200)
    assert flipped(needed, 0, 0).high < 1 < flipped(int(0.9 * needed), 0, 0).high


def test_only_a_share_has_an_interval_that_ends_at_0():
    own, outputs = intervals.power_sums(np.tile([0.01, -0.01], 50))[0], {"y": np.zeros(1)}
    margin = stats.t.ppf(0.975, 99) * stats.sem(np.tile([1, -1], 50))
    for name, low in {"accuracy": 0, "pearson": 0.05 - margin, "r2": 0.05 - margin}.items():
        found = intervals.value_interval(bound(name, outputs), 0.05, own, 100)
        assert found == pytest.approx((low, 0.05 + margin))


def sample(name, rng, rows):
    """Return two models' outputs and the labels."""
    if name == "map":
        truths = photos.annotations(rng, rows)
        found = photos.detections(rng, truths)
        found["scores"] = [rng.random(len(row)) for row in found["scores"]]
        return (
            found,
            found | {"boxes": [row + rng.normal(size=row.shape) for row in found["boxes"]]},
            truths,
        )
    if name in ("spearman", "pearson", "r2"):
        labels = rng.normal(size=rows)
        first = labels + 0.6 * rng.normal(size=rows)
    else:
        labels = rng.integers(0, 3, rows)
        first = 1.5 * np.eye(3)[labels] + rng.normal(size=(rows, 3))
    return first, first + 0.5 * rng.normal(size=first.shape), labels


@pytest.mark.parametrize(
    "name", ["f1", "auc", "average_precision", "spearman", "pearson", "r2", "map"]
)
def test_the_standard_error_is_the_jackknifes(name):
    rows = 40
    *sides, labels = sample(name, np.random.default_rng(0), rows)
    sides = [side if isinstance(side, dict) else {"y": side} for side in sides]
    metric = bound(name, sides[0])
    each = [observed(metric, side, labels, rows) for side in sides]
    rests = [drop_between(metric, *(s[:i] + s[i + 1 :] for s in each)).drop for i in range(rows)]
    found = drop_between(metric, *each)
    assert found.drop == pytest.approx(
        100 * np.subtract(*(measured(name, s, labels) for s in sides))
    )
    assert found.error == pytest.approx(np.std(rests) * (rows - 1) ** 0.5, rel=0.15)


@pytest.mark.parametrize("name", ["accuracy", "f1", "auc", "spearman"])
def test_the_interval_covers_the_true_drop_95_times_in_100(name):
    rng = np.random.default_rng(1)
    true = drop(name, *sample(name, rng, 200_000)).drop
    trials = [drop(name, *sample(name, rng, 200)) for _ in range(300)]
    assert 0.92 <= np.mean([found.low <= true <= found.high for found in trials]) <= 0.985
