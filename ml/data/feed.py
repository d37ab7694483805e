"""A table, opened with a loader's settings: gives any span of any epoch, and keeps no position."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ml.data import dealing, forms, order, parts
from ml.data.plan import cores, open_plan
from ml.data.scan import WHOLE
from ml.data.settings import Settings
from ml.data.stream import Stream, Together
from spark_ext import files

_BLOCK = 8 * 2**20  # small batches are dealt many at a time, to spread the cost of Python


class Feed:
    def __init__(self, uri: files.Location, settings: Settings) -> None:
        self.settings = settings
        self.plan = open_plan(uri, settings.columns, settings.filter, settings.version)
        self.names = [column.name for column in self.plan.columns]
        self.rows = sum(self.plan.counts)
        self._row_size = sum(self.plan.sizes) // max(self.rows, 1) + 1
        self._window = max(1, int(settings.memory_mb * 2**20) // 2)  # one in use, one loading
        self._decodes = any(forms.decodes(column.data_type) for column in self.plan.columns)
        fits = sum(g.size + 8 * g.rows for g in self.plan.groups) <= self._window
        self._loader = parts.Loader(self.plan.columns, fits and not files.is_s3(self.plan.uri))
        self._forms: dict[str, forms.Forms] | None = None
        if settings.shuffle:
            self._warn_of_large_groups()

    def span(self) -> range:
        """Return this rank's positions in every epoch. Those that no rank gets are the last."""
        rank, ranks = self.settings.rank, self.settings.world_size
        dropped = self.rows % ranks if self.settings.remainder == "drop" else 0
        return order.share(range(self.rows - dropped), rank, ranks)

    def survey(self, effort: int = 1) -> dict[str, forms.Forms]:
        if self._forms is None:
            self._forms = forms.survey(self.plan, effort)
        return self._forms

    def block(self, size: int) -> int:
        """Return how many rows are best dealt at once, as a multiple of `size`."""
        rows = 16 if self._decodes else _BLOCK // self._row_size
        return max(1, rows // size) * size

    def batches(self, epoch: int, span: range, size: int) -> Iterator[dict[str, Any]]:
        if not span:
            return
        plan, known = self.plan, self.survey()
        uneven = {n: f for n, f in known.items() if not isinstance(f, forms.Form) or f.is_ragged}

        def load(group: int, rows: np.ndarray, positions: np.ndarray) -> list[parts.Part]:
            return self._loader.load(group, plan.groups[group], rows, positions)

        def deal(loaded: list[parts.Part], rows: range, together: Together) -> list[dict]:
            batches = dealing.deal(loaded, plan.columns, rows, size, together)
            for batch in batches:
                for name, form in uneven.items():
                    batch[name] = forms.conformed(batch[name], form)
            return batches

        # Large batches are filled one at a time, by all cores: few buffers stay in the CPU's cache.
        is_large = size * self._row_size > _BLOCK and not self._decodes and not uneven
        dealers, team = (1, cores()) if is_large else (cores(), 1)
        stream = Stream(load, dealing.as_one, deal, self._loaders(), dealers, team)
        yield from stream.run(self._windows(epoch), span, self.block(size))

    def _windows(self, epoch: int) -> list[order.Window]:
        counts, sizes = self.plan.counts, self.plan.sizes
        if self.settings.shuffle:
            return order.shuffled(counts, sizes, self._window, f"{self.settings.seed}/{epoch}")
        return order.in_order(counts, sizes, self._window)

    def _loaders(self) -> int:
        """On S3, keep a window's worth of requests in flight, so that their waits overlap."""
        if not files.is_s3(self.plan.uri):
            return cores()
        largest = min(max(group.size for group in self.plan.groups), WHOLE)
        return min(max(self._window // (largest + 1), cores()), 64)

    def _warn_of_large_groups(self) -> None:
        counts, sizes = self.plan.counts, self.plan.sizes
        reads = np.dot(order.cuts_of(counts, sizes, self._window), sizes) / max(sum(sizes), 1)
        if reads > 2 and max(sizes) > WHOLE:
            enough = min(16 * max(sizes), 2 * sum(sizes)) // 2**20 + 1
            warnings.warn(
                f"{self.plan.uri} has row groups of up to {max(sizes) // 2**20} MB. To mix them "
                f"in memory_mb={self.settings.memory_mb}, each is read {reads:.0f} times an "
                f"epoch. Pass memory_mb={enough}, or rewrite the table with write_table.",
                stacklevel=4,
            )
