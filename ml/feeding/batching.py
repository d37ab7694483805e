"""Group rows of tensors into batches.

Rows of different shapes go into different batches. The exception is sequences such as tokens, which
are padded if the model takes a fixed length, or has a mask and `shares_padding` allows it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ndspark.ml.feeding import batch_sizes, fixed_sizes
from ndspark.ml.feeding.batch import Batch, RowFacts, move_axis
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.graph.running.rows import InputAxes, Rows
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.numeric.padding import stack_padded

_NO_FACTS = RowFacts()


def is_mask(port: Port) -> bool:
    """Say whether an input is an attention mask. A padding mask is not: its 1 means "ignore"."""
    name = port.name.lower()
    may_be_matrix = not port.shape or len(port.shape) == 2
    return "mask" in name and "pad" not in name and may_be_matrix


def no_batch_axis_error(fixed_size: int) -> UserError:
    return UserError(
        f"the model takes exactly {fixed_size} rows, but one of its inputs or outputs has no "
        "batch axis. Leave that output out, or export the model with a batch of one."
    )


class _InputPadding(NamedTuple):
    """How one input of a batch was padded."""

    lengths: np.ndarray  # The length of each row before padding, filler rows included.
    width: int  # The length of every row after padding.


@dataclass
class Batcher:
    """Makes the batches for one graph's inputs. It can be pickled."""

    inputs: InputAxes

    column_names: Mapping[str, str]
    """For each input, the column that an error about it should name."""

    tiny_model: bool = False
    """Whether the graph is so small that it should get larger batches than usual."""

    pad_values: Mapping[str, int] = field(default_factory=dict)
    """For each input that a tokeniser feeds, the value that pads it."""

    strict: bool = False
    """Whether the rows are a sample that a model is fitted to. See `Feeder`."""

    shares_padding: bool = True
    """Whether sequences of different lengths may share a batch, if there is a mask."""

    unbatched_inputs: set[str] = field(default_factory=set)
    """The inputs that the rows so far have shown to have no batch axis."""

    _ragged_inputs: set[str] = field(default_factory=set)
    """The inputs whose cells have so far differed in shape. Only `strict` tracks them."""

    def __post_init__(self) -> None:
        self.ports = self.inputs.batch_first
        fixed_sizes.check_ports(self.ports, padded=self.pad_values)

    def batches(
        self, cells: Mapping[str, Rows], size: int | None, facts: Sequence[RowFacts] = ()
    ) -> list[Batch]:
        """Batch the cells of each input, `size` rows at a time unless the export fixed that."""
        if not len(cells[self.ports[0].name]):
            return []
        if self.strict:
            self._note_ragged_inputs(cells)
        else:
            self._note_unbatched_inputs(cells)
        min_lengths = {}  # It has an entry for each input that may be padded.
        for port in self.ports:
            min_length = self._min_padded_length(port, cells[port.name][0])
            if min_length is not None:
                min_lengths[port.name] = min_length
        rows_of_batches = []
        for group in self._group_by_shape(cells, min_lengths):
            rows_of_batches += self._split_group(cells, group, size, min_lengths)
        # Some callers use only the first few batches, which should not all hold short texts.
        rows_of_batches.sort(key=lambda rows: rows[0])
        return [self._make_batch(cells, rows, min_lengths, facts) for rows in rows_of_batches]

    def _note_ragged_inputs(self, cells: Mapping[str, Rows]) -> None:
        for name, rows in cells.items():
            if len(_cell_shapes(rows)) > 1:
                self._ragged_inputs.add(name)

    def _note_unbatched_inputs(self, cells: Mapping[str, Rows]) -> None:
        """Remember the inputs that a single cell fills, since those have no batch axis.

        Not every cell shows that. For an input of [time, 4], a cell of [1, 4] could also be a row.
        """
        for port in self.ports:
            if port.name in self.pad_values:
                continue
            shapes = _cell_shapes(cells[port.name])
            if any(self.inputs.lacks_batch_axis(port.name, shape) for shape in shapes):
                self.unbatched_inputs.add(port.name)

    def _is_whole_input(self, port: Port, cell: np.ndarray) -> bool:
        """Say whether a cell is fed to an input as it is, with no batch axis."""
        name = port.name
        return name in self.unbatched_inputs and self.inputs.ports[name].takes(np.shape(cell))

    def _min_padded_length(self, port: Port, cell: np.ndarray) -> int | None:
        """Return the least length to pad an input to, or None if it must not be padded.

        That is the length that the export fixed, or else 0. A batch is padded to its longest row
        in any case. `cell` is an example of the input.
        """
        has_mask = any(map(is_mask, self.ports))
        declared_length = port.shape[1] if port.shape and len(port.shape) == 2 else None
        fixed_length = declared_length if isinstance(declared_length, int) else None
        if port.name in self.pad_values:
            if fixed_length is not None:
                return fixed_length
            return 0 if has_mask else None

        # Tensors that come from a table are padded only in a strict sample.
        is_empty_cache = 0 in np.shape(cell)[1:]
        if not self.strict or np.ndim(cell) == 0 or is_empty_cache:
            return None
        holds_tokens = is_mask(port) or (port.dtype is not None and port.dtype.kind == "i")
        may_be_short = has_mask or port.name in self._ragged_inputs
        if fixed_length is not None and np.ndim(cell) == 1 and holds_tokens and may_be_short:
            return fixed_length
        return 0 if has_mask else None

    def _group_by_shape(
        self, cells: Mapping[str, Rows], min_lengths: Mapping[str, int]
    ) -> list[np.ndarray]:
        """Return the indices of each group of rows that can be stacked, once they are padded."""
        # The rows of an array have one dtype and shape already, so only lists can differ.
        listed = [name for name, rows in cells.items() if isinstance(rows, list)]
        if not listed:
            return [np.arange(len(cells[self.ports[0].name]))]
        layouts = []
        for name in listed:
            may_differ = name in min_lengths and (self.shares_padding or min_lengths[name] > 0)
            first_compared_axis = 1 if may_differ else 0
            layouts.append([(cell.dtype, cell.shape[first_compared_axis:]) for cell in cells[name]])
        groups = defaultdict(list)
        for index, row_layout in enumerate(zip(*layouts, strict=True)):
            groups[row_layout].append(index)
        return [np.asarray(indices) for indices in groups.values()]

    def _split_group(
        self,
        cells: Mapping[str, Rows],
        group: np.ndarray,
        size: int | None,
        min_lengths: Mapping[str, int],
    ) -> list[np.ndarray]:
        """Split a group into the row indices of each batch. Sequences are sorted by length."""
        first_row = [np.asarray(cells[port.name][group[0]]) for port in self.ports]
        if any(map(self._is_whole_input, self.ports, first_row)):
            return list(group[:, None])  # Each row is a batch of its own.
        fixed_size = binding.fixed_batch(self.ports)
        size = fixed_size or size
        sequence_inputs = list(min_lengths or self.pad_values)
        if sequence_inputs:
            lengths = np.array([max(len(cells[n][row]) for n in sequence_inputs) for row in group])
            order = np.argsort(lengths, kind="stable")
            group, lengths = group[order], lengths[order]
            if size is None:
                padded_lengths = np.maximum(lengths, max(min_lengths.values(), default=0))
                return np.split(group, batch_sizes.text_batch_starts(padded_lengths.tolist()))
            if self.strict and lengths[0] < lengths[-1] and not fixed_size:
                # In a small sample few rows have similar lengths, so smaller batches pad less.
                size = max(size // 4, 1)
        if size is None:
            row_bytes = sum(cell.nbytes for cell in first_row)
            size = batch_sizes.rows_per_batch(row_bytes, self.tiny_model)
        return [group[start : start + size] for start in range(0, len(group), size)]

    def _make_batch(
        self,
        cells: Mapping[str, Rows],
        rows: np.ndarray,
        min_lengths: Mapping[str, int],
        facts: Sequence[RowFacts],
    ) -> Batch:
        """Pad and stack the rows that have these indices."""
        batched = [p for p in self.ports if not self._is_whole_input(p, cells[p.name][rows[0]])]
        fixed_size = binding.fixed_batch(batched)
        size = fixed_size or len(rows)
        if len(batched) < len(self.ports) and size > 1:
            raise no_batch_axis_error(size)
        if self.inputs.doubt and len(batched) == len(self.ports):
            raise UserError(self.inputs.doubt)
        if size > len(rows):
            fixed_sizes.check_filling(size, [cells[port.name][rows[0]] for port in batched])

        feeds = {}
        paddings = {}
        for port in self.ports:
            values = _take_rows(cells[port.name], rows, size)
            if port.name in min_lengths:
                values, padding = self._pad(port.name, values, min_lengths[port.name])
                if padding is not None:
                    paddings[port.name] = padding
            feeds[port.name] = self._to_feed(port, values, has_batch_axis=port in batched)

        # The first input that was padded stands for the batch, and outputs are trimmed by it.
        padding = next(iter(paddings.values()), None)
        trimmable = [
            name
            for name, other in paddings.items()
            if padding and min_lengths[name] == 0 and np.array_equal(other.lengths, padding.lengths)
        ]
        mask = self._make_mask(feeds, batched, np.arange(size) < len(rows), padding)
        batch_axes = {port.name: axis for port in batched if (axis := self.inputs.axes[port.name])}
        for name, axis in batch_axes.items():
            feeds[name] = move_axis(feeds[name], 0, axis)
        return Batch(
            feeds=feeds,
            mask=mask,
            rows=rows,
            facts=[facts[row] for row in rows] if facts else [_NO_FACTS] * len(rows),
            lengths=padding.lengths[: len(rows)] if padding else None,
            width=padding.width if padding else 0,
            trimmable_inputs=tuple(trimmable),
            stacked=bool(batched),
            fixed_size=fixed_size or 1,
            batch_axes=batch_axes,
        )

    def _pad(self, name: str, values: Rows, min_length: int) -> tuple[Rows, _InputPadding | None]:
        """Pad one input's rows to one length. The second result is None if none was too short."""
        lengths = np.array([len(value) for value in values])
        width = max(min_length, int(lengths.max()))
        if name in self.pad_values:
            width = max(width, 1)  # An empty text may have no tokens, which models fail on.
        if (lengths == width).all():
            return values, None
        padded = stack_padded(values, self.pad_values.get(name, 0), min_length=width)
        return padded, _InputPadding(lengths, width)

    def _to_feed(self, port: Port, values: Rows, *, has_batch_axis: bool) -> np.ndarray:
        """Stack one input's rows, and give them the dtype and the shape that it takes."""
        stacked = values if isinstance(values, np.ndarray) else np.stack(values)
        column = self.column_names[port.name]
        if not has_batch_axis:
            return binding.cast(stacked, port, column=column)[0, ...]
        strict = self.strict and not is_mask(port)  # Integers may always feed a float mask.
        return binding.conform(stacked, port, column=column, strict=strict)

    def _make_mask(
        self,
        feeds: Mapping[str, np.ndarray],
        batched: Sequence[Port],
        is_real_row: np.ndarray,
        padding: _InputPadding | None,
    ) -> np.ndarray:
        """Return `Batch.mask`, which flags each token if the rows have tokens, or else each row."""
        # An attention mask comes first, since it also knows of padding that the cells came with.
        for port in filter(is_mask, batched):
            attention_mask = feeds[port.name]
            if attention_mask.ndim == 2 and attention_mask.max(initial=0) == 1:
                return is_real_row[:, None] & (attention_mask == 1)
        if padding:
            return is_real_row[:, None] & (np.arange(padding.width) < padding.lengths[:, None])
        if self.pad_values:
            tokens = feeds[next(iter(self.pad_values))]
            return np.repeat(is_real_row[:, None], tokens.shape[1], axis=1)
        return is_real_row


def _cell_shapes(rows: Rows) -> set[tuple[int, ...]]:
    return {rows.shape[1:]} if isinstance(rows, np.ndarray) else {cell.shape for cell in rows}


def _take_rows(column: Rows, rows: np.ndarray, size: int) -> Rows:
    """Return the cells at these indices, with the last one repeated until there are `size`."""
    if size != len(rows):
        rows = np.pad(rows, (0, size - len(rows)), "edge")
    if not isinstance(column, np.ndarray):
        return [column[row] for row in rows]
    if (rows[1:] == rows[:-1] + 1).all():
        return column[rows[0] : rows[-1] + 1]  # A slice copies nothing.
    return column[rows]
