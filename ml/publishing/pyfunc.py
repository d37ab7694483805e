"""Run a model for MLflow, through `nd.load`.

Saved models name this module as their loader, so its path and `_load_pyfunc` must not change.

`spark_udf` converts each result by its type in the signature, and fails on some nulls. So a row
with no result gets an empty list in place of a list of lists or of structs, and has an `error`.
"""

import base64
import binascii
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ndspark.ml import serving
from ndspark.ml.answering.choosing import ERROR_COLUMN
from ndspark.ml.hub.mlflow_origin import import_mlflow
from ndspark.ml.publishing.signature import TEXT_PAIR
from ndspark.spark_ext.errors import UserError

MODEL_FILE = "model.onnx"

_NULL_INPUT = "an input is null."
_KEPT_MODELS = 2  # Each choice of params loads the model again, and the latest ones are kept.


def _load_pyfunc(folder: str) -> "ServedModel":
    return ServedModel(folder)


class ServedModel:
    """What MLflow calls, once it has checked the rows and the params against the signature."""

    def __init__(self, folder: str) -> None:
        mlflow = import_mlflow()
        self._types = mlflow.types.schema
        self._signature = mlflow.models.Model.load(folder).signature
        load = functools.partial(serving.load, f"{folder}/{MODEL_FILE}")
        self._load = functools.lru_cache(_KEPT_MODELS)(load)
        self._load()  # A server should fail as it starts, and not at its first request.

    def predict(self, data: pd.DataFrame, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        data = self._read(data)
        result = self._load(**self._options(params or {}))(data)
        # Among numbers, NaN is a value and not a null.
        has_null = data.select_dtypes(exclude="floating").isna().to_numpy().any(axis=1)
        result[ERROR_COLUMN] = np.where(has_null, _NULL_INPUT, result.get(ERROR_COLUMN))
        outputs = self._signature.outputs.inputs
        columns = {spec.name: self._column(result[spec.name], spec.type) for spec in outputs}
        return pd.DataFrame(columns, data.index)

    def _options(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keywords for `nd.load`: those params that differ from their defaults."""
        defaults = {spec.name: spec.default for spec in self._signature.params.params}
        options = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in params.items()
            if value != defaults[name]
        }
        if options.get("long_texts") == "chunks":
            raise UserError("chunks do not fit the model's signature. For those, use nd.load.")
        return options

    def _read(self, data: pd.DataFrame) -> pd.DataFrame:
        """Undo what MLflow does to some inputs, and refuse a photo that is not a file's bytes."""
        # `spark_udf` fills an optional column that it was not given with NaN. A null is None.
        if TEXT_PAIR in data and all(isinstance(cell, float) for cell in data[TEXT_PAIR]):
            data = data.drop(columns=TEXT_PAIR)
        specs = [spec for spec in self._signature.inputs.inputs if spec.name in data]
        # MLflow takes a dict of lists of texts for one row, whose cells are those lists.
        texts = [spec.name for spec in specs if spec.type == self._types.DataType.string]
        if len(data) == 1 and any(isinstance(data[name].iloc[0], list) for name in texts):
            data = pd.DataFrame(data.iloc[0].to_dict())
        for spec in specs:
            if spec.type != self._types.DataType.binary:
                continue
            # `nd.load` would open a text as a path, which a server's clients must not choose.
            if not all(isinstance(cell, bytes | bytearray) for cell in data[spec.name].dropna()):
                raise UserError(
                    f"each cell of {spec.name!r} must hold the bytes of a photo's file."
                )
            data = data.assign(**{spec.name: data[spec.name].map(_decoded, na_action="ignore")})
        return data

    def _column(self, column: pd.Series, kind: Any) -> Any:
        if not isinstance(kind, self._types.DataType):
            return np.fromiter((self._value(cell, kind) for cell in column), object, len(column))
        if kind.name in _NULLABLE and 0 < column.isna().sum() < len(column):
            array_class, dtype = _NULLABLE[kind.name]
            return array_class._from_sequence(column, dtype=dtype)
        return column.to_numpy()

    def _value(self, value: Any, kind: Any) -> Any:
        """Return a cell as plain lists, dicts and arrays."""
        types = self._types
        if isinstance(kind, types.Object):
            read = value.get if isinstance(value, dict) else functools.partial(getattr, value)
            return {p.name: self._value(read(p.name), p.dtype) for p in kind.properties}
        if isinstance(kind, types.Map):
            return {str(key): item for key, item in (value or {}).items()}
        if not isinstance(kind, types.Array) or isinstance(kind.dtype, types.DataType):
            return value
        if isinstance(value, np.ndarray):
            return value
        return [self._value(item, kind.dtype) for item in value or ()]


def _decoded(photo: bytes) -> bytes:
    """Decode base64, which MLflow's server leaves in requests of the forms inputs and instances.

    No photo's file is valid base64 itself.
    """
    try:
        return base64.b64decode(photo, validate=True)
    except binascii.Error:
        return photo


class _KeepsNulls:
    """A column that stays as it is when `spark_udf` casts it to a NumPy type that has no null.

    That cast would give the text "None", the flag False, or for whole numbers an error.
    """

    def astype(self: Any, dtype: Any, copy: bool = True) -> Any:
        if isinstance(dtype, np.dtype) and dtype.kind in "Uib" and self.isna().any():
            return self.copy()
        return super().astype(dtype, copy)  # type: ignore[misc]


class _NullableTexts(_KeepsNulls, pd.arrays.StringArray):
    pass


class _NullableIntegers(_KeepsNulls, pd.arrays.IntegerArray):
    pass


class _NullableFlags(_KeepsNulls, pd.arrays.BooleanArray):
    pass


_NULLABLE: dict[str, tuple[Any, Any]] = {
    "string": (_NullableTexts, pd.StringDtype("python")),
    "integer": (_NullableIntegers, pd.Int32Dtype()),
    "long": (_NullableIntegers, pd.Int64Dtype()),
    "boolean": (_NullableFlags, pd.BooleanDtype()),
}
