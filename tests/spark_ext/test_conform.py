"""A file's column takes its table's type, or is refused."""

import pyarrow as pa
import pytest

from ndspark.spark_ext.conform import SchemaMismatch, conform

IMAGE = pa.struct([("data", pa.binary()), ("uri", pa.string())])


def test_fields_match_by_name_in_any_order_and_case():
    array = pa.array([{"B": 1, "extra": 2, "a": 3}, None])
    wanted = pa.struct([("a", pa.int8()), ("b", pa.float64()), ("missing", pa.string())])
    result = conform(array, wanted)
    assert result.type == wanted
    assert result.to_pylist() == [{"a": 3, "b": 1.0, "missing": None}, None]


def test_an_ambiguous_name_is_refused_even_where_rounding_is_allowed():
    array = pa.array([{"Id": 1, "iD": 2}])
    with pytest.raises(SchemaMismatch, match="'id' could be any of"):
        conform(array, pa.struct([("id", pa.int64())]), lossless=False)


def test_other_tools_names_count_only_in_their_whole_layout():
    hub_image = pa.array([{"path": "a.png", "bytes": b"x"}])
    assert conform(hub_image, IMAGE).to_pylist() == [{"data": b"x", "uri": "a.png"}]
    other = pa.array([{"path": "a.png", "size": 1}])
    assert conform(other, IMAGE).to_pylist() == [{"data": None, "uri": None}]


def test_rounding_needs_to_be_allowed():
    doubles, wanted = pa.array([[0.5], None, []]), pa.list_(pa.float32())
    with pytest.raises(SchemaMismatch):
        conform(doubles, wanted)
    assert conform(doubles, wanted, lossless=False).to_pylist() == [[0.5], None, []]


def test_a_slice_of_maps_with_a_null():
    rows = [[("a", 1)], None, [("b", 2), ("c", 3)]]
    maps = pa.array(rows, pa.map_(pa.string(), pa.int8()))[1:]
    wanted = pa.map_(pa.string(), pa.int64())
    assert conform(maps, wanted).equals(pa.array(rows[1:], wanted))
