"""The threads and the memory that a loader works with."""

import math
import os

import numpy as np
import pyarrow as pa


def thread_count() -> int:
    """Return how many threads a stage of a loader may use: one for each usable core, 2 to 8."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max(cores or 2, 2), 8)


def allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an empty array from Arrow's pool, which reuses pages where malloc maps new ones."""
    size = math.prod(shape) * dtype.itemsize
    return np.ndarray(shape, dtype, pa.allocate_buffer(size)) if size else np.empty(shape, dtype)
