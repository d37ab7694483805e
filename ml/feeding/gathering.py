"""Take each batch's outputs apart, into one value for each row."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ndspark.ml.feeding.batch import Batch
from ndspark.ml.graph.model.binding import shape_text
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.graph.running.rows import Rows
from ndspark.spark_ext.errors import UserError

Result = Mapping[str, Any]  # a run's outputs by name


def split(batch: Batch, output: Output, result: Any) -> Rows:
    """Return one output for each real row of the batch, with no padding."""
    size, name = len(batch.mask), output.port.name
    if not (batch.stacked and output.has_rows) and size == 1:
        return [result]
    shape = (len(result),) if isinstance(result, list) else result.shape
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
    rows = result[: len(batch.rows)]
    along = [axis for axis in output.free if shape[axis : axis + 1] == (batch.width,)]
    if batch.lengths is None or not along:
        return rows
    return [
        row[tuple(slice(length if axis in along else None) for axis in range(1, len(shape)))]
        for row, length in zip(rows, batch.lengths, strict=True)
    ]


def in_order(batches: Sequence[Batch], parts: Sequence[Rows]) -> Rows:
    """Join the values of each batch's rows, in the order of the rows. Alike ones are stacked."""
    places = np.concatenate([batch.rows for batch in batches])
    order = None if (np.diff(places) > 0).all() else np.argsort(places)
    layouts = {part.shape[1:] if isinstance(part, np.ndarray) else None for part in parts}
    if len(layouts) == 1 and None not in layouts:
        joined = np.asarray(parts[0]) if len(parts) == 1 else np.concatenate(parts)
        return joined if order is None else joined[order]
    values = [value for part in parts for value in part]
    return values if order is None else [values[index] for index in order]


def gather(batches: Sequence[Batch], output: Output, results: Sequence[Result]) -> Rows:
    """Return one output of all the batches, for each row."""
    pairs = zip(batches, results, strict=True)
    return in_order(batches, [split(b, output, result[output.port.name]) for b, result in pairs])
