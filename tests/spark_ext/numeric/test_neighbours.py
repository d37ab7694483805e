"""The search kernel finds what scoring every pair finds."""

import math
from fractions import Fraction

import numpy as np
import pytest

from ndspark.spark_ext.numeric import neighbours
from ndspark.spark_ext.numeric.neighbours import find_matches, top_k
from ndspark.spark_ext.numeric.similarity import MEASURES, VectorBlock, pair_scores

WIDTH = 12


def normal(rng, rows):
    return rng.normal(size=(rows, WIDTH))


KINDS = {
    "float32": lambda rng, rows: normal(rng, rows).astype(np.float32),
    "float16": lambda rng, rows: normal(rng, rows).astype(np.float16),
    "small integers": lambda rng, rows: rng.integers(-1, 2, (rows, WIDTH), np.int8),
    "copies": lambda rng, rows: normal(np.random.default_rng(0), 5)[rng.integers(5, size=rows)],
    "near copies": lambda rng, rows: (1 + 1e-7 * normal(rng, rows)).astype(np.float32),
    "nearer copies": lambda rng, rows: 1 + 1e-15 * normal(rng, rows),
    "mostly zeros": lambda rng, rows: normal(rng, rows) * (rng.random((rows, WIDTH)) < 0.02),
    "far away": lambda rng, rows: 1e9 + normal(rng, rows),
    "far clusters": lambda rng, rows: rng.choice([-1e6, 1e6], (rows, 1)) + normal(rng, rows),
    "any float32": lambda rng, rows: np.float32(
        normal(rng, rows) * 10 ** rng.uniform(-44, 37, (rows, 1))
    ),
    "any float64": lambda rng, rows: normal(rng, rows) * 10 ** rng.uniform(-320, 149, (rows, 1)),
    "tiny": lambda rng, rows: normal(rng, rows) * 1e-162,
    "subnormal": lambda rng, rows: normal(rng, rows) * 1e-322,
}


def all_scores(queries, vectors, measure):
    first, second = np.repeat(queries, len(vectors), 0), np.tile(vectors, (len(queries), 1))
    return pair_scores(first, second, measure).reshape(len(queries), -1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_best_are_those_of_scoring_every_pair(kind, measure, monkeypatch):
    monkeypatch.setattr(neighbours, "_TILE_SCORES", 4000)
    rng = np.random.default_rng(1)
    for rows, k in [(1, 1), (7, 7), (333, 1), (601, 5)]:
        vectors = KINDS[kind](rng, rows)
        queries = np.concatenate([vectors[:10], KINDS[kind](rng, 10)])
        scores = all_scores(queries, vectors, measure)
        expected = np.argsort(-scores, kind="stable")[:, :k]
        found = top_k(queries, vectors, k, measure=measure)
        np.testing.assert_array_equal(found.positions, expected)
        np.testing.assert_array_equal(found.scores, np.take_along_axis(scores, expected, 1))

        # A minimum that equals a score keeps that score.
        floors = found.scores[:, k // 2]
        kept = find_matches(
            VectorBlock(queries), VectorBlock(vectors), k, measure, min_scores=floors
        )
        np.testing.assert_array_equal(kept.positions, expected[found.scores >= floors[:, None]])


@pytest.mark.parametrize("kind", ["float32", "copies", "mostly zeros"])
def test_a_row_is_not_its_own_neighbour(kind):
    vectors = KINDS[kind](np.random.default_rng(2), 200)
    scores = all_scores(vectors, vectors, "cosine")
    np.fill_diagonal(scores, -np.inf)
    found = top_k(vectors, vectors, 3, exclude=np.arange(200))
    np.testing.assert_array_equal(found.positions, np.argsort(-scores, kind="stable")[:, :3])


def test_places_that_cannot_be_filled_are_marked():
    found = top_k(np.eye(2), np.eye(2), 3, exclude=np.array([0, -1]))
    assert found.positions.tolist() == [[1, -1, -1], [1, 0, -1]]
    assert found.scores.tolist() == [[0, -np.inf, -np.inf], [1, 0, -np.inf]]
    assert top_k(np.eye(2), np.zeros((0, 2)), 1).positions.tolist() == [[-1], [-1]]


@pytest.mark.parametrize("scale", [1e-140, 1, 1e140])
def test_scores_are_those_of_exact_arithmetic(scale):
    first, second = np.random.default_rng(3).random((2, WIDTH)) * scale

    def dot(left, right):
        return float(sum(Fraction(a) * Fraction(b) for a, b in zip(left, right, strict=True)))

    expected = {
        "dot": dot(first, second),
        "cosine": dot(first, second) / math.hypot(*first) / math.hypot(*second),
        "l2": -math.dist(first, second),
    }
    for measure, score in expected.items():
        np.testing.assert_allclose(pair_scores(first[None], second[None], measure), score, 1e-14)


@pytest.mark.parametrize("kind", ["float32", "any float32", "any float64", "subnormal"])
def test_a_copy_has_a_cosine_of_exactly_one(kind):
    vectors = KINDS[kind](np.random.default_rng(4), 300)
    assert (pair_scores(vectors, vectors.astype(np.float64)) == 1).all()


@pytest.mark.parametrize("measure", ["cosine", "dot"])
@pytest.mark.parametrize("kind", ["float32", "copies", "mostly zeros", "far clusters"])
def test_few_pairs_are_scored_exactly(kind, measure, monkeypatch):
    counts = []
    score = neighbours.exact_scores

    def counting(queries, rows, *rest):
        counts.append(len(rows))
        return score(queries, rows, *rest)

    monkeypatch.setattr(neighbours, "exact_scores", counting)
    vectors = KINDS[kind](np.random.default_rng(5), 2000)
    top_k(vectors[:50], vectors, 5, measure="l2" if kind == "far clusters" else measure)
    assert sum(counts) < 50 * 2000 / 20
