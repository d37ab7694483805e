"""Which positions of an epoch each rank and worker reads, and which are left when they stop.

Ranks take consecutive shares of an epoch, and a rank's workers take consecutive shares of its own.
Like the order, this is integer arithmetic that saved states rely on, so it must never change.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ndspark.ml.data.sampling.order import ceil_div

Spans = tuple[range, ...]  # some of an epoch's positions, as ascending ranges


@dataclass(frozen=True)
class EpochShard:
    """One process's place among all those that read an epoch."""

    rank: int
    world_size: int
    drops_remainder: bool  # whether the rows that do not divide among the ranks are dropped
    batch_size: int | None = None
    worker: int = 0
    workers: int = 0  # 0 if the rank's own process reads
    # Some trainers, such as Lightning, take only `len(loader)` steps, and so would miss rows if
    # several workers each ended on a short batch. Under those, this is a step's rows. Otherwise 0.
    rows_per_step: int = 0

    def rank_share(self, rows: int) -> range:
        """Return this rank's share of so many rows. Any that are dropped are the last ones."""
        return contiguous_share(range(rows - self.dropped_rows(rows)), self.rank, self.world_size)

    def share(self, rows: int) -> range:
        """Return this process's share of so many rows."""
        of_rank = self.rank_share(rows)
        workers = max(self.workers, 1)
        if self.rows_per_step:
            return round_robin_share(of_rank, self.worker, workers, self.rows_per_step)
        unit = self.batch_size or _unit_for_rows(len(of_rank), workers)
        return contiguous_share(of_rank, self.worker, workers, unit)

    def is_a_step_short(self, rows: int, rows_per_step: int) -> bool:
        """Tell whether this rank takes a step less than others, and can split one to make it up."""
        own = len(self.rank_share(rows))
        is_shorter = own < len(replace(self, rank=0).rank_share(rows))
        return is_shorter and own > 0 and rows_per_step > 1 and own % rows_per_step == 0

    def dropped_rows(self, rows: int) -> int:
        return rows % self.world_size if self.drops_remainder else 0

    def can_continue(self, saved: "EpochShard") -> bool:
        """Tell whether this shard can go on from the row at which a saved one stopped.

        Ranks with equal shares stop together, so the state of any one of them serves for all.
        `rows_per_step` may differ, because the resumed pass takes over the saved value.
        """
        rank = self.rank if self.drops_remainder else saved.rank
        return replace(saved, rank=rank, rows_per_step=self.rows_per_step) == self


def contiguous_share(span: range, index: int, count: int, unit: int = 1) -> range:
    """Return one of `count` nearly equal parts of a span, cut at multiples of `unit`."""
    units, extra = divmod(ceil_div(len(span), unit), count)
    first = index * units + min(index, extra)
    if index < extra:
        units += 1
    return span[first * unit : (first + units) * unit]


def round_robin_share(span: range, index: int, count: int, unit: int) -> range:
    """Like `contiguous_share`, but arranged for readers that are asked for a unit each in turn.

    Each share is still one range, and only their order differs. Of 45 rows in units of 10, two
    readers get rows 20 to 44 and 0 to 19, and so give 10, 10, 10, 10 and 5 rows in turn.

    The span's last unit may be short. It goes to the reader that is asked last of all, so only the
    last step of the epoch is short.
    """
    units, extra = divmod(ceil_div(len(span), unit), count)
    place = (index - extra) % count  # The readers with one more unit lie at the end of the span.
    first = place * units + max(0, place - (count - extra))
    if index < extra:
        units += 1
    return span[first * unit : (first + units) * unit]


def total_length(spans: Spans) -> int:
    return sum(map(len, spans))


def unread_positions(spans: Spans, progress: Iterable[tuple[EpochShard, int]]) -> Spans:
    """Return what is left of `spans`, given how many rows each shard has read of its share.

    The rows that were to be dropped count as left, since another number of ranks may not need to
    drop them. If nothing else is left, though, the epoch is over.
    """
    rows = total_length(spans)
    unread = []
    dropped = 0
    for shard, rows_done in progress:
        unread.append(shard.share(rows)[rows_done:])
        dropped = shard.dropped_rows(rows)
    if not any(unread):
        return ()
    unread.append(range(rows - dropped, rows))
    unread = sorted((span for span in unread if span), key=lambda span: span.start)
    merged: list[range] = []
    for span in positions_at(spans, unread):
        if merged and merged[-1].stop == span.start:
            merged[-1] = range(merged[-1].start, span.stop)
        else:
            merged.append(span)
    return tuple(merged)


def positions_at(spans: Spans, indices: Sequence[range]) -> Iterator[range]:
    """Index into `spans` as if they were one list of positions, and yield the result as ranges."""
    starts = [0, *itertools.accumulate(map(len, spans))]
    for wanted in indices:
        first = bisect.bisect_right(starts, wanted.start) - 1
        for n in range(first, bisect.bisect_left(starts, wanted.stop)):
            yield spans[n][max(wanted.start - starts[n], 0) : wanted.stop - starts[n]]


def _unit_for_rows(rows: int, workers: int) -> int:
    """Return where to cut the workers' shares when `DataLoader` does the batching.

    Its batch size is unknown here, but is usually a power of two. With shares that are multiples of
    it, only one worker ends on a short batch. So the unit is the largest power of two that is at
    most 256, and at most a quarter of a share.
    """
    quarter_share = max(rows // (4 * workers), 1)
    return min(256, 1 << (quarter_share.bit_length() - 1))
