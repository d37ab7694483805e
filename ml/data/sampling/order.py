"""The order of an epoch's rows, as integer arithmetic. Nothing here reads a file.

An epoch is a sequence of windows. A window is a set of rows that fits in memory at once, and it is
made of slices: a row group, or some of a large one's rows. A shuffle assigns slices to windows at
random, and then permutes the rows of each window.

Saved states rely on this order, so it must never change, and nor may the strings that seed it. For
the same reason it uses none of NumPy's generators, whose streams may change between releases.
"""

import bisect
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

# A shuffle cuts up any row group so large that a window could not hold this many like it.
MIN_SLICES_PER_WINDOW = 8
# These limits keep the first batch quick when row groups are tiny.
_MAX_SLICES_SHUFFLED = 256
_MAX_SLICES_SEQUENTIAL = 64

# The number of a row group, and a range of its live rows: those not deleted or filtered out.
GroupSlice = tuple[int, range]


@dataclass(frozen=True)
class EpochWindow:
    """Consecutive positions of an epoch, and the rows that fill them."""

    positions: range
    slices: list[GroupSlice]
    shuffle_key: str | None  # decides the order of its rows; None keeps the order of the slices
    kept: list[range] | None = None  # in a resumed epoch, the places in that order that are left

    def rows_by_group(self, wanted: range) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each row group, its rows at `wanted` positions, and those positions, ascending."""
        # List the window's rows, each with the index of its row group in `groups`.
        groups = sorted({group for group, _ in self.slices})
        group_of_slice = np.searchsorted(groups, [group for group, _ in self.slices])
        # With 16 bits, NumPy's stable sort below is a radix sort, which is much faster.
        group_of_row = np.repeat(
            group_of_slice.astype(np.uint16), [len(rows) for _, rows in self.slices]
        )
        rows = np.concatenate([np.arange(r.start, r.stop, r.step) for _, r in self.slices])

        # `order` has the index in that list of the row at each position, from `first` on.
        order = (
            permutation(self.shuffle_key, len(rows)) if self.shuffle_key else np.arange(len(rows))
        )
        if self.kept is not None:
            order = np.concatenate([order[span.start : span.stop] for span in self.kept])
        first = max(wanted.start, self.positions.start)
        order = order[first - self.positions.start : wanted.stop - self.positions.start]

        group_at_position = group_of_row[order]
        by_group = np.argsort(group_at_position, kind="stable")
        ends = np.cumsum(np.bincount(group_at_position, minlength=len(groups)))
        for group, offsets in zip(groups, np.split(by_group, ends[:-1]), strict=True):
            if len(offsets):
                yield group, rows[order[offsets]], first + offsets


def sequential_windows(
    counts: Sequence[int], sizes: Sequence[int], limit: int
) -> list[EpochWindow]:
    """Return windows of at most `limit` bytes that keep the table's order.

    `counts` has the rows of each row group, and `sizes` their bytes.
    """
    windows: list[list[GroupSlice]] = []
    room = 0
    for group, (count, size) in enumerate(zip(counts, sizes, strict=True)):
        rows_per_slice = max(1, count * limit // size)
        for start in range(0, count, rows_per_slice):
            rows = range(start, min(start + rows_per_slice, count))
            needed = size * len(rows) // count
            if not windows or needed > room or len(windows[-1]) == _MAX_SLICES_SEQUENTIAL:
                windows.append([])
                room = limit
            windows[-1].append((group, rows))
            room -= needed
    return _number_positions(windows, key=None)


def shuffled_windows(
    counts: Sequence[int], sizes: Sequence[int], limit: int, key: str, separate_slices: bool = False
) -> list[EpochWindow]:
    """Return windows of about `limit` bytes, each an even sample of the whole table.

    With n windows, each run of n neighbouring slices gives one to every window. So if the table is
    sorted, all windows, the last too, hold its labels in much the same proportions.

    `separate_slices` also keeps two slices of one row group out of the same window. Balancing needs
    that, since one row group may hold all the repeated rows of a rare class.
    """
    slices = []
    # A group that is cut into n slices gives every n-th row to each. So their step is n.
    for group, cuts in enumerate(slice_counts(counts, sizes, limit)):
        slices += [(group, range(first, counts[group], cuts)) for first in range(cuts)]
    if not slices:
        return []
    needed = max(ceil_div(sum(sizes), limit), ceil_div(len(slices), _MAX_SLICES_SHUFFLED))
    window_count = min(len(slices), needed)

    # Join one random permutation of the windows for each run. A random shift moves the boundaries
    # between the runs from one epoch to the next.
    shift = int(hashes(f"{key}/shift", 1)[0]) % window_count
    run_count = ceil_div(shift + len(slices), window_count)
    runs = hashes(f"{key}/deal", run_count * window_count).reshape(run_count, window_count)
    window_of_slice = np.argsort(runs, axis=1, kind="stable").ravel()[shift : shift + len(slices)]
    if separate_slices:
        # The slices of row groups that were cut go to the windows in round-robin order instead.
        partial = np.flatnonzero([rows.step > 1 for _, rows in slices])
        window_of_slice[partial] = np.resize(
            permutation(f"{key}/turns", window_count), len(partial)
        )

    windows: list[list[GroupSlice]] = [[] for _ in range(window_count)]
    for group_slice, window in zip(slices, window_of_slice.tolist(), strict=True):
        windows[window].append(group_slice)
    return _number_positions([window for window in windows if window], key)


def restrict_windows(windows: Sequence[EpochWindow], spans: Sequence[range]) -> list[EpochWindow]:
    """Keep only the positions in these ascending spans, and number them again from 0."""
    restricted = []
    stops = [span.stop for span in spans]
    start = 0
    for window in windows:
        low, high = window.positions.start, window.positions.stop
        # These run from the first span that ends after `low` to the first that reaches `high`.
        overlapping = spans[bisect.bisect_right(stops, low) : bisect.bisect_left(stops, high) + 1]
        kept = [range(max(s.start, low) - low, min(s.stop, high) - low) for s in overlapping]
        if count := sum(map(len, kept)):
            restricted.append(replace(window, positions=range(start, start + count), kept=kept))
            start += count
    return restricted


def slice_counts(counts: Sequence[int], sizes: Sequence[int], limit: int) -> list[int]:
    """Return how many slices a shuffle makes of each row group. Each slice costs a read of it."""
    window_count = ceil_div(sum(sizes), limit)
    return [
        min(count, window_count, ceil_div(size * MIN_SLICES_PER_WINDOW, limit))
        for count, size in zip(counts, sizes, strict=True)
    ]


def permutation(key: str, count: int) -> np.ndarray:
    """Return the numbers below `count`, sorted by a hash of each.

    Each number replaces the low bits of its hash, since sorting is faster than `argsort`.
    """
    low_bits = np.uint64((1 << count.bit_length()) - 1)
    tagged = (hashes(key, count) & ~low_bits) | np.arange(count, dtype=np.uint64)
    tagged.sort()
    return (tagged & low_bits).view(np.int64)


def hashes(key: str, count: int) -> np.ndarray:
    """Return the first outputs of the generator SplitMix64, seeded from the key."""
    seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little")
    x = np.arange(1, count + 1, dtype=np.uint64)
    x *= np.uint64(0x9E3779B97F4A7C15)
    x += np.uint64(seed)
    for bits, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(bits)
        x *= np.uint64(factor)
    x ^= x >> np.uint64(31)
    return x


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _number_positions(windows: list[list[GroupSlice]], key: str | None) -> list[EpochWindow]:
    """Give each window its positions in the epoch, and a shuffle key of its own."""
    row_counts = (sum(len(rows) for _, rows in slices) for slices in windows)
    starts = [0, *itertools.accumulate(row_counts)]
    return [
        EpochWindow(range(starts[n], starts[n + 1]), slices, None if key is None else f"{key}/{n}")
        for n, slices in enumerate(windows)
    ]
