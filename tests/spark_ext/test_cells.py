"""Arrays to their stored cells and back, with no Spark."""

import numpy as np
import pyarrow as pa
import pytest

from ndspark.spark_ext import NDArrayType, UserError, array, cells, empty, view


def test_a_cell_is_little_endian_and_in_c_order():
    big_fortran = np.asfortranarray(np.array([[1, 2], [3, 4]], ">i2"))
    assert cells.encode(big_fortran) == ("int16", [2, 2], b"\1\0\2\0\3\0\4\0")


@pytest.mark.parametrize("seed", range(40))
def test_batches_and_rows_encode_alike_and_slices_decode(seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(rng.choice(list(cells.DTYPES))).newbyteorder(rng.choice(["<", ">"]))
    shape = (5, *rng.integers(0, 4, rng.integers(0, 4)))
    rows = rng.uniform(0, 3, shape[::-1]).astype(dtype).T

    batch = cells.from_numpy(rows)
    assert batch.equals(cells.from_numpy(list(rows)))
    decoded = cells.to_numpy(batch.slice(1, 3))
    np.testing.assert_array_equal(decoded, rows[1:4].astype(dtype.name), strict=True)
    assert decoded.flags.writeable


def test_unlike_rows_and_nulls_decode_as_a_list():
    rows = [np.ones((2, 3), "f4"), None, np.ones((3, 2), "f4"), np.ones((3, 2), "i4")]
    decoded = cells.to_numpy(cells.from_numpy(rows))
    assert decoded[1] is None
    for index in (0, 2, 3):
        np.testing.assert_array_equal(decoded[index], rows[index], strict=True)


@pytest.mark.parametrize(
    "cell", [("int16", [2], b"abc"), ("int8", [-1], b"a"), ("object", [1], b"12345678")]
)
def test_a_damaged_cell_is_refused(cell):
    with pytest.raises(UserError, match=r"damaged|dtype is object"):
        cells.to_numpy(pa.array([cell], cells.ARROW_TYPE))


@pytest.mark.parametrize(
    "value", [np.array([{}]), np.array(["a"]), np.ma.masked_array([1], [1]), np.zeros(1, "i4,i4")]
)
def test_what_a_cell_cannot_hold_is_refused(value):
    for attempt in (view, NDArrayType().serialize):
        with pytest.raises(UserError, match=r"dtype is|mask"):
            attempt(value)


def test_a_view_shares_its_data_and_acts_as_an_ndarray():
    plain = np.arange(4)
    viewed = view(plain)
    assert np.shares_memory(plain, viewed)
    assert type(viewed.sum()) is np.int64
    assert NDArrayType() == (viewed * 2).__UDT__
    assert type(view(np.array(1)).item()) is int
    assert repr(viewed) == repr(plain)
    assert array([1, 2], "f2").dtype == np.float16
    assert empty((2, 0), "i1", order="F").shape == (2, 0)
