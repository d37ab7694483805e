"""TensorFlow's own specs for a `TensorColumn`, as a row or in a batch, and its ragged tensors."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from ndspark.ml.tf.columns import TensorColumn


def row_spec(column: TensorColumn) -> tf.TensorSpec:
    return tf.TensorSpec(column.shape, _dtype(column))


def dense_batch_spec(column: TensorColumn) -> tf.TensorSpec:
    shape = None if column.shape is None else (None, *column.shape)
    return tf.TensorSpec(shape, _dtype(column))


def batch_spec(column: TensorColumn) -> tf.TensorSpec | tf.RaggedTensorSpec:
    """Return the spec of an unpadded batch, which is ragged if any axis of a row varies."""
    dense = dense_batch_spec(column)
    rank = _ragged_rank(column)
    if not rank:
        return dense
    shape = [None] * (rank + 1) + list(dense.shape[rank + 1 :])
    return tf.RaggedTensorSpec(shape, dense.dtype, rank)


def padded_batch_specs(name: str, signature: Any) -> dict[str, Any]:
    """Return the specs of a padded column or struct, and of the sizes that padding adds."""
    if isinstance(signature, dict):
        fields: dict[str, Any] = {}
        for field, child in signature.items():
            fields |= padded_batch_specs(field, child)
        return {name: fields}
    specs = {name: dense_batch_spec(signature)}
    rank = len(signature.shape)
    if rank > 0:
        specs[f"{name}_length"] = tf.TensorSpec([None], tf.int64)
    if rank > 1:
        specs[f"{name}_shape"] = tf.TensorSpec([None, rank], tf.int64)
    return specs


def to_ragged_if_needed(column: TensorColumn, rows: Any) -> Any:
    """Return a batch's column as `batch_spec` describes it."""
    rank = _ragged_rank(column)
    if not rank:
        return rows
    # A ragged tensor is its values with the ragged axes flattened, and for each of those axes the
    # length of every sublist along it.
    flat_rows = [row.reshape(math.prod(row.shape[:rank]), *row.shape[rank:]) for row in rows]
    lengths = []
    for axis in range(rank):
        sublists_per_row = [math.prod(row.shape[:axis]) for row in rows]
        lengths.append(np.repeat([row.shape[axis] for row in rows], sublists_per_row))
    values = tf.constant(np.concatenate(flat_rows), _dtype(column))
    return tf.RaggedTensor.from_nested_row_lengths(values, lengths, validate=False)


def _dtype(column: TensorColumn) -> tf.DType:
    return tf.string if column.dtype.kind == "O" else tf.as_dtype(column.dtype)


def _ragged_rank(column: TensorColumn) -> int:
    """Count a row's axes up to the last one that varies. TensorFlow makes all of those ragged."""
    varying = [axis for axis, size in enumerate(column.shape or ()) if size is None]
    return varying[-1] + 1 if varying else 0
