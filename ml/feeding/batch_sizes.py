"""Choose the size of a batch for a CPU, where neither the user nor the export chose one."""

from collections.abc import Sequence

# Larger batches than these push a network's activations out of the CPU's cache.
_MAX_INPUT_BYTES = 2**17
_MAX_ROWS = 64
_MAX_TOKENS = 512

# A tiny model spends more time on each call than on arithmetic, so it gets larger batches.
TINY_MODEL_BYTES = 2**16
_TINY_MAX_INPUT_BYTES = 2**20
_TINY_MAX_ROWS = 4096

_MIN_ROWS = 4
_MAX_PAD_TOKENS = 32  # This much padding in a batch costs about as much as one more run.


def rows_per_batch(row_bytes: int, tiny_model: bool) -> int:
    """Return the batch size for rows of one shape, whose inputs take `row_bytes` each."""
    max_bytes = _TINY_MAX_INPUT_BYTES if tiny_model else _MAX_INPUT_BYTES
    max_rows = _TINY_MAX_ROWS if tiny_model else _MAX_ROWS
    rows_that_fit = max_bytes // max(row_bytes, 1)
    return min(max(rows_that_fit, _MIN_ROWS), max_rows)


def text_batch_starts(lengths: Sequence[int]) -> list[int]:
    """Return the index at which each batch but the first starts, for lengths in ascending order.

    A batch ends before the text that would give it too many tokens, or too much padding.
    """
    starts = []
    start = real_tokens = 0
    for index, length in enumerate(lengths):
        rows = index + 1 - start
        real_tokens += length
        too_large = rows * max(length, 1) > _MAX_TOKENS
        too_padded = rows * length - real_tokens > _MAX_PAD_TOKENS
        if rows > 1 and (too_large or too_padded):
            starts.append(index)
            start = index
            real_tokens = length
    return starts
