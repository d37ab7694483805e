"""Check a model before it is traced, and check its export against it afterwards.

Tracing records one path through the model's code. So the export is tried on other batch sizes,
lengths and picture sizes than it was traced with.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch

from ndspark.ml.graph.running import runtime
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import samples
from ndspark.ml.hub.exporting.checkpoint import ExportWarning
from ndspark.ml.hub.exporting.loaded import ExportableModel
from ndspark.ml.tasks import Task
from ndspark.spark_ext.errors import UserError

Arrays = dict[str, np.ndarray]

# Each tolerance is a share of an output's largest value.
_FLOAT32_TOLERANCE = 1e-3  # Float32 arithmetic in another order stays well within this.
_PIXEL_TOLERANCE = 3e-2  # This allows for pixels that two libraries round differently.

_SAME_DETECTION_DISTANCE = 1e-4  # Two detections are the same if box and score are this close.
_MAX_UNMATCHED_DETECTIONS = 0.05  # Near ties may change this share of a model's detections.
_MAX_WEIGHTS_LISTED = 4


def run_source(loaded: ExportableModel, feed: Arrays) -> Arrays:
    """Run the torch model on NumPy arrays."""
    outputs = loaded.run({name: torch.from_numpy(value) for name, value in feed.items()})
    return {name: value.numpy() for name, value in outputs.items()}


def check_source(loaded: ExportableModel, feed: Arrays, outputs: Arrays) -> None:
    """Refuse a model whose `outputs` for this `feed` cannot mean what its task says."""
    card = loaded.card
    task = card.task
    assert task is not None
    if not all(np.isfinite(value).all() for value in outputs.values()):
        raise _not_finite_error(loaded.missing_weights, task)
    main_output = next(iter(outputs.values()))
    if card.classes and task.class_axis is not None:
        class_count = main_output.shape[task.class_axis]
        if class_count != len(card.classes):
            raise UserError(f"it has {class_count} classes, but names {len(card.classes)}.")
    if card.text:
        ids = feed["input_ids"].copy()
        ids[:, 1:] = ids[::-1, 1:]  # Each row keeps its first token, and gets another row's rest.
        changed_output = next(iter(run_source(loaded, feed | {"input_ids": ids}).values()))
        if warning := task.check_context(main_output, changed_output):
            warnings.warn(warning, ExportWarning, stacklevel=1)


def _not_finite_error(missing_weights: Sequence[str], task: Task) -> UserError:
    if not missing_weights:
        return UserError("its outputs are not finite. Its weights may be damaged.")
    listed = ", ".join(missing_weights[:_MAX_WEIGHTS_LISTED])
    if len(missing_weights) > _MAX_WEIGHTS_LISTED:
        listed += f" and {len(missing_weights) - _MAX_WEIGHTS_LISTED} more"
    return UserError(
        f"it has no weights for {listed}, so the task {task.name!r} would give random results. "
        "Use a model that was trained for it."
    )


def check_export(model: onnx.ModelProto, loaded: ExportableModel) -> None:
    """Refuse an export whose outputs differ from its source's, for one row or a padded batch."""
    card = loaded.card
    task = card.task
    assert task is not None
    session = runtime.make_session(model)
    names = [output.name for output in model.graph.output]

    def run_and_compare(rows: Sequence[Any]) -> Arrays:
        feed = samples.feed(card, rows)
        outputs = dict(zip(names, session.run(names, feed), strict=True))
        where = f"inputs of shape {next(iter(feed.values())).shape}"
        _check_close(outputs, run_source(loaded, feed), task, _FLOAT32_TOLERANCE, where)
        return outputs

    batch, row, other_batches = _sample_rows(card, task)
    batch_outputs = run_and_compare(batch)
    row_outputs = run_and_compare([row])
    for rows in other_batches:
        run_and_compare(rows)
    if not task.finds_boxes:  # For a detector, one rounded pixel may change which boxes are best.
        reference = {name: value.numpy() for name, value in loaded.reference(row).items()}
        tolerance = _FLOAT32_TOLERANCE if card.text else _PIXEL_TOLERANCE
        _check_close(row_outputs, reference, task, tolerance, "the library's own inputs")
    if card.text:
        _warn_if_padding_matters(batch_outputs, batch.index(row), row_outputs)


