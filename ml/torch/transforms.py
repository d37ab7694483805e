"""Run a user's `transform` on rows, with random draws that the loader's seed decides.

Transforms draw from the global generators of Python, NumPy and torch. So those are seeded before
each row, from the seed, the epoch and the row's position in the epoch's order. A position is the
same on any number of ranks and workers and after a resume, so a loader state needs nothing more.
The generators are then put back as they were, since the training loop draws from them too.
"""

import os
import random
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_intdigest

# Saving and restoring the generators takes ten times as long as seeding them, so a dataset of
# single rows transforms this many at once.
_ROWS_AT_ONCE = 16

# Datasets that are read on different threads take turns with the generators.
_lock = threading.RLock()


def _renew_lock() -> None:
    """Free the lock in a forked worker, where the thread that held it does not exist."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class SeededTransform:
    """A transform during one pass. It must be given the pass's rows in order."""

    def __init__(
        self,
        transform: Callable[[Any], Any],
        epoch_key: str,
        positions: Iterable[int],
        repeats_epoch: bool,
    ) -> None:
        """`repeats_epoch` says that the pass before gave this epoch, with no `set_epoch` since."""
        self._transform = transform
        self._row_keys = (f"{epoch_key}/transform/{position}" for position in positions)
        self._should_warn = repeats_epoch

    def all_rows(self, rows: Sequence[Any]) -> list[Any]:
        results = []
        with _generators_restored():
            for row in rows:
                key = next(self._row_keys)
                _seed_generators(key)
                results.append(self._transform(row))
                if self._should_warn and _has_drawn(key):
                    self._warn_of_repeat()
        self._should_warn = False  # To keep the check cheap, only the first rows get it.
        return results

    def row_by_row(self, rows: Sequence[Any]) -> Iterator[Any]:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            yield from self.all_rows(rows[start : start + _ROWS_AT_ONCE])

    def _warn_of_repeat(self) -> None:
        self._should_warn = False
        warnings.warn(
            "this pass is the same epoch as the one before, so the transform makes the same random "
            "draws. Call dataset.set_epoch(epoch) before each pass.",
            stacklevel=1,
        )


def _seed_generators(key: str) -> None:
    """Give each generator a seed of its own, since equal seeds would give them equal bits."""
    bits = xxh3_128_intdigest(key.encode())
    random.seed(bits >> 64)
    np.random.seed((bits >> 32) % 2**32)
    torch.default_generator.manual_seed(bits % 2**32)  # `torch.manual_seed` would seed GPUs too.


def _has_drawn(key: str) -> bool:
    """Tell whether any generator has been used since it was seeded from this key."""

    def draw() -> tuple[float, ...]:
        return random.random(), np.random.random(), torch.rand((), device="cpu").item()

    after_transform = draw()
    _seed_generators(key)
    return draw() != after_transform


@contextmanager
def _generators_restored() -> Iterator[None]:
    with _lock:
        python_state = random.getstate()
        numpy_state = np.random.get_state(legacy=False)
        torch_state = torch.default_generator.get_state()
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            torch.default_generator.set_state(torch_state)
