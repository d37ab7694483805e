"""Notice a collapse in a job that has no rows, by running both models on noise.

A model may answer noise quite unlike real rows, so this cannot tell how much was lost. It only
catches a model whose outputs have next to nothing in common with the reference's.
"""

from collections.abc import Sequence

import numpy as np

from ndspark.compress.evaluate import collapse
from ndspark.compress.graph.network import Tensors
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.linked import LinkedModel
from ndspark.ml.graph.running import runtime
from ndspark.spark_ext.errors import UserError

_UNRELATED_ERROR = 0.7  # An output of zeros has a relative error of 1.
# A bias can hide that error, so how an output changes from one input to the next is compared too.
_UNRELATED_CORRELATION = 0.3
_FLAT_DEVIATION = 0.14  # as a share of the reference's
_ROUNDING = 1e-5  # An output that varies by less than this share of its size is a constant.
_WANTED_VALUES, _FEWEST_RUNS, _MOST_RUNS = 256, 8, 64
_MOST_HELD_VALUES = 2**23


def collapses_on_noise(
    reference: LinkedModel, model: LinkedModel, example: Tensors, outputs: Sequence[str]
) -> list[str]:
    """Return a sentence for each collapsed output. The inputs have the shapes of `example`."""
    if not outputs:
        return []
    session = runtime.low_memory_session(reference.model, threads=1)
    try:
        before = [binding.run(session, _noise(example, 0), outputs)]
        for seed in range(1, _count_runs(example, before[0])):
            before.append(binding.run(session, _noise(example, seed), outputs))
    except UserError:  # The model does not take just any numbers.
        return []
    session = runtime.low_memory_session(model.model, threads=1)
    after = [binding.run(session, _noise(example, seed), outputs) for seed in range(len(before))]
    sentences = []
    for index, name in enumerate(outputs):
        runs = [run[index] for run in (*before, *after)]
        if len({run.shape for run in runs}) > 1:
            continue
        old, new = np.reshape(runs, (2, len(before), -1))
        finite = np.isfinite(old).all(axis=0)
        old, new = old[:, finite].astype(float), new[:, finite].astype(float)
        if not np.isfinite(new).all():
            sentences.append(collapse.describe(name, "", is_finite=False))
        elif _is_far(old, new) or _changes_unlike(old, new):
            sentences.append(collapse.describe(name, " on made-up inputs"))
    return sentences


def _takes_noise(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and array.std() > 0  # A mask is constant, and stays so.


def _noise(example: Tensors, seed: int) -> Tensors:
    random = np.random.default_rng(seed)
    return {
        name: np.asarray(random.standard_normal(array.shape), array.dtype)
        if _takes_noise(array)
        else array
        for name, array in example.items()
    }


def _count_runs(example: Tensors, outputs: Sequence[np.ndarray]) -> int:
    """Return how many batches it takes to see how the smallest output varies."""
    if not any(map(_takes_noise, example.values())):
        return 1
    sizes = [max(output.size, 1) for output in outputs]
    runs = np.clip(_WANTED_VALUES // min(sizes), _FEWEST_RUNS, _MOST_RUNS)
    return int(np.clip(_MOST_HELD_VALUES // sum(sizes), 1, runs))


def _is_far(old: np.ndarray, new: np.ndarray) -> bool:
    return bool(np.linalg.norm(new - old) > _UNRELATED_ERROR * np.linalg.norm(old))


def _changes_unlike(old: np.ndarray, new: np.ndarray) -> bool:
    """Say whether `new` is flat from run to run, or varies in a way that is unrelated to `old`."""
    if ((old >= 0) & (old <= 1)).all():  # A small probability varies erratically, unlike its log.
        has_odds = ((old > _ROUNDING) & (old < 1 - _ROUNDING)).all(axis=0)
        old, new = (_log_odds(values[:, has_odds]) for values in (old, new))
    size = np.linalg.norm(old)
    old, new = old - old.mean(axis=0), new - new.mean(axis=0)
    old_deviation, new_deviation = np.linalg.norm(old), np.linalg.norm(new)
    if old_deviation <= _ROUNDING * size:
        return False
    if new_deviation < _FLAT_DEVIATION * old_deviation:
        return True
    return bool((old * new).sum() < _UNRELATED_CORRELATION * old_deviation * new_deviation)


def _log_odds(shares: np.ndarray) -> np.ndarray:
    return np.log(shares.clip(min=1e-30)) - np.log((1 - shares).clip(min=1e-30))
