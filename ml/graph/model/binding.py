"""Describe a model's inputs and outputs, bind columns to the inputs, and fit batches to them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort

from ndspark.spark_ext.errors import UserError, unknown

Dim = int | str | None  # an axis's fixed size, or its name, or None if nothing is known of it
Inputs = Mapping[str, str] | str | None  # a column for each input, or the only input's column


@dataclass(frozen=True)
class Port:
    """An input or output of a model."""

    name: str
    dtype: np.dtype | None  # None if it is no tensor, but a sequence or a map
    shape: tuple[Dim, ...] | None  # None if its rank is unknown

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> "Port":
        tensor = value.type.tensor_type
        if not tensor.elem_type:
            return cls(value.name, None, None)
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        if not tensor.HasField("shape"):
            return cls(value.name, dtype, None)
        return cls(value.name, dtype, tuple(_read_dim(dim) for dim in tensor.shape.dim))

    @property
    def fixed_batch(self) -> int | None:
        """The size of the first axis, if the export fixed it."""
        return self.shape[0] if self.shape and isinstance(self.shape[0], int) else None

    def takes(self, shape: Sequence[Dim]) -> bool:
        """Say whether a tensor of this shape fits. An axis with a name or no size fits any."""
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        return all(
            size == expected
            for size, expected in zip(shape, self.shape, strict=True)
            if isinstance(size, int) and isinstance(expected, int)
        )

    def __str__(self) -> str:
        if self.dtype is None:
            return "not a tensor"
        return f"{dtype_text(self.dtype)} {shape_text(self.shape)}"


def _read_dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.dim_value > 0:  # Some exporters write -1 or 0 for an axis of any size.
        return dim.dim_value
    return dim.dim_param or None


def dtype_text(dtype: np.dtype) -> str:
    """Return a type as messages show it."""
    return "string" if dtype.kind in "OU" else dtype.name


def list_ports(ports: Iterable[Port]) -> str:
    """Name each port with its type and shape, for a message."""
    return ", ".join(f"{port.name} ({port})" for port in ports)


def shape_text(shape: Sequence[Dim] | None) -> str:
    """Return a shape as messages show it, such as `[N, 3, ?]`."""
    if shape is None:
        return "[...]"
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in shape) + "]"


def model_inputs(model: onnx.ModelProto) -> list[Port]:
    """Return the inputs that must be fed. Old exports list their weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    weights.update(tensor.values.name for tensor in model.graph.sparse_initializer)
    return [Port.of(value) for value in model.graph.input if value.name not in weights]


def model_outputs(model: onnx.ModelProto) -> list[Port]:
    return [Port.of(value) for value in model.graph.output]


def bind(ports: Sequence[Port], columns: Iterable[str], inputs: Inputs = None) -> dict[str, str]:
    """Return the column for each input, in the model's order.

    An input that `inputs` leaves out takes the column of its own name, or else the only column
    if the model has one input. Leave out of `columns` what cannot be an input, such as the label.
    """
    columns = list(columns)
    chosen = _chosen_columns(ports, columns, inputs)
    bound = {}
    for port in ports:
        name = port.name
        if name in chosen:
            bound[name] = chosen[name]
        elif name in columns:
            bound[name] = name
        elif len(ports) == 1 and len(columns) == 1:
            bound[name] = columns[0]
        else:
            raise UserError(
                f"no column was given for the input {name!r}. "
                f"The model's inputs are: {_list_ports(ports)}. "
                f"The columns are: {', '.join(columns) or 'none'}. "
                f"Choose one with --input {name}=COLUMN, or inputs={{{name!r}: COLUMN}}."
            )
    return bound


def _chosen_columns(ports: Sequence[Port], columns: list[str], inputs: Inputs) -> Mapping[str, str]:
    """Check the user's choice of columns, and return it as a mapping from inputs."""
    if inputs is None:
        return {}
    names = [port.name for port in ports]
    if isinstance(inputs, str):
        if len(ports) != 1:
            raise UserError(
                f"one column was given, but the model's inputs are: {_list_ports(ports)}. "
                "Name a column for each input, as NAME=COLUMN."
            )
        inputs = {names[0]: inputs}
    if not isinstance(inputs, Mapping):
        raise UserError(f"inputs is {inputs!r}, expected {{model input: column}} or one column.")
    for name, column in inputs.items():
        if name not in names:
            raise unknown("model input", name, names)
        if column not in columns:
            raise unknown("column", column, columns)
    return inputs


