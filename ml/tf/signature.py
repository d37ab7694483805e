"""Decide the tensors of a dataset's elements, from an `output_signature` or a sample of the table.

The result is a signature: a dict by column that has a `TensorColumn`, or for a struct another dict.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from pyspark.sql import types as T

from ndspark.ml.data.batches.specs import ColumnSpec, RowSpec
from ndspark.ml.data.loader import TableLoader
from ndspark.ml.tf.columns import TensorColumn
from ndspark.spark_ext.errors import UserError, unknown

# A row that contradicts a static shape is an error, so the sample is larger than other loaders'.
_SAMPLE_SCALE = 8


def build_signature(
    loader: TableLoader, output_signature: Any, batch_size: int | None
) -> dict[str, Any]:
    names = loader.column_names
    if isinstance(output_signature, tf.TensorSpec):
        output_signature = [output_signature]
    if isinstance(output_signature, tuple | list):
        if len(output_signature) != len(names):
            raise UserError(
                f"output_signature has {len(output_signature)} entries, but there are {len(names)} "
                f"columns: {', '.join(names)}. Choose and order them with columns=[...]."
            )
        output_signature = dict(zip(names, output_signature, strict=True))
    sampled = loader.column_specs(_SAMPLE_SCALE)
    specs = {
        column.name: _decimals_as_floats(sampled[column.name], column.data_type)
        for column in loader.plan.columns
    }
    if output_signature is None:
        return _from_sample((), specs)
    return _from_declaration((), specs, output_signature, batch_size)


def convert_batch(signature: dict[str, Any], batch: dict[str, Any]) -> dict[str, Any]:
    """Give each column of a NumPy batch its dtype and shape in the signature."""
    return map_columns(TensorColumn.convert, signature, batch)


def map_columns(function: Callable[[TensorColumn, Any], Any], signature: Any, values: Any) -> Any:
    """Call `function` on each `TensorColumn` and its values, and nest the results alike."""
    if not isinstance(signature, dict):
        return function(signature, values)
    if isinstance(values, list):  # These rows are maps, or structs of which some are null.
        _check_map_keys(signature, values)
        values = {key: [None if row is None else row[key] for row in values] for key in signature}
    return {key: map_columns(function, child, values[key]) for key, child in signature.items()}


def _decimals_as_floats(spec: ColumnSpec, data_type: T.DataType) -> ColumnSpec:
    """Give decimals, at any depth, the dtype that they will have as tensors."""
    while isinstance(data_type, T.ArrayType):
        data_type = data_type.elementType
    if isinstance(spec, dict) and isinstance(data_type, T.StructType):
        types = {field.name: field.dataType for field in data_type}
        return {
            name: _decimals_as_floats(child, types.get(name, T.NullType()))
            for name, child in spec.items()
        }
    if isinstance(spec, RowSpec) and isinstance(data_type, T.DecimalType):
        return RowSpec(np.dtype(np.float64), spec.shape)
    return spec


def _from_sample(path: tuple[str, ...], spec: ColumnSpec) -> Any:
    if isinstance(spec, dict):
        return {key: _from_sample((*path, key), child) for key, child in spec.items()}
    if spec is None or spec.dtype is None or spec.shape is None:
        why = "no row has a value" if spec is None else "its rows differ in dtype or rank"
        raise UserError(
            f"cannot infer the type of column {'.'.join(map(str, path))!r}: {why}. "
            "Pass an output_signature, or leave it out with columns=[...]."
        )
    dtype = np.dtype(np.int64) if spec.dtype.kind in "Mm" else spec.dtype
    return TensorColumn(path, dtype, spec.shape, is_inferred=True)


def _from_declaration(
    path: tuple[str, ...], spec: ColumnSpec, declared: Any, batch_size: int | None
) -> Any:
    """Check one part of the user's `output_signature` against the sample, and convert it."""
    name = ".".join(map(str, path))
    if isinstance(declared, Mapping) and not isinstance(spec, RowSpec):
        for key in declared:
            if spec is not None and key not in spec:
                raise unknown(f"field of {name!r}" if name else "column", key, spec)
        field_specs = spec or {}
        return {
            key: _from_declaration((*path, key), field_specs.get(key), child, batch_size)
            for key, child in declared.items()
        }
    if not isinstance(declared, tf.TensorSpec) or isinstance(spec, dict):
        expected = (
            f"a dict with keys from {list(spec)}" if isinstance(spec, dict) else "a TensorSpec"
        )
        raise UserError(
            f"output_signature has {declared!r} for {name or 'a row'}, expected {expected}."
        )
    dtype = np.dtype(declared.dtype.as_numpy_dtype)
    shape = None if declared.shape.rank is None else tuple(declared.shape)
    column = TensorColumn(path, dtype, shape)
    if spec is None:
        return column
    if batch_size and shape and shape[0] in (None, batch_size) and not column.accepts(spec.shape):
        column = TensorColumn(path, dtype, shape[1:])  # The user has described a whole batch.
    column.check_sample(spec)
    return column


def _check_map_keys(signature: dict, rows: list[dict | None]) -> None:
    """Refuse a map that lacks a key of the signature, or has one that the sample did not show."""
    columns = tf.nest.flatten(signature)
    if not columns:
        return
    for row in rows:
        if row is None:
            continue
        has_unexpected_key = columns[0].is_inferred and row.keys() - signature.keys()
        if has_unexpected_key or signature.keys() - row.keys():
            raise UserError(
                f"column {columns[0].path[0]!r} has a map with the keys {list(row)}, expected "
                f"{list(signature)}. Leave it out with columns=[...], or load it with Reader."
            )
