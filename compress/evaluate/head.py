"""Choose the output that a report's figures are of, and how it answers a row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ndspark.compress.analysis.score import ScoredTensor
from ndspark.compress.graph.network import Network
from ndspark.compress.graph.partial import PartialSession
from ndspark.ml.feeding.feeder import Batch
from ndspark.spark_ext.errors import UserError


class Head(NamedTuple):
    """The `task` is "scores" for classes, a "class", a "chance", a "logit", or "values"."""

    output: str
    task: str


def find_head(
    network: Network,
    terms: Sequence[ScoredTensor],
    batches: Sequence[Batch],
    labels: np.ndarray | None,
) -> Head | None:
    """Return the output that best answers the labels, or with none the first that holds classes.

    There is none if no output has a row for each row.
    """
    run = PartialSession(network, network.main_outputs)
    results = [run(batch.feeds) for batch in batches]
    ranked = [node for node in network.nodes if node.op_type == "TopK"]
    logits = network.downstream(term.tensor for term in terms if term.axis is not None)
    logits -= network.downstream(name for node in ranked for name in node.output)
    misses, errors = dict[Head, float](), []
    for name in network.main_outputs:
        output = results[0][name]
        numeric = isinstance(output, np.ndarray) and output.dtype.kind in "fiub"
        if not numeric or output.shape[:1] != (len(batches[0].mask),) or not output.size:
            continue
        pairs = [
            (with_rows(r[name], b)[b.real], b.rows) for r, b in zip(results, batches, strict=True)
        ]
        pairs = [pair for pair in pairs if pair[0].shape[1:] == output.shape[1:]]
        output, rows = (np.concatenate(side) for side in zip(*pairs, strict=True))
        own = None if labels is None else labels[rows]
        if output.ndim == 2 and any(node.output[1] == name for node in ranked):
            output = output[:, 0]  # the best of the top classes
        try:
            task = _task_of(output, own, name in logits)
            misses[Head(name, task)] = task == "values" if own is None else _miss(task, output, own)
        except UserError as error:
            errors.append(error)
    if errors and not misses:
        raise errors[0]
    return min(misses, key=misses.__getitem__, default=None)


def with_rows(output: np.ndarray, batch: Batch) -> np.ndarray:
    """Give back the axis that a final `squeeze()` takes from a batch of one row."""
    squeezed = len(batch.mask) == 1 and output.ndim < 2 and output.shape != (1,)
    return output[None] if squeezed else output


def _miss(task: str, output: np.ndarray, labels: np.ndarray) -> float:
    """Return the share of the labels, or of their variance, that an output gets wrong."""
    if task != "values":
        return float(np.mean(classes(task, output) != _truth(task, labels, output)))
    gap = output - labels.reshape(output.shape).astype(float)
    return float(np.mean(gap**2) / (labels.var(dtype=float) or 1))


def _task_of(output: np.ndarray, labels: np.ndarray | None, logits: bool) -> str:
    width = output[0].size
    flat = output.ndim == 2 or output.shape[1:2] == (width,)
    if labels is not None and labels.dtype.kind not in "fiub":
        raise UserError("the labels are text, expected class numbers from 0, or values.")
    if output.dtype.kind != "f" and width == 1:
        return "class"
    if labels is None:
        return "scores" if logits and flat and width > 1 else "values"
    whole = bool((labels == np.round(labels.astype(float))).all())
    if width > 1 and flat and whole and (labels[0].size == 1 or _one_hot(labels, width)):
        return "scores"
    if width == labels[0].size == 1 and np.isin(labels, (0, 1)).all():
        return "chance" if 0 <= output.min() <= output.max() <= 1 else "logit"
    if labels[0].size != width:
        raise UserError(
            f"a label has shape {list(labels.shape[1:])} and the model's output "
            f"{list(output.shape[1:])}, expected one class number for each row, or a value for "
            "each output. Name a metric that takes such labels, or leave label out."
        )
    return "values"


def _one_hot(labels: np.ndarray, width: int) -> bool:
    flat = labels.reshape(len(labels), -1)
    return flat.shape[1] == width and flat.min() == 0 and bool((flat.sum(axis=1) == 1).all())


def classes(task: str, output: np.ndarray) -> np.ndarray:
    flat = output.reshape(len(output), -1)
    if task == "scores":
        return flat.argmax(axis=1)
    return flat[:, 0] if task == "class" else flat[:, 0] > (0.5 if task == "chance" else 0)


def _truth(task: str, labels: np.ndarray, output: np.ndarray) -> np.ndarray:
    """Return each row's class."""
    flat, count = labels.reshape(len(labels), -1), output[0].size
    if flat.shape[1] > 1:
        return flat.argmax(axis=1)
    if task == "scores" and not 0 <= flat.min() <= flat.max() < count:
        raise UserError(
            f"the labels run from {flat.min()} to {flat.max()}, expected 0 to {count - 1} "
            f"for a model with {count} classes."
        )
    return flat[:, 0]
