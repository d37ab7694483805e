"""Cosine similarity and L2 normalisation, against SciPy and scikit-learn."""

import numpy as np
import pytest
from scipy.spatial import distance
from sklearn.preprocessing import normalize

from ndspark.spark_ext.numeric.vectors import cosine, l2_normalize

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8"])
def test_cosine_is_scipys_in_float64(dtype):
    first, second = (np.random.default_rng(0).normal(size=(2, 12, 7)) * 30).astype(dtype)
    expected = 1 - distance.cdist(first.astype(float), second.astype(float), "cosine")
    np.testing.assert_allclose(cosine(first[:, None], second), expected, rtol=0, atol=1e-15)
    assert cosine(first[3], second[5]) == pytest.approx(expected[3, 5], abs=1e-15)


def test_parallel_vectors_never_pass_one():
    vectors = np.random.default_rng(0).normal(size=(500, 9))
    assert (cosine(vectors, vectors) == 1).all()
    assert cosine(vectors, 3 * vectors).max() == 1
    assert cosine(vectors, -3 * vectors).min() == -1


@pytest.mark.parametrize("scale", [1e-320, 1e-170, 1e-100, 1e100, 1e170, 1e307])
def test_magnitude_makes_no_difference(scale):
    first = np.array([[3.0, 4.0], [3 * scale, 4 * scale]])
    second = np.array([scale, 0])
    np.testing.assert_allclose(cosine(first, second), [0.6, 0.6], rtol=1e-15)
    np.testing.assert_allclose(l2_normalize(first), [[0.6, 0.8]] * 2, rtol=1e-15)
    assert first[1, 0] == 3 * scale, "the argument was changed"


def test_zeros_and_values_that_are_not_finite():
    first = [[0, 0], [0, 0], [1, 2], [np.nan, 1], [np.inf, 1], [0, 0]]
    second = [[0, 0], [1, 2], [0, 0], [1, 2], [1, 2], [np.nan, 1]]
    np.testing.assert_array_equal(cosine(first, second), [0, 0, 0, np.nan, np.nan, np.nan])
    assert cosine(first, second, both_zero=1)[:3].tolist() == [1, 0, 0]
    assert cosine(np.zeros((2, 0)), np.zeros((2, 0))).tolist() == [0, 0]


@pytest.mark.parametrize("axis", [0, 1])
def test_normalising_is_scikit_learns(axis):
    vectors = np.random.default_rng(0).normal(size=(5, 3))
    vectors[2] = vectors[:, 1] = 0
    expected = normalize(vectors, axis=axis)
    np.testing.assert_allclose(l2_normalize(vectors, axis), expected, rtol=1e-15)
