"""Check an export against its source, on other sizes than it was traced with."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch

from ndspark.ml.graph.running import runtime
from ndspark.ml.hub.exporting import samples
from ndspark.ml.hub.exporting.checkpoint import Caution
from ndspark.ml.hub.exporting.loaded import Loaded
from ndspark.spark_ext.errors import UserError

Arrays = dict[str, np.ndarray]

# As shares of an output's largest value. Float32 in another order stays well within the first.
# The second allows for pixels that differ by a rounding.
EXACT, ROUNDED = 1e-3, 3e-2


def run_source(loaded: Loaded, feed: Arrays) -> Arrays:
    outputs = loaded.run({name: torch.from_numpy(value) for name, value in feed.items()})
    return {name: value.numpy() for name, value in outputs.items()}


def _gap(found: Arrays, wanted: Arrays) -> tuple[float, str]:
    """Return the largest difference, as a share of the output's largest value, and its output."""
    if "boxes" in wanted and found["boxes"].shape == wanted["boxes"].shape:
        found = _matched(found, wanted)
    gaps = [(0.0, "")]
    for name, value in wanted.items():
        if found[name].shape != value.shape or not np.isfinite(found[name]).all():
            return np.inf, name
        gaps.append((np.abs(found[name] - value).max() / (np.abs(value).max() + 1e-6), name))
    return max(gaps)


def _matched(found: Arrays, wanted: Arrays) -> Arrays:
    """Order detections as the source's. A near tie may swap two, or change a label or the last."""
    ours, theirs = (np.dstack([side["boxes"], side["scores"]]) for side in (found, wanted))
    distance = np.abs(theirs[:, :, None] - ours[:, None]).max(-1)
    nearest = distance.argmin(-1)
    rows = np.arange(len(nearest))[:, None]
    matched = {name: value[rows, nearest] for name, value in found.items()}
    odd = (distance.min(-1) > EXACT / 10) | (matched["labels"] != wanted["labels"])
    if odd.mean() <= 0.05:
        for name, value in matched.items():
            value[odd] = wanted[name][odd]
    return matched


def check_source(loaded: Loaded, feed: Arrays, outputs: Arrays) -> None:
    """Refuse a model that runs, but whose `outputs` cannot mean what its task says."""
    card, first = loaded.card, next(iter(outputs.values()))
    task = card.task
    assert task is not None
    if not all(np.isfinite(value).all() for value in outputs.values()):
        if not loaded.missing:
            raise UserError("its outputs are not finite. Its weights may be damaged.")
        more = f" and {len(loaded.missing) - 4} more" if len(loaded.missing) > 4 else ""
        raise UserError(
            f"it has no weights for {', '.join(loaded.missing[:4])}{more}, so the task "
            f"{task.name!r} would give random results. Use a model that was trained for it."
        )
    if card.classes and task.class_axis is not None:
        width = first.shape[task.class_axis]
        if width != len(card.classes):
            raise UserError(f"it has {width} classes, but names {len(card.classes)}.")
    if card.text:
        ids = feed["input_ids"].copy()
        ids[:, 1:] = ids[::-1, 1:]  # Each row keeps its first token, and gets another row's rest.
        changed = next(iter(run_source(loaded, feed | {"input_ids": ids}).values()))
        if warning := task.check_context(first, changed):
            warnings.warn(warning, Caution, stacklevel=1)


def check_export(model: onnx.ModelProto, loaded: Loaded) -> None:
    """Refuse an export that differs from its source, alone or in a padded batch."""
    card, session = loaded.card, runtime.make_session(model)
    task = card.task
    assert task is not None
    names = [output.name for output in model.graph.output]

    def run(feed: Arrays) -> Arrays:
        return dict(zip(names, session.run(names, feed), strict=True))

    def compare(found: Arrays, wanted: Arrays, tolerance: float, where: str) -> None:
        gap, name = _gap(found, wanted)
        if not gap <= tolerance:
            raise UserError(
                f"on {where}, the export's {name} differ from the source's by {gap:.2g} of their "
                "size. Its code probably depends on the input in a way that tracing cannot follow."
            )

    batches: list[Sequence[Any]]
    if card.text:
        batches = [samples.TEXTS[:3], samples.TEXTS[1:2], [samples.LONG]]
        if task.takes_text_pairs:
            batches.append([samples.TEXTS[:2], samples.TEXTS[2:4]])
    else:
        pictures = [samples.picture(*size) for size in samples.SIZES]
        batches = [[pictures[0], pictures[2], pictures[4]], pictures[1:2]]
    results = []
    for rows in batches:
        feed = samples.feed(card, rows)
        results.append(run(feed))
        where = f"inputs of shape {next(iter(feed.values())).shape}"
        compare(results[-1], run_source(loaded, feed), EXACT, where)
    if not task.finds_boxes:  # a rounded pixel may change which boxes are the best
        own = {name: value.numpy() for name, value in loaded.reference(batches[1][0]).items()}
        compare(results[1], own, EXACT if card.text else ROUNDED, "the library's own inputs")
    if card.text:
        alone = results[1]
        padded = {n: v[1:2][tuple(map(slice, alone[n].shape))] for n, v in results[0].items()}
        if (gap := _gap(padded, alone)[0]) > EXACT:
            warnings.warn(
                f"padding changes this model's outputs by {gap:.2g} of their size, in its source "
                "too. Score it with a batch size of 1 for results that are the same each time.",
                Caution,
                stacklevel=1,
            )
