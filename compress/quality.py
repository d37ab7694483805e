"""Compare models with the original on rows that were not used for fitting."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from compress.network import CORES, Network, Part
from compress.patches import real_positions
from compress.score import Term
from compress.workspace import Batch, Parcel
from ml.graph import binding, runtime
from spark_ext.errors import UserError

Sums = dict[str, float]


def head(
    network: Network, terms: Sequence[Term], batches: Sequence[Batch]
) -> tuple[str, str] | None:
    """Return the output that is judged and its task, or None if none has a row for each row.

    It is the one that best answers the labels, or with no labels the first that holds classes.
    """
    run = Part(network, network.outputs)
    results = [run(batch.feeds) for batch in batches]
    ranked = [node for node in network.nodes if node.op_type == "TopK"]
    logits = network.downstream(term.tensor for term in terms if term.axis is not None)
    logits -= network.downstream(name for node in ranked for name in node.output)
    misses, errors = dict[tuple[str, str], float](), []
    for name in network.outputs:
        output = results[0][name]
        numeric = isinstance(output, np.ndarray) and output.dtype.kind in "fiub"
        if not numeric or output.shape[:1] != (len(batches[0].mask),) or not output.size:
            continue
        pairs = [(_with_rows(r[name], b), b.labels) for r, b in zip(results, batches, strict=True)]
        pairs = [pair for pair in pairs if pair[0].shape[1:] == output.shape[1:]]
        given = [labels for _, labels in pairs if labels is not None]
        output = np.concatenate([found for found, _ in pairs])
        labels = np.concatenate(given) if given else None
        if output.ndim == 2 and any(node.output[1] == name for node in ranked):
            output = output[:, 0]  # the best of the top classes
        try:
            task = task_of(output, labels, name in logits)
            misses[name, task] = task == "values" if labels is None else _miss(task, output, labels)
        except UserError as error:
            errors.append(error)
    if errors and not misses:
        raise errors[0]
    return min(misses, key=misses.__getitem__, default=None)


def _with_rows(output: np.ndarray, batch: Batch) -> np.ndarray:
    """Give back the axis that a final `squeeze()` takes from a batch of one row."""
    squeezed = len(batch.mask) == 1 and output.ndim < 2 and output.shape != (1,)
    return output[None] if squeezed else output


def _miss(task: str, output: np.ndarray, labels: np.ndarray) -> float:
    """Return the share of the labels, or of their variance, that an output gets wrong."""
    if task != "values":
        return float(np.mean(_classes(task, output) != truth(task, labels, output)))
    gap = output - labels.reshape(output.shape).astype(float)
    return float(np.mean(gap**2) / (labels.var(dtype=float) or 1))


def task_of(output: np.ndarray, labels: np.ndarray | None, logits: bool) -> str:
    """Say how an output answers: "scores" for classes, a "class", a "chance", or "values"."""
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
            "each output. Compression needs no label: leave it out."
        )
    return "values"


def _one_hot(labels: np.ndarray, width: int) -> bool:
    flat = labels.reshape(len(labels), -1)
    return flat.shape[1] == width and flat.min() == 0 and bool((flat.sum(axis=1) == 1).all())


def _classes(task: str, output: np.ndarray) -> np.ndarray:
    flat = output.reshape(len(output), -1)
    if task == "scores":
        return flat.argmax(axis=1)
    return flat[:, 0] if task == "class" else flat[:, 0] > (0.5 if task == "chance" else 0)


def truth(task: str, labels: np.ndarray, output: np.ndarray) -> np.ndarray:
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


def compare(
    models: Sequence[Parcel[bytes]], chunks: Sequence[Parcel[list[Batch]]], output: str, task: str
) -> list[Sums]:
    """Return sums over the rows for each model. The first is the original."""
    sessions = [runtime.make_session(model.open(), threads=CORES.get()) for model in models]
    totals: list[Sums] = [{} for _ in models]
    for batch in (batch for chunk in chunks for batch in chunk.open()):
        results = [_with_rows(binding.run(s, batch.feeds, [output])[0], batch) for s in sessions]
        for total, found in zip(totals, results, strict=True):
            if found.shape == results[0].shape and len(found) == len(batch.mask):
                add(total, _sums(task, results[0], found, batch))
    return totals


def add(total: Sums, more: Sums) -> None:
    for name, value in more.items():
        total[name] = total.get(name, 0.0) + float(value)


def _sums(task: str, original: np.ndarray, found: np.ndarray, batch: Batch) -> Sums:
    rows, real = batch.real, np.isfinite(original)
    if original.ndim > 2:  # with two axes, the second counts features even if it fits the mask
        real &= real_positions(original.shape, batch.mask)
    old, new = (
        np.where(real, a, 0).reshape(len(a), -1)[rows].astype(float) for a in (original, found)
    )
    norms = np.linalg.norm(old, axis=1) * np.linalg.norm(new, axis=1)
    sums = {
        "rows": rows.sum(),
        "cosine": np.divide(np.vecdot(old, new), norms, np.ones(len(old)), where=norms > 0).sum(),
        "error": ((new - old) ** 2).sum(),
        "energy": (old**2).sum(),
    }
    if task != "values":
        before, after = _classes(task, old), _classes(task, new)
        right = before if batch.labels is None else truth(task, batch.labels[rows], old)
        sums["agreement"] = (before == after).sum()
        sums["lost"] = ((before == right) & (after != right)).sum()
        sums["gained"] = ((before != right) & (after == right)).sum()
        if batch.labels is not None:
            sums["accuracy"] = (after == right).sum()
    elif batch.labels is not None:
        sums["missed"] = ((new - batch.labels[rows].reshape(new.shape)) ** 2).mean(axis=1).sum()
    return sums


def summary(sums: Sums) -> dict[str, Any]:
    """Turn sums into the report's figures. A drop is paired: both models saw the same rows."""
    names = ("accuracy", "agreement", "drop", "drop_error", "cosine", "relative_error", "rmse")
    facts: dict[str, Any] = dict.fromkeys(names)
    if not (rows := sums.get("rows")):
        return facts
    facts["cosine"] = sums["cosine"] / rows
    facts["relative_error"] = math.sqrt(sums["error"] / (sums["energy"] or 1))
    facts.update({name: 100 * sums[name] / rows for name in names[:2] if name in sums})
    if "lost" in sums:
        net, changed = sums["lost"] - sums["gained"], sums["lost"] + sums["gained"]
        facts["drop"] = 100 * net / rows
        # Agresti and Min add one changed row, so that none changing is not taken for certainty.
        facts["drop_error"] = 100 * math.sqrt(changed + 1 - net**2 / (rows + 2)) / (rows + 2)
    if "missed" in sums:
        facts["rmse"] = math.sqrt(sums["missed"] / rows)
    return {name: v if v is None or math.isfinite(v) else None for name, v in facts.items()}
