"""The estimates of a loss without labels, against the true loss where the labels are known."""

import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax
from sklearn.metrics import r2_score

from ndspark.compress.evaluate.measures.classes import (
    ChangedAnswers,
    ClassRegret,
    LabelRegret,
    PerplexityRise,
)
from ndspark.compress.evaluate.measures.objects import ObjectRegret, UnmatchedEntries
from ndspark.compress.evaluate.measures.values import UnexplainedVariance
from ndspark.compress.evaluate.output_losses import as_arrays
from ndspark.ml.feeding.feeder import Batch
from tests.compress.zoo import normal


def points(measure, before, after, mask=None):
    if not isinstance(before, dict):
        before, after = {"y": before}, {"y": after}
    rows = len(next(iter(before.values())))
    batch = Batch({}, np.ones(rows, bool) if mask is None else mask, np.arange(rows))
    if hasattr(measure, "fitted"):
        measure = measure.fitted([(before, batch)])
    return measure.loss(measure.observe(before, after, batch)).points


def drawn_classes(logits):
    """Draw labels for which these logits are calibrated."""
    return (logits + np.random.default_rng(1).gumbel(size=logits.shape)).argmax(-1)


@pytest.mark.parametrize("form", ["logits", "probabilities"])
def test_the_regret_is_the_accuracy_that_a_calibrated_model_loses(form):
    old = 5 * normal(40_000, 10)
    new = old + 2 * normal(40_000, 10, seed=2)
    labels = drawn_classes(old)
    lost = 100 * np.mean((old.argmax(1) == labels) * 1.0 - (new.argmax(1) == labels))
    if form == "probabilities":
        old, new = softmax(old, 1), softmax(new, 1)
    found = points(ClassRegret("y", -1, form == "probabilities"), old, new)
    assert lost > 5 and found == pytest.approx(lost, abs=0.6)  # That is three standard errors.


def test_flat_scores_do_not_hide_changed_answers():
    old = 3 * normal(5000, 10)
    new = old + 2 * normal(5000, 10, seed=2)
    sharp, flat = (points(ClassRegret("y", -1, False), k * old, k * new) for k in (1, 0.01))
    assert flat == pytest.approx(sharp, rel=0.2) and flat > 5


def test_rare_tags_are_not_drowned_by_the_background_and_padding_does_not_count():
    tags = np.zeros((100, 50), int)
    tags[:, :2] = 1
    mask = np.broadcast_to(np.arange(50) < 40, tags.shape)
    changed = np.where(mask, tags, 2)
    changed[:25, :2] = 0  # A quarter of the entities are lost, which is 1% of the tokens.
    old, new = 20 * np.eye(3)[tags], 20 * np.eye(3)[changed]
    assert points(ClassRegret("y", -1, False), old, new, mask) == pytest.approx(25)
    as_pixels = [np.moveaxis(one[:, :40], -1, 1).reshape(100, 3, 5, 8) for one in (old, new)]
    assert points(ClassRegret("y", 1, False), *as_pixels) == pytest.approx(25)
    assert points(ChangedAnswers("y"), tags, changed, mask) == pytest.approx(25)


def test_the_regret_of_labels_is_the_mistakes_that_are_added_for_each_true_label():
    old = 4 * normal(20_000, 12) - 4
    new = old + 2 * normal(20_000, 12, seed=2)
    labels = np.random.default_rng(1).random(old.shape) < expit(old)
    added = ((new > 0) != labels).sum() - ((old > 0) != labels).sum()
    expected = 100 * added / np.maximum((old > 0).sum(1), 1).sum()
    assert points(LabelRegret("y", -1, False), old, new) == pytest.approx(expected, abs=1)


def test_the_rise_in_perplexity():
    old = 2 * normal(50, 400, 30)
    new = old + 0.5 * normal(50, 400, 30, seed=2)
    tokens = drawn_classes(old)[..., None]
    before, after = (-np.take_along_axis(log_softmax(one, -1), tokens, -1) for one in (old, new))
    rise = 100 * np.expm1(after.mean() - before.mean())
    assert points(PerplexityRise("y", -1, False), old, new) == pytest.approx(rise, abs=1)


def test_each_value_is_judged_on_its_own_scale():
    old = normal(500, 3) * [1e4, 1, 1e-6] + [0, 3000, 0]
    new = old + normal(500, 3, seed=2) * [1, 0.1, 3e-7]
    unexplained = 100 * (1 - r2_score(old, new, multioutput="raw_values"))
    for by_worst, expected in ((True, unexplained.max()), (False, unexplained.mean())):
        found = points(UnexplainedVariance("y", 1, 1.0, by_worst), old, new)
        assert found == pytest.approx(expected, rel=1e-6)


def test_objects_are_matched_in_any_order():
    corners = 100.0 * np.arange(4)[:, None] + [0, 0, 50, 50]
    scores = np.array([[1, 1, 0.51, 0.1]])
    old = {"boxes": corners[None], "scores": scores, "labels": np.arange(4)[None]}

    def lost(**changes):
        shuffled = {name: values[:, ::-1] for name, values in (old | changes).items()}
        return points(ObjectRegret("boxes", has_labels=True), old, shuffled)

    assert lost() == 0
    assert lost(scores=scores - [0, 0, 0.02, 0]) == pytest.approx(100 * 0.02 / 3)
    assert lost(scores=scores * [0, 1, 1, 1]) == pytest.approx(100 / 3)
    assert lost(labels=np.array([[3, 1, 2, 3]])) == pytest.approx(200 / 3)  # lost and invented
    assert lost(boxes=corners[None] - [0, 0, 10, 0]) == pytest.approx(100 * 0.2**2)


def test_sorted_entries_are_matched_in_any_order():
    old = normal(20, 30, 6)
    assert points(UnmatchedEntries("y", has_vectors=True), old, old[:, ::-1]) == 0
    assert points(UnmatchedEntries("y", has_vectors=True), old, old[:, :0]) == 100


def test_scikit_learns_maps_become_a_matrix():
    found = as_arrays({"y": [{"b": 0.25, "a": 0.75}, {"a": 0.5, "b": 0.5}]})
    np.testing.assert_array_equal(found["y"], [[0.75, 0.25], [0.5, 0.5]])
