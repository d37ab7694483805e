"""Run a model on rows of any shapes: in batches where it allows that, and else one by one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort

from ml.graph import binding
from ml.graph.axes import Output
from ml.graph.binding import Port
from spark_ext.errors import UserError

Rows = np.ndarray | list[Any]  # stacked if they are alike

_BATCH_BYTES = 2**17  # of inputs. Larger batches push a network's activations out of the cache.
_FEWEST = 4


def takes_whole(port: Port, cell: tuple[int, ...]) -> bool:
    """Say whether the input has no batch axis, so that one cell is all of it."""
    return binding.row_shape(port, cell) is None and port.takes(cell)


@dataclass(frozen=True)
class RowPlan:
    """How columns go through a model. It is plain data, so it can be sent to another process."""

    inputs: Mapping[Port, str]  # the column for each
    outputs: Sequence[Output]
    batch_size: int | None = None
    most_rows: int = 64  # in a batch whose size is chosen here

    def run(self, session: ort.InferenceSession, columns: Mapping[str, Rows]) -> list[Rows]:
        """Return each output for every row. There must be a row, and none may be null."""
        used = {name: columns[name] for name in self.inputs.values()}
        if all(isinstance(rows, np.ndarray) for rows in used.values()):
            return self._run_alike(session, {name: np.asarray(r) for name, r in used.items()})
        groups = defaultdict(list)
        for index, cells in enumerate(zip(*used.values(), strict=True)):
            groups[tuple(map(_layout, used, cells))].append(index)
        results: list[Rows] = [[None] * sum(map(len, groups.values())) for _ in self.outputs]
        for indices in groups.values():
            alike = {name: np.stack([rows[i] for i in indices]) for name, rows in used.items()}
            for result, part in zip(results, self._run_alike(session, alike), strict=True):
                for index, cell in zip(indices, part, strict=True):
                    result[index] = cell
        return results

    def _run_alike(
        self, session: ort.InferenceSession, columns: Mapping[str, np.ndarray]
    ) -> list[Rows]:
        feeds, batched = {}, []
        for port, name in self.inputs.items():
            if takes_whole(port, columns[name].shape[1:]):
                feeds[port.name] = binding.cast(columns[name], port, column=name)
            else:
                feeds[port.name] = binding.conform(columns[name], port, column=name)
                batched.append(port)
        fixed = binding.fixed_batch(batched) or 1
        if len(batched) == len(feeds) and not any(output.alone for output in self.outputs):
            names = [output.port.name for output in self.outputs]
            try:
                return list(binding.run_rows(session, feeds, names, batch_size=self._size(feeds)))
            except UserError:  # many exports name a batch axis and yet take only one row
                if fixed > 1:
                    raise
        elif fixed > 1:
            raise UserError(
                f"the model takes exactly {fixed} rows, but one of its inputs or outputs has no "
                "batch axis. Leave that output out, or export the model with a batch of one."
            )
        return self._run_each(session, feeds, {port.name for port in batched})

    def _size(self, feeds: Mapping[str, np.ndarray]) -> int:
        row_bytes = max(1, sum(rows[:1].nbytes for rows in feeds.values()))
        return self.batch_size or min(max(_BATCH_BYTES // row_bytes, _FEWEST), self.most_rows)

    def _run_each(
        self, session: ort.InferenceSession, feeds: Mapping[str, np.ndarray], batched: set[str]
    ) -> list[Rows]:
        names = [output.port.name for output in self.outputs]
        rows = []
        for i in range(len(next(iter(feeds.values())))):
            row = {
                n: cells[i : i + 1] if n in batched else cells[i, ...] for n, cells in feeds.items()
            }
            results = zip(self.outputs, binding.run(session, row, names), strict=True)
            rows.append([_only_row(o, r) if batched and o.has_rows else r for o, r in results])
        return [list(cells) for cells in zip(*rows, strict=True)]


def _layout(column: str, cell: Any) -> tuple[np.dtype, tuple[int, ...]]:
    if isinstance(cell, str):
        return np.dtype(object), ()
    if not isinstance(cell, np.ndarray | np.generic):
        raise UserError(
            f"column {column!r} has a row that is no tensor: it holds nulls or lists of unequal "
            "lengths. Fill or pad them."
        )
    return cell.dtype, cell.shape


def _only_row(output: Output, result: Any) -> Any:
    if np.shape(result)[:1] != (1,):
        raise UserError(
            f"the output {output.port.name!r} has shape {list(np.shape(result))} for one row, "
            f"but as {output.port} its first axis should count rows. Give that axis its own name."
        )
    return result[0]
