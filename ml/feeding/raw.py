"""Turn raw texts and pictures into tensors, with the preprocessing that a model's card holds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ndspark.ml.feeding import cells
from ndspark.ml.feeding.batch import RowFacts
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.hub.text import TextPrep
from ndspark.spark_ext.errors import UserError


class RawColumn(NamedTuple):
    """A column's cells, with its name for error messages."""

    name: str
    rows: Rows


class PreparedRows(NamedTuple):
    """The result of preprocessing some rows."""

    cells: dict[str, Rows]  # The tensors for each input of the model that was prepared.
    facts: list[RowFacts]  # It has an entry for each row, or none if nothing was learned.


def tokenize(prep: TextPrep, columns: Sequence[RawColumn]) -> PreparedRows:
    """Tokenise one column, or two as pairs."""
    texts = [as_texts(column) for column in columns]
    encoded = prep.encode(*texts)
    has_word_lists = any(not isinstance(text, str) for text in texts[0])
    word_indices = encoded.words if has_word_lists else [None] * len(texts[0])
    rows = zip(encoded.cells["input_ids"], word_indices, encoded.cut.tolist(), strict=True)
    facts = [RowFacts(tokens=tokens, words=words, cut=cut) for tokens, words, cut in rows]
    return PreparedRows(dict(encoded.cells), facts)


def room(prep: TextPrep, *, is_pair: bool) -> int | None:
    """Return how many of a row's tokens are left for its texts, or None if there is no limit."""
    if prep.limit is None:
        return None
    return prep.limit - prep.load().tokenizer.special_token_count(is_pair)


def prepare_pictures(prep: ImagePrep, column: RawColumn) -> PreparedRows:
    """Resize and normalise a column of pictures. Cells of floats count as prepared already."""
    tensors: dict[str, list[np.ndarray]] = {name: [] for name in prep.inputs}
    facts = []
    for cell in column.rows:  # Only one picture at a time is in memory at its full size.
        if cells.is_picture(cell):
            picture = cells.to_picture(cell, prep.least_side)
            row = prep.prepare(picture)
            facts.append(RowFacts(size=(picture.height, picture.width)))
        else:
            row = _from_prepared_pixels(prep, cell, column.name)
            facts.append(RowFacts())
        for name in tensors:
            tensors[name].append(row[name])
    return PreparedRows(dict(tensors), facts)


def as_texts(column: RawColumn) -> list[Any]:
    """Return each cell as a string or a list of words, and refuse any other."""
    texts: list[Any] = []
    for cell in column.rows:
        if isinstance(cell, str):
            texts.append(cell)
        elif _is_word_list(cell):
            texts.append(list(cell))
        else:
            raise UserError(
                f"column {column.name!r} holds {describe(cell)}, but the model takes a text or a "
                "list of words. Choose a column of those, with --input or inputs=."
            )
    return texts


def _is_word_list(cell: Any) -> bool:
    is_list = isinstance(cell, list | tuple) or np.ndim(cell) == 1
    return is_list and all(isinstance(word, str) for word in cell)


def _from_prepared_pixels(prep: ImagePrep, cell: Any, column: str) -> dict[str, np.ndarray]:
    """Return one row's inputs from a cell of floats, and refuse a cell of anything else."""
    (tensor,) = cells.to_tensors([cell], column)
    if tensor.dtype.kind != "f":
        message = (
            f"column {column!r} holds {describe(cell)}, but the model takes images, their "
            "files' bytes, uint8 pixels with the channels last, or floats that are "
            "prepared already."
        )
        if isinstance(cell, str):
            message += " If these are paths, to_image makes images of them."
        raise UserError(message)
    row = {prep.input: tensor}
    if prep.mask is not None:
        row[prep.mask] = np.ones(tensor.shape[-2:], np.int64)
    return row


def describe(cell: Any) -> str:
    """Describe a cell briefly, for an error message."""
    if cells.is_picture(cell) and not isinstance(cell, np.ndarray):
        return "an image or a file's bytes"
    if isinstance(cell, np.ndarray) and cell.ndim:
        return f"{cell.dtype} {list(cell.shape)}"
    value = cell.item() if isinstance(cell, np.generic) else cell
    return repr(value)[:60]
