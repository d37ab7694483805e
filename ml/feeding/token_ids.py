"""Complete rows that are tokenised already, and may be padded, with a mask and token types."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from ndspark.ml.feeding.batch import RowFacts
from ndspark.ml.feeding.cells import to_tensors
from ndspark.ml.feeding.raw import PreparedRows, RawColumn
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.hub.text import TextPrep
from ndspark.spark_ext.errors import UserError

_MASK = "attention_mask"


def is_token_ids(cell: Any) -> bool:
    if isinstance(cell, np.ndarray):
        return cell.ndim == 1 and cell.dtype.kind in "iu"
    return isinstance(cell, list) and bool(cell) and all(isinstance(n, Integral) for n in cell)


def complete(
    prep: TextPrep, rows: Rows, given: Mapping[str, RawColumn], *, causal: bool, may_trim: bool
) -> PreparedRows:
    """Return the tokeniser's inputs for rows of token ids. `given` has the columns of some.

    Padding that a mask cannot make harmless is trimmed, if `may_trim`: all of it for a model with
    no mask, and otherwise that on the left, which would shift the positions of the real tokens.
    """
    token_ids = [np.asarray(cell) for cell in rows]
    cells = {name: _per_token(column, token_ids) for name, column in given.items()}
    cells["input_ids"] = token_ids
    if _MASK not in cells:
        padding = _PaddingFinder(prep, causal)
        cells[_MASK] = [padding.mask(row) for row in token_ids]
    cells.setdefault("token_type_ids", [np.zeros_like(row) for row in token_ids])

    has_mask = _MASK in prep.inputs
    fed: dict[str, list[np.ndarray]] = {name: [] for name in prep.inputs}
    facts = []
    for index, row in enumerate(token_ids):
        real = cells[_MASK][index] != 0
        start, end = 0, len(row)
        if may_trim and real.any() and not (has_mask and _MASK in given):
            start, real_end = _span(real)
            end = end if has_mask else real_end
        for name, tensors in fed.items():
            tensors.append(cells[name][index][start:end])
        facts.append(RowFacts(tokens=row, real=real, trimmed=(start, len(row) - end)))
    return PreparedRows(dict(fed), facts)


def _per_token(column: RawColumn, token_ids: list[np.ndarray]) -> list[np.ndarray]:
    cells = list(to_tensors(column.rows, column.name))
    for cell, row in zip(cells, token_ids, strict=True):
        if cell.shape != row.shape:
            raise UserError(
                f"column {column.name!r} holds a cell of shape {list(cell.shape)} beside "
                f"{len(row)} token ids, expected a value for each. Mend or drop that column."
            )
    return cells


def _span(flags: np.ndarray) -> tuple[int, int]:
    """Return the index of the first true flag, and that after the last. With none, both are 0."""
    (indices,) = np.nonzero(flags)
    return (int(indices[0]), int(indices[-1]) + 1) if len(indices) else (0, 0)


class _PaddingFinder:
    """Tells the pad tokens at the two ends of a row from real tokens that have the same id."""

    def __init__(self, prep: TextPrep, causal: bool) -> None:
        self._pad = prep.pads["input_ids"]
        tokenizer = prep.load().tokenizer
        self._only_pads = "pad" in (tokenizer.token(self._pad) or "").lower()
        # A tokeniser with no pad token and no end token was given some ordinary one to pad with.
        is_ordinary = not self._only_pads and self._pad not in tokenizer.added_tokens
        self._finds_none = causal and is_ordinary
        self._causal = causal
        # Some tokenisers start or end every text with the token that also pads.
        empty, example = prep.encode(["", "a"]).cells["input_ids"]
        most = int(np.sum(empty == self._pad))
        start, end = _span(example != self._pad)
        self._own_first = min(start, most)
        self._own_last = min(len(example) - end, most)

    def mask(self, row: np.ndarray) -> np.ndarray:
        """Return 1 for each real token, and 0 for padding."""
        start, end = (0, len(row)) if self._finds_none else _span(row != self._pad)
        # One end token before or after a text is far more often put there than padding.
        if start == 1 and not self._only_pads:
            start = 0
        if end == len(row) - 1 and self._causal and not self._only_pads:
            end = len(row)
        mask = np.zeros(len(row), np.int64)
        mask[max(start - self._own_first, 0) : end + self._own_last] = 1
        return mask
