"""Turn the number of a class into its name."""

import json
import os
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column
from pyspark.sql import types as T

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.functions._kernels import ColumnOrName, Kernel, batch_kernel
from ndspark.spark_ext.functions._numbers import numeric_kernel, require_rank

# `ndspark export` writes a model's card, which lists its classes, under this key of its metadata.
_CARD_KEY = "ndspark.card"
_CARD_VERSION = 2


def class_name(column: ColumnOrName, classes: Any) -> Column:
    """Return the name of the class whose number, from 0, the column holds.

    `classes` is a list of names, a `Column` of such lists, or an exported model or its path.
    A number that has no name is an error.
    """
    if isinstance(classes, Column):
        return _class_name(column, classes)
    if isinstance(classes, str | bytes | os.PathLike) or hasattr(classes, "metadata_props"):
        classes = _classes_in_card(classes)
    is_ordered = isinstance(classes, Iterable) and not isinstance(classes, Mapping | Set)
    names = list(classes) if is_ordered else []
    if not names or not all(isinstance(name, str) for name in names):
        raise UserError(f"classes is {classes!r:.60}, expected a list of names in class order.")

    def run(numbers: pa.Array) -> pa.Array:
        return pa.array(names, pa.string()).take(_class_numbers(numbers, pa.scalar(len(names))))

    return Kernel(run, T.StringType(), "class_name")(column)


def _classes_in_card(model: Any) -> Any:
    """Return the class names in the card of an ONNX model, given as a path, bytes or a proto."""
    import onnx  # It is slow to import, and most sessions never need it.
    from google.protobuf.message import DecodeError

    name = os.fspath(model) if isinstance(model, str | os.PathLike) else "the model"
    advice = "Pass a list of names, or a file that `ndspark export` wrote."
    if name.startswith(("hf:", "models:/", "runs:/")):
        raise UserError(f"class_name does not fetch {name}. {advice}")
    if not isinstance(model, onnx.ModelProto):
        try:
            data = model if isinstance(model, bytes) else files.read_bytes(model)
            model = onnx.ModelProto.FromString(data)
        except DecodeError:
            raise UserError(f"{name} is not an ONNX model. {advice}") from None
    try:
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        card = json.loads(metadata[_CARD_KEY])
        if card["version"] <= _CARD_VERSION and isinstance(card["classes"], list):
            return card["classes"]
    except (ValueError, TypeError, KeyError, RecursionError):
        pass  # The card is missing or damaged.
    raise UserError(f"{name} holds no class names that this ndspark can read. {advice}")


def _as_integers(number: np.ndarray) -> pa.Array:
    """Return one whole number for each row as int64, or refuse the rows."""
    advice = "For scores, take argmax first. For several classes, explode them."
    rows = require_rank(number, 0, "class_name", advice)
    is_integer = (abs(rows) < 2.0**62) & (rows == np.floor(rows))  # It must fit an int64.
    if not is_integer.all():
        raise UserError(f"class_name got {rows[~is_integer][0]}, expected the number of a class.")
    return pa.array(rows.astype(np.int64))


def _class_numbers(column: pa.Array, counts: Any) -> pa.Array:
    """Return class numbers, each checked against its count of names: a scalar or a column."""
    numbers = numeric_kernel("class_name", T.LongType())(_as_integers).function(column)
    out_of_range = numbers.filter(pc.or_(pc.less(numbers, 0), pc.greater_equal(numbers, counts)))
    if len(out_of_range):
        raise UserError(
            f"class_name got the number {out_of_range[0]}, but the {pc.max(counts)} names "
            "are numbered from 0. Give a name for every class."
        )
    return numbers


@batch_kernel("class_name", T.StringType())
def _class_name(column: pa.Array, classes: pa.Array) -> pa.Array:
    """Look each row's number up in that row's own list of names."""
    if pa.types.is_null(classes.type):
        return pa.nulls(len(column), pa.string())
    if not pa.types.is_list(classes.type) or not pa.types.is_string(classes.type.value_type):
        raise UserError(
            f"classes is of type {classes.type}, expected names, as in array('a', 'b')."
        )
    numbers = _class_numbers(column, pc.list_value_length(classes))
    # `values` holds the names of all rows, and each row's start at its offset.
    starts = pc.if_else(classes.is_valid(), classes.offsets[:-1], None)
    return classes.values.take(pc.add(starts, numbers))
