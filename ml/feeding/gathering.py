"""Split the outputs of batches into one value for each row, in the rows' original order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ndspark.ml.feeding.batch import Batch, RowFacts, move_axis, repeated
from ndspark.ml.graph.model.binding import shape_text
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.graph.running.rows import Rows
from ndspark.spark_ext.errors import UserError

RunResult = Mapping[str, Any]
"""The outputs of one run, by name. Each is an array, or a list for an ONNX sequence."""


def gather(batches: Sequence[Batch], output: Output, results: Sequence[RunResult]) -> Rows:
    """Return one output for every row of the batches. `results` has an entry for each batch."""
    parts = [
        split_rows(batch, output, result[output.port.name])
        for batch, result in zip(batches, results, strict=True)
    ]
    return in_order(batches, parts)


def split_rows(batch: Batch, output: Output, value: Any) -> Rows:
    """Split one output's value for a batch into its real rows, with the padding trimmed off."""
    size = len(batch.mask)
    if size == 1 and not (batch.stacked and output.has_rows):
        return [value]  # With no batch axis, the whole value belongs to the one row.
    value = rows_first(output, value)
    shape = (len(value),) if isinstance(value, list) else value.shape
    _check_batch_axis(output, shape, size)
    rows = value[: len(batch.rows)]
    padded_axes = [axis for axis in output.free if axis < len(shape) and shape[axis] == batch.width]
    if batch.lengths is None or not padded_axes:
        return rows
    later_axes = range(1, len(shape))
    trimmed = []
    for row, length in zip(rows, batch.lengths, strict=True):
        kept = tuple(slice(length if axis in padded_axes else None) for axis in later_axes)
        trimmed.append(row[kept])
    return trimmed


def with_trimmed_tokens(rows: Rows, output: Output, facts: Sequence[RowFacts]) -> Rows:
    """Put zeros where pad tokens were not fed, so that an output lines up with its row's tokens."""
    if not output.free or not any(sum(of_row.trimmed) for of_row in facts):
        return rows
    padded = []
    for row, of_row in zip(rows, facts, strict=True):
        fed = (0 if of_row.tokens is None else len(of_row.tokens)) - sum(of_row.trimmed)
        widths = [
            of_row.trimmed if axis in output.free and size == fed else (0, 0)
            for axis, size in enumerate(np.shape(row), start=1)
        ]
        padded.append(np.pad(row, widths))
    return padded


def rows_first(output: Output, value: Any) -> Any:
    """Return an output's value for a batch, with the batch axis in front."""
    return move_axis(value, output.batch_axis, 0) if output.batch_axis else value


def as_copies_of(output: Output, value: Any, row: int) -> Any:
    """Return an output's value as if all rows had that of `row`. It holds only that row's data."""
    if isinstance(value, list):
        return value[row : row + 1] * len(value)
    rows = rows_first(output, value)
    if not rows.ndim or len(rows) <= max(row, 1):
        return value
    return move_axis(repeated(rows[row : row + 1].copy(), len(rows)), 0, output.batch_axis)


def _check_batch_axis(output: Output, shape: tuple[int, ...], size: int) -> None:
    """Refuse an output whose first axis does not count the `size` rows of its batch."""
    name = output.port.name
    if size == 1 and shape[:1] != (1,):
        raise UserError(
            f"the output {name!r} has shape {shape_text(shape)} for one row, "
            f"but as {output.port} its first axis should count rows. Give that axis its own name."
        )
    if shape[:1] != (size,) or not output.has_rows:
        raise UserError(
            f"the output {name!r} has shape {shape_text(shape)} for a batch of "
            f"{size} rows, expected its first axis to count them."
        )


def facts_in_order(batches: Sequence[Batch]) -> list[RowFacts]:
    """Return the facts of each of the model's rows, in the order that the rows came in."""
    return list(in_order(batches, [list(batch.facts) for batch in batches]))


def in_order(batches: Sequence[Batch], parts: Sequence[Rows]) -> Rows:
    """Join the values of several batches, and put them in the order that the rows came in.

    `parts` has, for each batch, a value for each real row. The result is one array if all the
    parts are arrays with rows of one shape, and otherwise a list.
    """
    row_indices = np.concatenate(
        [batch.rows if batch.model_rows is None else batch.model_rows for batch in batches]
    )
    is_sorted = (np.diff(row_indices) > 0).all()
    row_shapes = {part.shape[1:] if isinstance(part, np.ndarray) else None for part in parts}
    if len(row_shapes) == 1 and None not in row_shapes:
        joined = np.asarray(parts[0]) if len(parts) == 1 else np.concatenate(parts)
        return joined if is_sorted else joined[np.argsort(row_indices)]
    values = [value for part in parts for value in part]
    return values if is_sorted else [values[index] for index in np.argsort(row_indices)]
