"""Turn sampled rows into the batches that a model takes: checked, preprocessed and padded."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import onnx

from compress.workspace import Batch
from ml.graph import binding, runtime
from ml.graph.binding import Port
from spark_ext.errors import UserError, unknown

Row = Mapping[str, Any]


class Source(Protocol):
    columns: list[str]

    def sample(
        self, inputs: Sequence[str], label: str | None, limit: int, seed: int
    ) -> tuple[int, Iterator[Row]]: ...


def wanted_columns(inputs: Sequence[str], label: str | None) -> list[str]:
    return list(dict.fromkeys(inputs if label is None else [*inputs, label]))


class ArraySource:
    """Columns in memory: one array, or a mapping of arrays or of lists of rows."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, np.ndarray | list):
            data = {"data": data}
        if not hasattr(data, "keys"):
            raise UserError(
                f"data is a {type(data).__name__}, expected a table's URI, a DataFrame, an array, "
                "or a dict of arrays."
            )
        self._data, self.columns = data, list(data.keys())
        if not all(isinstance(name, str) for name in self.columns):
            raise UserError("the columns of data need names. Give a plain matrix as an array.")

    def sample(
        self, inputs: Sequence[str], label: str | None, limit: int, seed: int
    ) -> tuple[int, Iterator[Row]]:
        found = {name: self._data[name] for name in wanted_columns(inputs, label)}
        values = {n: c if isinstance(c, list) else np.atleast_1d(c) for n, c in found.items()}
        lengths = {name: len(column) for name, column in values.items()}
        if len(set(lengths.values())) > 1:
            raise UserError(f"the columns have {lengths} rows, expected the same number in each.")
        order = np.random.default_rng(seed).permutation(max(lengths.values()))
        rows = ({name: column[index] for name, column in values.items()} for index in order)
        complete = (row for row in rows if all(cell is not None for cell in row.values()))
        filled = (row for row in complete if any(_cell(row, name).size for name in inputs))
        chosen = list(itertools.islice(filled, limit))
        return len(chosen), iter(chosen)


def is_mask(port: Port) -> bool:
    """Say whether an input is an attention mask. A padding mask has the opposite sense."""
    name = port.name.lower()
    return "mask" in name and "pad" not in name and len(port.shape or (0, 0)) == 2


def pre_matches(pre: onnx.ModelProto, ports: Sequence[Port]) -> list[tuple[str, str]]:
    """Pair the outputs of a preprocessing graph with inputs: by name, or else the only way."""
    outputs = binding.model_outputs(pre)
    if named := [(o.name, port.name) for o in outputs for port in ports if o.name == port.name]:
        return named
    pairs = [(output, port) for output in outputs for port in ports]
    if len(pairs) > 1:
        pairs = [
            (o, p) for o, p in pairs if o.dtype == p.dtype and p.takes(o.shape or p.shape or ())
        ]
    if len(pairs) != 1:
        made, taken = (", ".join(f"{p.name} ({p})" for p in side) for side in (outputs, ports))
        raise UserError(
            f"cannot tell how the preprocessing graph's outputs, {made}, feed the model's inputs, "
            f"{taken}. Name each output as the input that it feeds."
        )
    return [(pairs[0][0].name, pairs[0][1].name)]


