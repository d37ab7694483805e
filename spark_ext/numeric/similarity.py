"""The measures of a search: exact scores of pairs of vectors, and quick estimates of all pairs.

The last bits of a matrix product depend on the matrices' shapes, and on a row's place in them. So
a product only gives estimates, each with a bound on its error. A score is computed from the two
vectors alone, in float64, by operations that round in the same way on every CPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

MEASURES = ("cosine", "dot", "l2")
MAX_MAGNITUDE = 1e150
"""The largest number that "dot" and "l2" take. The product of larger ones may overflow."""

_CACHED_NUMBERS = 2**15  # This many float64 numbers are worked on at once, to stay in the cache.
_FLOAT64 = np.finfo(np.float64)


class VectorBlock:
    """Vectors of finite numbers, as (rows, width), with what every search of them needs."""

    def __init__(self, values: np.ndarray) -> None:
        fits_float32 = np.can_cast(values.dtype, np.float32)
        self.values = np.ascontiguousarray(values, np.float32 if fits_float32 else np.float64)
        self._directions: dict[type, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.values)

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @cached_property
    def rescaled(self) -> tuple[np.ndarray, np.ndarray]:
        """The vectors in a form that is safe to square, and the exponents that restore them."""
        if self.values.dtype == np.float32:  # Any float32 can be squared in float64.
            return self.values, np.zeros(len(self), np.int32)
        return _rescale(self.values)

    @cached_property
    def squares(self) -> np.ndarray:
        """The squared length of each rescaled vector."""
        values, _ = self.rescaled
        return _in_chunks(lambda rows: _dot(values[rows], values[rows]), len(self), self.width)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.ldexp(np.sqrt(self.squares), self.rescaled[1])

    def directions(self, dtype: type) -> np.ndarray:
        """Return the vectors at a length of 1. A vector of zeros stays zeros."""
        if dtype not in self._directions:
            values, _ = self.rescaled
            factors = 1 / np.sqrt(np.where(self.squares == 0, 1, self.squares))
            out: np.ndarray = np.empty(values.shape, dtype)
            self._directions[dtype] = np.multiply(values, factors[:, None], out=out)
        return self._directions[dtype]


def pair_scores(first: np.ndarray, second: np.ndarray, measure: str = "cosine") -> np.ndarray:
    """Return the scores that a search gives to corresponding vectors: (n, d), (n, d) -> (n,)."""
    rows = np.arange(len(first))
    return exact_scores(VectorBlock(first), rows, VectorBlock(second), rows, measure)


def exact_scores(
    queries: VectorBlock,
    query_rows: np.ndarray,
    vectors: VectorBlock,
    vector_rows: np.ndarray,
    measure: str,
) -> np.ndarray:
    """Return the score of each listed pair. Equal vectors have a cosine of exactly 1."""
    if measure == "cosine":
        first, second = queries.rescaled[0], vectors.rescaled[0]
    else:
        first, second = queries.values, vectors.values
    combine = _distance if measure == "l2" else _dot

    def score(pairs: slice) -> np.ndarray:
        return combine(first[query_rows[pairs]], second[vector_rows[pairs]])

    scores = _in_chunks(score, len(query_rows), queries.width)
    if measure == "cosine":
        lengths = np.sqrt(queries.squares[query_rows] * vectors.squares[vector_rows])
        scores = (scores / np.where(lengths == 0, 1, lengths)).clip(-1, 1)
    # Adding zero turns -0.0 into 0.0.
    return (-scores if measure == "l2" else scores) + 0.0


@dataclass(frozen=True)
class Estimator:
    """Two matrices whose product `queries @ vectors.T` orders each query's vectors roughly.

    Entry (i, j) is within `query_errors[i] + vector_errors[j]` of the pair's exact score, once
    `convert` has put that score on the product's scale. `convert` takes a score for each query.
    """

    queries: np.ndarray
    vectors: np.ndarray
    query_errors: np.ndarray
    vector_errors: np.ndarray
    convert: Callable[[np.ndarray], np.ndarray]

    @classmethod
    def of(
        cls, queries: VectorBlock, vectors: VectorBlock, measure: str, dtype: type
    ) -> "Estimator":
        """Prepare the product in `dtype`, with numbers so scaled that none can overflow."""
        # In any order, a sum of n products is off by at most n roundings of their total magnitude.
        # The other terms cover the preparation, and the roundings of the exact score itself.
        limits = np.finfo(dtype)
        roundings = queries.width + 10
        relative = float(np.expm1(roundings * (float(limits.eps) + 4 * _FLOAT64.eps) / 2))
        underflow = 4 * roundings * float(limits.tiny)
        prepare = {"cosine": _for_cosine, "dot": _for_dot, "l2": _for_l2}[measure]
        return prepare(queries, vectors, dtype, relative, underflow)


def _for_cosine(
    queries: VectorBlock, vectors: VectorBlock, dtype: type, relative: float, underflow: float
) -> Estimator:
    return Estimator(
        queries.directions(dtype),
        vectors.directions(dtype),
        np.full(len(queries), relative + underflow),
        np.zeros(len(vectors)),
        lambda scores: scores,
    )


def _for_dot(
    queries: VectorBlock, vectors: VectorBlock, dtype: type, relative: float, underflow: float
) -> Estimator:
    """Give each query a length of 1, and the vectors a length of at most 1."""
    scale = max(vectors.lengths.max(), _FLOAT64.tiny)
    scaled = np.divide(vectors.values, scale, out=np.empty(vectors.values.shape, dtype))
    query_lengths = np.where(queries.lengths == 0, 1, queries.lengths)

    def convert(scores: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return scores / query_lengths / scale

    # The exact score of two tiny vectors has itself lost what underflowed.
    lost = convert(np.full(len(queries), queries.width * _FLOAT64.tiny)).clip(max=4)
    vector_errors = relative * (vectors.lengths / scale)
    return Estimator(queries.directions(dtype), scaled, underflow + lost, vector_errors, convert)


def _for_l2(
    queries: VectorBlock, vectors: VectorBlock, dtype: type, relative: float, underflow: float
) -> Estimator:
    """Estimate `q·v - |v|²/2`, which is `(|q|² - distance²) / 2`.

    Far from the origin the terms would cancel, so the origin is moved to the vectors' midst.
    """
    sample = vectors.values[:: max(1, len(vectors) // 64)]
    centre = np.median(sample.astype(np.float64), axis=0)
    scale = max(queries.lengths.max(), vectors.lengths.max(), _FLOAT64.tiny)

    def with_extra_column(block: VectorBlock) -> tuple[np.ndarray, np.ndarray]:
        matrix: np.ndarray = np.ones((len(block), block.width + 1), dtype)

        def fill(rows: slice) -> np.ndarray:
            moved = np.subtract(block.values[rows], centre) / scale
            matrix[rows, :-1] = moved
            return np.vecdot(moved, moved)

        return matrix, _in_chunks(fill, len(block), block.width)

    query_matrix, query_squares = with_extra_column(queries)
    vector_matrix, vector_squares = with_extra_column(vectors)
    vector_matrix[:, -1] = -vector_squares / 2

    def convert(scores: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return (query_squares - (np.minimum(scores, 0) / scale) ** 2) / 2

    # A distance that is too small for a normal float64 is rounded more coarsely.
    lost = 8 * _FLOAT64.smallest_subnormal / scale
    query_errors = relative * query_squares + underflow + lost
    return Estimator(query_matrix, vector_matrix, query_errors, relative * vector_squares, convert)


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Multiply corresponding rows. Unlike BLAS, NumPy's sum always adds a row in one order."""
    products = first.astype(np.float64)
    products *= second
    return products.sum(axis=1)


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    differences, exponents = _rescale(np.subtract(first, second, dtype=np.float64))
    return np.ldexp(np.sqrt(_dot(differences, differences)), exponents)


def _rescale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Divide each vector that is beyond float32's range by a power of 2, and give the exponents."""
    _, exponents = np.frexp(np.maximum(values.max(axis=1), -values.min(axis=1)))
    exponents[np.abs(exponents) < 200] = 0
    return np.ldexp(values, -exponents[:, None]) if exponents.any() else values, exponents


def _in_chunks(function: Callable[[slice], np.ndarray], rows: int, width: int) -> np.ndarray:
    """Compute one number for each row, a few rows at a time."""
    result = np.empty(rows)
    step = max(1, _CACHED_NUMBERS // width)
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        result[chunk] = function(chunk)
    return result
