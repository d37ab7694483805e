"""An embedder's loss, against the similarities themselves and against torch's Hessian."""

import numpy as np
import pytest
import torch

from ndspark.ml.tasks.similarity_loss import SimilarityError
from ndspark.ml.tasks.smooth_losses import SquaredError


def embeddings(rows, width, seed=0):
    """Return vectors that are far from the origin, and spread unevenly over rotated axes."""
    random = np.random.default_rng(seed)
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(width, width)))[0]
    return random.normal(size=(rows, width)) / np.arange(1, width + 1) @ rotation + 7


@pytest.mark.parametrize(("rows", "width", "shrinkage"), [(400, 12, 0.2), (8, 40, 0.8)])
def test_the_loss_is_the_variance_of_the_changes_in_similarity(rows, width, shrinkage):
    corpus, original, changed = (embeddings(n, width, seed) for seed, n in enumerate([rows, 5, 5]))
    changes = changed @ corpus.T - original @ corpus.T
    of_similarities = changes.var(axis=1).mean() / corpus.var(axis=0).sum()
    plain = np.mean((changed - original) ** 2)
    expected = ((1 - shrinkage) * of_similarities + shrinkage * plain) / 3**2

    loss = SimilarityError(scale=3).fitted_to(corpus)
    assert loss.mean(original, changed) == pytest.approx(expected, rel=1e-6)
    teacher = {name: torch.tensor(array) for name, array in loss.teacher_outputs(original).items()}
    trained_on = loss.training_loss(torch.tensor(changed), teacher)
    assert float(trained_on) == pytest.approx(expected, rel=1e-5)


def test_random_gradients_have_the_hessian_as_their_covariance():
    corpus = embeddings(300, 120)  # It has more directions than the loss keeps.
    loss = SimilarityError(scale=2).fitted_to(corpus)
    original = torch.tensor(corpus[:1])
    hessian = torch.autograd.functional.hessian(
        lambda student: loss.training_loss(student, {"values": original}), original, vectorize=True
    )
    gradients = loss.random_gradient(corpus[:120], np.eye(120, dtype=np.float32))
    np.testing.assert_allclose(gradients.T @ gradients, hessian.reshape(120, 120), atol=1e-6)
    assert np.trace(gradients.T @ gradients) == pytest.approx(2 / 2**2, rel=1e-5)


@pytest.mark.parametrize("corpus", [np.ones((1, 6)), np.ones((9, 6)), np.full((4, 6), np.inf)])
def test_rows_that_show_no_spread_leave_the_plain_squared_error(corpus):
    original, changed = embeddings(3, 6, seed=1), embeddings(3, 6, seed=2)
    found = SimilarityError(scale=2).fitted_to(corpus).mean(original, changed)
    assert found == pytest.approx(SquaredError(scale=2).mean(original, changed), rel=1e-12)