class Feeder:
    """Knows which column feeds which input, through `pre` if there is one."""

    def __init__(
        self,
        ports: Sequence[Port],
        columns: Sequence[str],
        inputs: binding.Inputs,
        label: str | None,
        pre: onnx.ModelProto | None,
    ) -> None:
        if label is not None and label not in columns:
            raise unknown("column", label, columns)
        for port in ports:
            first, *others = ("batch" in str(dim).lower() for dim in port.shape or [None])
            if any(others) and not first:
                raise UserError(
                    f"the model's input {port.name!r} takes {port}, and rows can only be fed "
                    "along the first axis. Export it with the batch first, or give no data."
                )
        self._ports, self.label = ports, label
        self._ragged: set[str] = set()  # the inputs whose rows have been seen to differ in shape
        self._matches = pre_matches(pre, ports) if pre else []
        self._raw = binding.model_inputs(pre) if pre else []
        self._pre = runtime.make_session(pre, threads=1) if pre else None
        made = {name for _, name in self._matches}
        fed = [*self._raw, *(port for port in ports if port.name not in made)]
        named = [inputs] if isinstance(inputs, str) else list((inputs or {}).values())
        offered = [name for name in columns if name != label or name in named]
        self.columns = binding.bind(fed, columns if set(named) - {*columns} else offered, inputs)

    def batches(self, rows: Sequence[Row], size: int) -> list[Batch]:
        """Rows of unlike shapes share a batch only if padding cannot change their outputs."""
        cells = {
            name: [_cell(row, column) for row in rows] for name, column in self.columns.items()
        }
        cells.update(self._preprocessed(cells))
        self._ragged.update(name for name in cells if len({c.shape for c in cells[name]}) > 1)
        labels = None if self.label is None else [_cell(row, self.label) for row in rows]
        masked, groups = any(map(is_mask, self._ports)), dict[Any, list[int]]()
        for index in range(len(rows)):
            shapes = [(port, cells[port.name][index].shape) for port in self._ports]
            key = tuple(s[masked or self._fixed_length(p, cells[p.name]) > 0 :] for p, s in shapes)
            groups.setdefault(key, []).append(index)
        fixed = binding.fixed_batch(self._ports)
        lengths = [sum(cells[p.name][row].size for p in self._ports) for row in range(len(rows))]
        picks = []
        for group in groups.values():
            # Small batches of like lengths need little padding, and a few still span all lengths.
            ragged = len({lengths[index] for index in group}) > 1
            step = fixed or (max(size // 4, 1) if ragged else size)
            group.sort(key=lengths.__getitem__)
            picks += [group[start : start + step] for start in range(0, len(group), step)]
        return [self._batch(cells, labels, pick, fixed or len(pick)) for pick in sorted(picks)]

    def _fixed_length(self, port: Port, cells: Sequence[np.ndarray]) -> int:
        """Return the length to which a ragged token column must be padded, if it is fixed."""
        length = port.shape[1] if port.shape and len(port.shape) == 2 else None
        if not isinstance(length, int) or cells[0].ndim != 1:
            return 0
        tokens = is_mask(port) or (port.dtype is not None and port.dtype.kind == "i")
        short = port.name in self._ragged or any(map(is_mask, self._ports))
        return length if tokens and short else 0

    def _preprocessed(self, cells: dict[str, list[np.ndarray]]) -> dict[str, list[np.ndarray]]:
        if self._pre is None:
            return {}
        count = len(next(iter(cells.values())))
        alike = all(len({cell.shape for cell in cells[port.name]}) == 1 for port in self._raw)
        names, step = [name for name, _ in self._matches], count if alike else 1
        made: dict[str, list[np.ndarray]] = {name: [] for _, name in self._matches}
        for start in range(0, count, step):
            feeds = {
                port.name: binding.conform(
                    cells[port.name][start : start + step], port, column=self.columns[port.name]
                )
                for port in self._raw
            }
            results = binding.run_rows(self._pre, feeds, names, batch_size=32)
            for (output, name), result in zip(self._matches, results, strict=True):
                _check_finite(result, f"the preprocessing graph's output {output!r}")
                made[name].extend(result)
        return made

    def _batch(
        self,
        cells: dict[str, list[np.ndarray]],
        labels: list[np.ndarray] | None,
        pick: list[int],
        size: int,
    ) -> Batch:
        mask = np.arange(size) < len(pick)
        rows, pick, feeds = mask, pick + pick[-1:] * (size - len(pick)), {}
        made = {name: f"{output}, from the preprocessing graph" for output, name in self._matches}
        for port in self._ports:
            values = [cells[port.name][index] for index in pick]
            lengths = np.array([len(value) if value.ndim else 0 for value in values])
            length = max(self._fixed_length(port, cells[port.name]), lengths.max())
            if (lengths < length).any():
                rest = [(0, 0)] * (values[0].ndim - 1)
                values = [np.pad(value, [(0, length - len(value)), *rest]) for value in values]
                if mask.ndim == 1:
                    mask = rows[:, None] & (np.arange(length) < lengths[:, None])
            column = made.get(port.name) or self.columns[port.name]
            feeds[port.name] = binding.conform(
                values, port, column=column, strict=not is_mask(port)
            )
        for port in filter(is_mask, self._ports[::-1]):
            if feeds[port.name].ndim == 2 and feeds[port.name].max(initial=0) == 1:
                mask = rows[:, None] & (feeds[port.name] == 1)
        if labels and len({labels[index].shape for index in pick}) > 1:
            raise UserError(f"the labels in {self.label!r} differ in shape, expected one a row.")
        return Batch(feeds, mask, np.stack([labels[index] for index in pick]) if labels else None)


def _cell(row: Row, column: str) -> np.ndarray:
    try:
        cell = np.asarray(row[column])
    except ValueError:
        raise UserError(f"column {column!r} holds lists of unequal lengths within a row.") from None
    if cell.dtype.kind == "O" and not all(isinstance(value, str) for value in cell.flat):
        raise UserError(f"column {column!r} holds nulls or values that are no tensor within a row.")
    _check_finite(cell, f"column {column!r}")
    return cell


def _check_finite(array: np.ndarray, what: str) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        found = "NaN" if np.isnan(array).any() else "infinity"
        raise UserError(f"{what} holds {found}, expected finite values. Drop or fill those rows.")
