"""The few rows that a page shows: those that changed most, or that one model got most wrong."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image as PIL

from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.metrics.arrays import is_text
from ndspark.ml.metrics.row_errors import RowCaption, RowErrors
from ndspark.spark_ext import Image
from ndspark.spark_ext.errors import UserError

_EXAMPLE_COUNT = 12
_MAX_CHARACTERS = 400  # An input that is text is shown up to this length.
_MAX_NUMBERS = 8  # Of an input that is numbers, so many are shown.
_THUMBNAIL_SIDE = 320
_MIN_PHOTO_SIDE = 8  # A smaller array is hardly a photo.


@dataclass(frozen=True)
class ExampleRow:
    """One row as a page shows it."""

    priority: float  # It is the row's error, or how far two models' errors differ.
    name: str | None  # It is the row's id or path.
    slice_id: int | None  # It stands for the row's value in the column that results are split by.
    texts: tuple[str, ...]  # These are the inputs that are not photos.
    photo: Any  # It is an `Image` or pixels, and after `with_thumbnail` a small JPEG's bytes.
    captions: tuple[RowCaption, ...]  # There is one for each model.

    def with_thumbnail(self) -> "ExampleRow":
        """Shrink the photo. That is slow, so it is done only for the final examples."""
        if self.photo is None:
            return self
        try:
            if isinstance(self.photo, Image):
                thumbnail = self.photo.to_pil()
            else:
                thumbnail = PIL.fromarray(self.photo).convert("RGB")
        except UserError:  # The input is bytes, but not those of an image.
            return replace(self, photo=None)
        thumbnail.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        file = io.BytesIO()
        thumbnail.save(file, "JPEG", quality=80)
        return replace(self, photo=file.getvalue())


@dataclass(frozen=True)
class ShownResult:
    """One document that a page shows under a query."""

    change: str  # It is the title of its list, such as "Lost".
    key: str
    ranks: tuple[int | None, ...]  # They count from 1. A model that did not find it has None.
    grade: float | None  # It is None unless the labels call the document relevant.
    document: ExampleRow | None = None


@dataclass(frozen=True)
class QueryExample(ExampleRow):
    """One query as a page shows it. Its texts, and its documents', are looked up last."""

    id: int  # It is the hash of the inputs of the query's row.
    is_opening: bool  # The query may be only the start of its row's text.
    results: tuple[ShownResult, ...]


def priority_to_beat(best_so_far: Sequence[ExampleRow]) -> float:
    return best_so_far[-1].priority if len(best_so_far) == _EXAMPLE_COUNT else -np.inf


def top_examples(examples: Sequence[ExampleRow]) -> list[ExampleRow]:
    """Keep the examples of the highest priority, in that order. Names and texts break ties."""
    ordered = sorted(examples, key=lambda row: (-row.priority, row.name or "", row.texts))
    return ordered[:_EXAMPLE_COUNT]


def chunk_examples(
    errors_by_model: Sequence[RowErrors],
    best_so_far: Sequence[ExampleRow],
    input_cells: Mapping[str, Rows],
    row_names: pa.Array | None,
    slice_ids: np.ndarray | None,
) -> list[ExampleRow]:
    """Return the rows of a chunk that would displace one of the best examples so far."""
    priorities = errors_by_model[0].errors
    if len(errors_by_model) > 1:
        with np.errstate(invalid="ignore"):  # Both errors may be infinite.
            priorities = abs(errors_by_model[1].errors - priorities)
    rows = np.flatnonzero((priorities > priority_to_beat(best_so_far)) & (priorities != 0))
    rows = rows[np.argsort(-priorities[rows], kind="stable")[:_EXAMPLE_COUNT]]

    examples = []
    for row in rows.tolist():
        texts, photo = displayable([column[row] for column in input_cells.values()])
        example = ExampleRow(
            priority=float(priorities[row]),
            name=str(row_names[row]) if row_names is not None and row_names[row].is_valid else None,
            slice_id=None if slice_ids is None else int(slice_ids[row]),
            texts=texts,
            photo=photo,
            captions=tuple(errors.caption(row) for errors in errors_by_model),
        )
        examples.append(example)
    return examples


def displayable(cells: Sequence[Any]) -> tuple[tuple[str, ...], Any]:
    """Return a row's inputs that are not photos as text, and its first photo if it has any."""
    texts, photos = [], []
    for cell in cells:
        photo = _as_photo(cell)
        if photo is None:
            texts.append(_as_text(cell))
        else:
            photos.append(photo)
    return tuple(texts), photos[0] if photos else None


def _as_photo(cell: Any) -> Image | np.ndarray | None:
    """Return a cell that looks like a photo as an `Image`, or as a small array of uint8 pixels."""
    if isinstance(cell, Image):
        return cell
    if isinstance(cell, bytes):
        return Image(cell)
    if not isinstance(cell, np.ndarray) or cell.dtype.kind not in "fu":
        return None
    if cell.ndim < 3 and cell.dtype != np.uint8:  # A matrix of floats is more likely features.
        return None
    pixels = cell.squeeze()
    if pixels.ndim == 3 and pixels.shape[2] not in (3, 4):
        pixels = np.moveaxis(pixels, 0, -1)  # The channels came first.
    is_grey_or_colour = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))
    if not is_grey_or_colour or min(pixels.shape[:2]) < _MIN_PHOTO_SIDE:
        return None

    # Skip pixels down to twice the thumbnail's size, which leaves enough to smooth from.
    step = max(max(pixels.shape[:2]) // (2 * _THUMBNAIL_SIDE), 1)
    pixels = pixels[::step, ::step]
    if pixels.dtype != np.uint8:  # However it was normalised, stretch it over the whole range.
        values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
        span = np.ptp(values)
        pixels = (values - values.min()) * (255 / span if span else 0)
    return np.array(pixels, np.uint8, order="C")


def _as_text(cell: Any) -> str:
    """Return the start of a text, of a list of words, or of an array of numbers."""
    if isinstance(cell, str):  # It may be NumPy's subclass of str.
        return str(cell) if len(cell) <= _MAX_CHARACTERS else cell[:_MAX_CHARACTERS] + "…"
    values = np.ravel(cell)
    if is_text(values):
        return _as_text(" ".join(map(str, values[:_MAX_CHARACTERS])))
    is_float = values.dtype.kind == "f"
    shown = [f"{value:.4g}" if is_float else str(value) for value in values[:_MAX_NUMBERS]]
    if len(values) > _MAX_NUMBERS:
        shown.append("…")
    return ", ".join(shown)
