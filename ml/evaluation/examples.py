"""The few rows that a page shows: those that changed most, or that one model got most wrong."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image as PIL

from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.metrics.measure import Misses, Remark
from ndspark.spark_ext import Image
from ndspark.spark_ext.errors import UserError

KEPT = 12
_LETTERS, _SIDE = 400, 320  # of a text, and of a thumbnail


@dataclass(frozen=True)
class Example:
    weight: float
    name: str | None  # the row's id or path
    group: int | None
    texts: tuple[str, ...]
    picture: Any  # an `Image` or pixels, and in the end a small JPEG's bytes
    remarks: tuple[Remark, ...]  # each model's

    def finished(self) -> "Example":
        """Make the thumbnail. It is done last, for the rows that remain."""
        if self.picture is None:
            return self
        try:
            whole = isinstance(self.picture, Image)
            picture = self.picture.to_pil() if whole else PIL.fromarray(self.picture).convert("RGB")
        except UserError:  # bytes that are no picture
            return replace(self, picture=None)
        picture.thumbnail((_SIDE, _SIDE))
        picture.save(file := io.BytesIO(), "JPEG", quality=80)
        return replace(self, picture=file.getvalue())


def best(examples: Sequence[Example]) -> list[Example]:
    return sorted(examples, key=lambda e: (-e.weight, e.name or "", e.texts))[:KEPT]


def candidates(
    misses: Sequence[Misses],
    kept: Sequence[Example],
    cells: Mapping[str, Rows],
    names: Any,
    groups: np.ndarray | None,
) -> Iterator[Example]:
    """Yield the rows of a chunk that outweigh one of those kept so far."""
    with np.errstate(invalid="ignore"):
        weights = abs(misses[1][0] - misses[0][0]) if len(misses) > 1 else misses[0][0]
    least = kept[-1].weight if len(kept) == KEPT else -np.inf
    rows = np.flatnonzero((weights > least) & (weights != 0))
    for row in rows[np.argsort(-weights[rows], kind="stable")[:KEPT]].tolist():
        own = [column[row] for column in cells.values()]
        pictures = list(map(_picture, own))
        yield Example(
            float(weights[row]),
            str(names[row]) if names is not None and names[row].is_valid else None,
            None if groups is None else int(groups[row]),
            tuple(_text(cell) for cell, found in zip(own, pictures, strict=True) if found is None),
            next((found for found in pictures if found is not None), None),
            tuple(remark(row) for _, remark in misses),
        )


def _picture(cell: Any) -> Any:
    """Return a cell that looks like a picture as an `Image`, or as a few uint8 pixels."""
    if isinstance(cell, Image | bytes):
        return cell if isinstance(cell, Image) else Image(cell)
    if not isinstance(cell, np.ndarray) or cell.dtype.kind not in "fu":
        return None
    if cell.ndim < 3 and cell.dtype != np.uint8:
        return None
    pixels = cell.squeeze()
    if pixels.ndim == 3 and pixels.shape[2] not in (3, 4):
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.shape[2:] not in ((), (3,), (4,)) or pixels.ndim < 2 or min(pixels.shape[:2]) < 8:
        return None
    step = max(max(pixels.shape[:2]) // (2 * _SIDE), 1)
    pixels = pixels[::step, ::step]
    if pixels.dtype != np.uint8:  # however it was normalised, use the whole range
        values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
        pixels = (values - values.min()) * (255 / (np.ptp(values) or 1))
    return np.array(pixels, np.uint8, order="C")


def _text(cell: Any) -> str:
    if not isinstance(cell, str):
        values = np.ravel(cell)
        if values.dtype.kind in "OU":
            return _text(" ".join(map(str, values[:_LETTERS])))
        shown = (f"{value:.4g}" if values.dtype.kind == "f" else str(value) for value in values[:8])
        return ", ".join(shown) + (", …" if len(values) > 8 else "")
    return str(cell) if len(cell) <= _LETTERS else cell[:_LETTERS] + "…"
