"""Group rows of tensors into batches. Unlike shapes share one only where padding is masked."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ndspark.ml.feeding.batch import Batch, Facts
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.graph.running.rows import Rows, takes_whole
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.numeric.padding import stack_padded

# The bytes of inputs and the rows in a batch. More push a network's activations out of the cache.
_NETWORK_LIMITS = 2**17, 64
_TINY_LIMITS = 2**20, 4096
_FEWEST = 4
_BATCH_TOKENS = 512  # the same for texts
_SPARE_TOKENS = 32  # of padding in a batch, which cost about as much as one more run
_NO_FACTS = Facts()


def is_mask(port: Port) -> bool:
    """Say whether an input is an attention mask. A padding mask has the opposite sense."""
    name = port.name.lower()
    return "mask" in name and "pad" not in name and len(port.shape or (0, 0)) == 2


def no_batch_axis(fixed: int) -> UserError:
    return UserError(
        f"the model takes exactly {fixed} rows, but one of its inputs or outputs has no "
        "batch axis. Leave that output out, or export the model with a batch of one."
    )


@dataclass
class Batcher:
    """Makes batches for these inputs. It is plain data, so it can be sent to another process."""

    ports: Sequence[Port]
    sources: Mapping[str, str]  # what to call each input's column in an error
    tiny: bool = False  # the model is so small that calls cost more than arithmetic
    pads: Mapping[str, int] = field(default_factory=dict)  # the inputs that a tokeniser fills
    strict: bool = False  # as `Feeder`'s
    whole: set[str] = field(default_factory=set)  # the inputs seen to have no batch axis
    _ragged: set[str] = field(default_factory=set)  # the inputs seen to differ in shape

    def batches(
        self, cells: Mapping[str, Rows], size: int | None, facts: Sequence[Facts] = ()
    ) -> list[Batch]:
        """Batch the cells of each input, `size` rows at a time unless the export fixed that."""
        count = len(cells[self.ports[0].name])
        if not count:
            return []
        lists = [name for name, rows in cells.items() if isinstance(rows, list)]
        if self.strict:
            self._ragged.update(n for n in lists if len({cell.shape for cell in cells[n]}) > 1)
        else:
            self._find_whole(cells)
        lengths = {port.name: self._length(port, cells[port.name][0]) for port in self.ports}
        padded = {name: length for name, length in lengths.items() if length is not None}
        groups: dict[Any, Any] = {(): np.arange(count)}
        if lists:
            groups = defaultdict(list)
            for index, row in enumerate(zip(*(cells[name] for name in lists), strict=True)):
                layouts = zip(lists, row, strict=True)
                groups[tuple((c.dtype, c.shape[n in padded :]) for n, c in layouts)].append(index)
        picks = [
            p for g in groups.values() for p in self._picks(cells, np.asarray(g), size, padded)
        ]
        picks.sort(key=lambda pick: pick[0])  # so that the first few span all lengths
        return [self._batch(cells, pick, padded, facts) for pick in picks]

    def _find_whole(self, cells: Mapping[str, Rows]) -> None:
        """An input that one cell fills has no batch axis, even for a sequence of one step."""
        for port in (port for port in self.ports if port.name not in self.pads):
            rows = cells[port.name]
            shapes = {rows.shape[1:]} if isinstance(rows, np.ndarray) else {c.shape for c in rows}
            if any(takes_whole(port, shape) for shape in shapes):
                self.whole.add(port.name)

    def _length(self, port: Port, cell: np.ndarray) -> int | None:
        """Return the length to pad an input to, 0 for the longest row's, or None for no padding."""
        masked = any(map(is_mask, self.ports))
        fixed = port.shape[1] if port.shape and len(port.shape) == 2 else None
        if port.name in self.pads:
            return fixed if isinstance(fixed, int) else 0 if masked else None
        if not self.strict or not np.ndim(cell) or 0 in np.shape(cell)[1:]:  # an empty cache
            return None
        tokens = is_mask(port) or (port.dtype is not None and port.dtype.kind == "i")
        short = masked or port.name in self._ragged
        if isinstance(fixed, int) and np.ndim(cell) == 1 and tokens and short:
            return fixed
        return 0 if masked else None

    def _whole(self, port: Port, cell: tuple[int, ...]) -> bool:
        return port.name in self.whole and port.takes(cell)

    def _picks(
        self,
        cells: Mapping[str, Rows],
        group: np.ndarray,
        size: int | None,
        padded: Mapping[str, int],
    ) -> list[np.ndarray]:
        """Cut rows that may share a batch into batches, by length if they will be padded."""
        first = [np.asarray(cells[port.name][group[0]]) for port in self.ports]
        if any(self._whole(p, cell.shape) for p, cell in zip(self.ports, first, strict=True)):
            return list(group[:, None])
        step = binding.fixed_batch(self.ports) or size
        if padded or self.pads:
            names = padded or self.pads
            lengths = np.array([max(len(cells[name][i]) for name in names) for i in group])
            order = np.argsort(lengths, kind="stable")
            group, lengths = group[order], lengths[order]
            if step is None:
                widths = np.maximum(lengths, max(padded.values(), default=0))
                return np.split(group, list(self._breaks(widths.tolist())))
            if self.strict and lengths[0] < lengths[-1] and not binding.fixed_batch(self.ports):
                step = max(step // 4, 1)  # a sample is small, so only few rows have like lengths
        if step is None:
            row_bytes = max(1, sum(cell.nbytes for cell in first))
            most_bytes, most_rows = _TINY_LIMITS if self.tiny else _NETWORK_LIMITS
            step = min(max(most_bytes // row_bytes, _FEWEST), most_rows)
        return [group[start : start + step] for start in range(0, len(group), step)]

    def _breaks(self, lengths: Sequence[int]) -> Iterator[int]:
        """Yield where each batch after the first starts, among rising lengths."""
        start = total = 0
        for index, length in enumerate(lengths):
            rows, total = index + 1 - start, total + length
            full = rows * max(length, 1) > _BATCH_TOKENS
            if rows > 1 and (full or rows * length - total > _SPARE_TOKENS):
                yield index
                start, total = index, length

    def _batch(
        self,
        cells: Mapping[str, Rows],
        pick: np.ndarray,
        padded: Mapping[str, int],
        facts: Sequence[Facts],
    ) -> Batch:
        whole = [p for p in self.ports if self._whole(p, np.shape(cells[p.name][pick[0]]))]
        fixed = binding.fixed_batch(port for port in self.ports if port not in whole)
        size = fixed or len(pick)
        if whole and size > 1:
            raise no_batch_axis(size)
        filled = pick if size == len(pick) else np.pad(pick, (0, size - len(pick)), "edge")
        real = np.arange(size) < len(pick)
        mask, feeds, lengths, width, trimmable = real, {}, None, 0, []
        for port in self.ports:
            rows, column = cells[port.name], self.sources[port.name]
            if isinstance(rows, np.ndarray):  # a slice copies nothing
                run = size == len(pick) and (np.diff(pick) == 1).all()
                values: Any = rows[pick[0] : pick[-1] + 1] if run else rows[filled]
            else:
                values = [rows[index] for index in filled]
            if port.name in padded:
                own = np.array([len(value) for value in values])
                # Models fail on no tokens at all, which an empty text may come to.
                length = max(padded[port.name], int(own.max()), int(port.name in self.pads))
                if (own < length).any():
                    values = stack_padded(values, self.pads.get(port.name, 0), min_length=length)
                    if lengths is None:
                        lengths, width = own[: len(pick)], length
                        mask = real[:, None] & (np.arange(length) < own[:, None])
                    if not padded[port.name] and np.array_equal(own[: len(pick)], lengths):
                        trimmable.append(port.name)
            values = values if isinstance(values, np.ndarray) else np.stack(values)
            if port in whole:
                feeds[port.name] = binding.cast(values, port, column=column)[0, ...]
            else:
                strict = self.strict and not is_mask(port)
                feeds[port.name] = binding.conform(values, port, column=column, strict=strict)
        if mask.ndim == 1 and self.pads:
            mask = np.repeat(real[:, None], feeds[next(iter(self.pads))].shape[1], axis=1)
        for port in filter(is_mask, self.ports[::-1]):
            given = feeds[port.name]
            if port not in whole and given.ndim == 2 and given.max(initial=0) == 1:
                mask = real[:, None] & (given == 1)
        known = [facts[index] for index in pick] if facts else [_NO_FACTS] * len(pick)
        stacked = len(whole) < len(self.ports)
        padding = (lengths, tuple(trimmable), width)
        return Batch(feeds, mask, pick, known, 0, *padding, stacked, fixed or 1)
