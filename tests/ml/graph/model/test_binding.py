"""Columns to model inputs."""

import numpy as np
import pytest

from ndspark.ml.graph.model.binding import Port, bind, conform
from ndspark.spark_ext.errors import UserError


def port(dtype, *shape, name="x"):
    return Port(name, np.dtype(dtype), ("N", *shape))


def test_inputs_find_their_columns():
    x, y = port("float32"), port("int64", name="y")
    assert bind([x], ["a"]) == bind([x], ["a", "x"], "a") == {"x": "a"}
    assert bind([x, y], ["y", "a", "x"], {"x": "a"}) == {"x": "a", "y": "y"}
    for ports, inputs, message in [
        ([x], None, r"x \(float32 \[N\]\).*columns are: a, b"),
        ([x, y], "a", "NAME=COLUMN"),
        ([x], {"z": "a"}, "no model input named 'z'"),
        ([x], "c", "no column named 'c'"),
    ]:
        with pytest.raises(UserError, match=message):
            bind(ports, ["a", "b"], inputs)


@pytest.mark.parametrize(
    ("batch", "wanted", "shape"),
    [
        (np.array([[1, 255]], np.uint8), port("float32", 2), (1, 2)),
        (np.array([0.5, np.inf]), port("float32", 1), (2, 1)),
        (np.array([-128, 127]), port("int8"), (2,)),
        ([np.ones((1, 2), np.int32)] * 3, port("int64", 2), (3, 2)),
    ],
)
def test_batches_conform(batch, wanted, shape):
    found = conform(batch, wanted, column="c")
    assert (found.dtype, found.shape) == (wanted.dtype, shape)
    np.testing.assert_array_equal(found.ravel(), np.ravel(batch))


@pytest.mark.parametrize(
    ("batch", "wanted", "message"),
    [
        (np.ones((2, 3), np.float32), port("float32", 4), r"float32 \[3\].*float32 \[N, 4\]"),
        (np.ones(2), port("int64"), r"float64 \[\].*int64 \[N\]"),
        (np.array([-1, 3]), port("uint8"), "-1 to 3, do not fit uint8"),
        (np.array([1e300]), port("float32"), "do not fit float32"),
        (np.ones(2, np.uint8), port("float32"), r"uint8 \[\].*float32"),
        ([np.ones(2), np.ones(3)], port("float64", None), r"\[2\] and \[3\]"),
    ],
)
def test_a_wrong_batch_shows_both_sides(batch, wanted, message):
    with pytest.raises(UserError, match=message):
        conform(batch, wanted, column="c", strict=True)
