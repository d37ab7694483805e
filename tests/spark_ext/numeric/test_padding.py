"""Stacking with padding, against `np.pad`."""

import numpy as np
import pytest

from ndspark.spark_ext.numeric.padding import stack_padded


@pytest.mark.parametrize(
    ("shapes", "min_length", "padded_shape"),
    [
        ([(3,), (0,), (5,)], 0, (5,)),
        ([(3,), (5,)], 4, (5,)),
        ([(3,), (5,)], 8, (8,)),
        ([(2, 4), (3, 4)], 6, (6, 4)),
        ([(1, 5, 2), (3, 2, 2), (0, 0, 4)], 0, (3, 5, 4)),
    ],
)
def test_every_axis_is_padded_at_its_end(shapes, min_length, padded_shape):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(0, 99, shape, np.int16) for shape in shapes]
    expected = []
    for array in arrays:
        margins = [(0, missing) for missing in np.subtract(padded_shape, array.shape)]
        expected.append(np.pad(array, margins, constant_values=-1))
    batch = stack_padded(arrays, -1, min_length=min_length)
    np.testing.assert_array_equal(batch, np.stack(expected), strict=True)


def test_text_and_stacked_rows_are_padded_too():
    words = [np.array(["a", "b"], object), np.array(["c"], object)]
    assert stack_padded(words, "").tolist() == [["a", "b"], ["c", ""]]
    assert stack_padded(np.ones((2, 1), int), min_length=2).tolist() == [[1, 0], [1, 0]]


def test_arrays_of_different_ranks_are_refused():
    with pytest.raises(ValueError):
        stack_padded([np.ones(2), np.ones((2, 2))])