def _sample_rows(card: Card, task: Task) -> tuple[Sequence[Any], Any, list[Sequence[Any]]]:
    """Return raw rows to try: a batch of three sizes, one row to run alone, and further batches.

    For a text model, that one row is the shortest of the batch, and so the most padded in it.
    """
    if not card.text:
        pictures = [samples.picture(*size) for size in samples.SIZES]
        return pictures[::2], pictures[1], []
    other_batches: list[Sequence[Any]] = [[samples.LONG]]
    if task.takes_text_pairs:
        other_batches.append([samples.TEXTS[:2], samples.TEXTS[2:4]])  # Each row is a pair.
    return samples.TEXTS[:3], samples.TEXTS[1], other_batches


def _check_close(
    exported: Arrays, expected: Arrays, task: Task, tolerance: float, where: str
) -> None:
    """Refuse an export whose outputs are not as expected. `where` describes the inputs."""
    if task.finds_boxes and exported["boxes"].shape == expected["boxes"].shape:
        exported = _match_detections(exported, expected)
    difference, name = _largest_difference(exported, expected)
    if not difference <= tolerance:  # Written this way, it refuses NaN too.
        raise UserError(
            f"on {where}, the export's {name} differ from the source's by {difference:.2g} of "
            "their size. Its code probably depends on the input in a way that tracing cannot "
            "follow."
        )


def _warn_if_padding_matters(batch_outputs: Arrays, row: int, alone: Arrays) -> None:
    """Warn if a row of a padded batch has other outputs than it has `alone`."""
    in_batch = {}
    for name, value in batch_outputs.items():
        without_padding = tuple(slice(size) for size in alone[name].shape)
        in_batch[name] = value[row : row + 1][without_padding]
    difference, _ = _largest_difference(in_batch, alone)
    if difference > _FLOAT32_TOLERANCE:
        warnings.warn(
            f"padding changes this model's outputs by {difference:.2g} of their size, in its "
            "source too. Score it with a batch size of 1 for results that are the same each time.",
            ExportWarning,
            stacklevel=1,
        )


def _largest_difference(actual: Arrays, expected: Arrays) -> tuple[float, str]:
    """Return the largest difference, as a share of its output's largest value, and that output."""
    differences = [(0.0, "")]
    for name, value in expected.items():
        if actual[name].shape != value.shape or not np.isfinite(actual[name]).all():
            return np.inf, name
        scale = np.abs(value).max() + 1e-6
        differences.append((np.abs(actual[name] - value).max() / scale, name))
    return max(differences)


def _match_detections(exported: Arrays, expected: Arrays) -> Arrays:
    """Put the export's detections in the source's order, so that they can be compared.

    A near tie may swap two detections, change a label, or change which one is the last to be kept.
    So if only a few have no match, they are replaced by the source's.
    """
    ours = np.dstack([exported["boxes"], exported["scores"]])  # (photos, detections, 5)
    theirs = np.dstack([expected["boxes"], expected["scores"]])
    distances = np.abs(theirs[:, :, None] - ours[:, None]).max(-1)  # (photos, theirs, ours)
    nearest = distances.argmin(-1)
    photos = np.arange(len(nearest))[:, None]
    matched = {name: value[photos, nearest] for name, value in exported.items()}
    too_far = distances.min(-1) > _SAME_DETECTION_DISTANCE
    unmatched = too_far | (matched["labels"] != expected["labels"])
    if unmatched.mean() <= _MAX_UNMATCHED_DETECTIONS:
        for name, value in matched.items():
            value[unmatched] = expected[name][unmatched]
    return matched