def _list_ports(ports: Sequence[Port]) -> str:
    return ", ".join(f"{port.name} ({port})" for port in ports) or "none"


def row_shape(port: Port, cell: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the shape that a cell takes as one row of a batch for `port`, or None if none fits."""
    candidates = [cell]
    if cell[:1] == (1,):  # The cell may have a batch axis of its own.
        candidates.append(cell[1:])
    if not cell:  # A scalar may stand for a vector of one element.
        candidates.append((1,))
    return next((shape for shape in candidates if port.takes((None, *shape))), None)


def _mismatch_error(rows: np.ndarray, port: Port, column: str, hint: str) -> UserError:
    return UserError(
        f"column {column!r} holds {dtype_text(rows.dtype)} {shape_text(rows.shape[1:])} in each "
        f"row, but the model's input {port.name!r} takes {port}. {hint}"
    )


def cast(rows: np.ndarray, port: Port, *, column: str, strict: bool = False) -> np.ndarray:
    """Convert rows to an input's dtype. Refuse to lose more of a value than float rounding does.

    With `strict`, also refuse integers for an input of floats.
    """
    dtype = port.dtype
    if rows.dtype == dtype:
        return rows
    if dtype is not None and dtype.kind == "O" and rows.dtype.kind == "U":
        return rows.astype(object)
    # For each of NumPy's kinds of dtype, these are the kinds that may be converted to it.
    convertible_kinds = {"f": "f" if strict else "fiub", "i": "iub", "u": "iub"}
    if dtype is None or rows.dtype.kind not in convertible_kinds.get(dtype.kind, ""):
        hint = "Convert the column, or put a preprocessing graph before the model."
        raise _mismatch_error(rows, port, column, hint)
    with np.errstate(over="ignore"):
        converted = rows.astype(dtype)
    if _has_overflowed(rows, converted):
        hint = f"Its values, {np.nanmin(rows)} to {np.nanmax(rows)}, do not fit {dtype.name}."
        raise _mismatch_error(rows, port, column, hint)
    return converted


def _has_overflowed(original: np.ndarray, converted: np.ndarray) -> bool:
    if converted.dtype.kind == "f":
        if np.isfinite(converted).all():  # This is the usual case, and takes only one pass.
            return False
        return bool((np.isinf(converted) & np.isfinite(original)).any())
    if not original.size:
        return False
    limits = np.iinfo(converted.dtype)
    return int(original.min()) < limits.min or int(original.max()) > limits.max


def conform(
    batch: np.ndarray | Sequence[np.ndarray], port: Port, *, column: str, strict: bool = False
) -> np.ndarray:
    """Return a batch, or a list of its rows, as the `(rows, ...)` tensor that `port` takes.

    Integers are converted to floats unless `strict`, which catches pixels that were not scaled.
    Any number of rows will do, even if the export fixed a batch size.
    """
    if not isinstance(batch, np.ndarray):
        shapes = list(dict.fromkeys(np.shape(cell) for cell in batch))
        if len(shapes) > 1:
            raise UserError(
                f"column {column!r} holds rows of shapes {shape_text(shapes[0])} and "
                f"{shape_text(shapes[1])}, expected one shape. Resize or pad them."
            )
        batch = np.asarray(batch)
    shape = row_shape(port, batch.shape[1:])
    if shape is None:
        hint = "Its first axis counts rows. Reshape the column, or put a graph that does before it."
        raise _mismatch_error(batch, port, column, hint)
    rows = cast(batch, port, column=column, strict=strict)
    return np.ascontiguousarray(rows.reshape(len(rows), *shape))


def fixed_batch(ports: Iterable[Port]) -> int | None:
    """Return the batch size that the export fixed, if it fixed one."""
    return next((port.fixed_batch for port in ports if port.fixed_batch), None)


def run(
    session: ort.InferenceSession, feeds: Mapping[str, np.ndarray], outputs: Sequence[str] | None
) -> list[np.ndarray]:
    """Run the model once. If it fails, raise a `UserError` that describes the inputs."""
    try:
        return list(session.run(outputs, feeds))
    except Exception as error:  # onnxruntime's exceptions share no narrower base class.
        inputs = ", ".join(
            f"{name} {dtype_text(array.dtype)} {list(array.shape)}" for name, array in feeds.items()
        )
        raise UserError(f"the model failed on {inputs}: {' '.join(str(error).split())}") from None
