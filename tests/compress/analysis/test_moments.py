"""Moments, against NumPy's covariance."""

import functools
import pickle

import numpy as np

from ndspark.compress.analysis.moments import Moments, merge_moments
from tests.compress import zoo


def test_moments_are_exact_after_merging_and_pickling():
    rows = zoo.normal(2, 90, 300) + np.arange(90, dtype="f4")[:, None] / 30
    parts = [
        Moments.from_patches(part.copy(), None, np.ones(30, "f4"))
        for part in np.split(rows, 3, axis=1)
    ]
    total = functools.reduce(merge_moments, parts)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(total)).scatter, total.scatter)
    assert len(pickle.dumps(total)) < 0.9 * total.scatter.nbytes
    for scatter, group in zip(total.scatter, rows, strict=True):
        np.testing.assert_allclose(scatter / 90, np.cov(group.T, bias=True), atol=1e-5)
