"""How each task compares two models' outputs, against SciPy and torch."""

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import expit, softmax

from ndspark.ml import tasks
from ndspark.ml.metrics.kinds.similarity import output_cosine
from ndspark.ml.tasks.smooth_losses import (
    TEMPERATURE,
    SigmoidDivergence,
    SoftmaxDivergence,
    SquaredError,
)

SINGLE, MULTI = tasks.SingleLabelClassification(), tasks.MultiLabelClassification()
A, B = np.random.default_rng(0).normal(size=(2, 50, 6))
LOSSES = [SquaredError(1.7), SoftmaxDivergence(), SigmoidDivergence()]


def likeliest(task, baseline, candidate):
    return next(iter(task.comparable(baseline, candidate).values()))


def bernoulli_divergence(p, q):
    return stats.entropy(np.stack([p, 1 - p]), np.stack([q, 1 - q]))


def test_one_class_diverges_alike_as_logits_or_probabilities():
    p, q = softmax(A, -1), softmax(B, -1)
    for pair in ((A, B), (p, B), (A, q), (p, q)):
        found = SINGLE.divergence(*likeliest(SINGLE, *pair))
        np.testing.assert_allclose(found, stats.entropy(p, q, axis=-1))


@pytest.mark.parametrize("scale", [lambda x: x, expit], ids=["logits", "probabilities"])
def test_several_classes_are_compared_by_every_label(scale):
    near = A + 0.3 * B
    near[:, 0] = (before := A.copy())[:, 0] = 9  # The best class never changes.
    sides = likeliest(MULTI, scale(before), scale(near))
    same = ((expit(before) > 0.5) == (expit(near) > 0.5)).all(1)
    assert 0.2 < same.mean() < 0.8
    assert MULTI.agreement(*sides).tolist() == same.tolist()
    expected = bernoulli_divergence(expit(before), expit(near)).sum(1)
    np.testing.assert_allclose(MULTI.divergence(*sides), expected, rtol=1e-9)


@pytest.mark.parametrize("scale", [lambda x: x, expit], ids=["logits", "probabilities"])
def test_a_single_score_is_that_of_class_1(scale):
    a, b = A[:, 0], B[:, 0]
    sides = likeliest(SINGLE, scale(a)[:, None], scale(b)[:, None])
    assert SINGLE.agreement(*sides).tolist() == (a * b > 0).tolist()
    np.testing.assert_allclose(SINGLE.divergence(*sides), bernoulli_divergence(expit(a), expit(b)))


def test_masked_logits_count_for_nothing():
    masked = np.array([[1, -np.inf], [-np.inf, 0]])
    assert output_cosine(masked, masked).tolist() == [1, 1]
    assert output_cosine(masked[:1], np.zeros((1, 2))).tolist() == [0]
    assert SINGLE.agreement(masked, masked[::-1]).tolist() == [False, False]
    for task in (SINGLE, MULTI):
        assert task.divergence(masked, masked).tolist() == [0, 0]
    norms = np.linalg.norm(A, axis=-1) * np.linalg.norm(B, axis=-1)
    np.testing.assert_allclose(output_cosine(A, B), (A * B).sum(-1) / norms)


def in_torch(loss, original):
    teacher = {name: torch.tensor(a) for name, a in loss.teacher_outputs(original).items()}
    return lambda student: loss.training_loss(student, teacher)


def test_the_smooth_losses_are_those_of_their_names():
    a, b = A / TEMPERATURE, B / TEMPERATURE
    expected = [
        np.mean((A - B) ** 2) / 1.7**2,
        stats.entropy(softmax(a, 1), softmax(b, 1), axis=1).mean() * TEMPERATURE**2,
        bernoulli_divergence(expit(a), expit(b)).sum(1).mean() * TEMPERATURE**2,
    ]
    assert [loss.mean(A, B) for loss in LOSSES] == pytest.approx(expected, rel=1e-12)
    trained_on = [float(in_torch(loss, A)(torch.tensor(B))) for loss in LOSSES]
    assert trained_on == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_random_gradients_have_the_losss_hessian_as_their_covariance(loss):
    original = A[:1] if loss.over_classes else A[:1, :1]
    width = original.shape[1]
    hessian = torch.autograd.functional.hessian(in_torch(loss, original), torch.tensor(original))
    # Each row of the identity takes the place of one independent sign.
    gradients = loss.random_gradient(original.repeat(width, 0), np.eye(width, dtype=np.float32))
    np.testing.assert_allclose(gradients.T @ gradients, hessian.reshape(width, width), atol=1e-6)
