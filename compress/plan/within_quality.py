"""Return layers to float until a model keeps its quality. A job that only quantises does this.

The plan comes from a model of rounding noise, which cannot foresee all that rounding does. So the
finished model is measured, and if it loses too much, the layers to blame are found by experiment:

1. Group testing. Each half of the layers is quantised alone and run on a few rows. The group that
   loses most is halved again, until what is left in groups loses little.
2. The layers are ranked by their loss, for what quantising them is worth. A few trials find the
   shortest run of that ranking whose return to float is enough.
3. Held-out rows, which took no part in either step, must confirm the choice.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ndspark.compress.plan.trial import Trial

Layers = Sequence[int]  # the indices of some of the quantised layers, in the graph's order

_TARGET = 0.75  # Aim at this share of the limit, so that the choice holds on other rows too.
_NEGLIGIBLE = 0.03  # as a share of the limit
_MOST_SPLITS = 24
_MOST_TRIALS = 8
_MOST_CONFIRMATIONS = 3


@dataclass(frozen=True)
class Experiments:
    """Each function quantises only the given layers. A loss is a share of what may be lost."""

    rough_loss: Callable[[Layers], float]  # quickly, on a few rows
    loss: Callable[[Layers], float]  # of the finished model, on the rows that choose
    confirm: Callable[[Layers], tuple[Trial, float]]  # the same model, on the held-out rows


def within_quality(
    predicted_losses: Sequence[float], worths: Sequence[float], experiments: Experiments
) -> Trial | None:
    """Return the model with the most quantised layers that keeps its quality, if any does.

    Quantising all the layers is known to lose too much.
    """
    count = len(worths)
    losses = _blame(np.array(predicted_losses), experiments.rough_loss)
    # Adding the mean worth keeps many small layers from being returned in place of one large one.
    ranking = np.argsort(-losses / (np.array(worths) + np.mean(worths) + 1e-12), kind="stable")
    # For each number of returned layers, this is what the others are expected to lose.
    expected = np.append(np.cumsum(losses[ranking][::-1])[::-1], 0)

    def quantised(returned: int) -> list[int]:
        return sorted(ranking[returned:].tolist())

    measured: dict[int, float] = {}  # by the number of returned layers
    too_few, target = 0, _TARGET
    for _ in range(_MOST_CONFIRMATIONS):
        for _ in range(_MOST_TRIALS):
            returned = _next_trial(expected, measured, too_few, target)
            if returned is None:
                break
            measured[returned] = experiments.loss(quantised(returned))
        _, returned = _bracket(measured, too_few, count, target)
        if returned == count:
            break
        trial, loss = experiments.confirm(quantised(returned))
        if loss <= 1:
            return trial
        # The rows that choose are easier than others, so aim lower by as much.
        too_few, target = returned, min(target, measured[returned]) * max(_TARGET / loss, 0.1)
    return None


def _blame(predicted: np.ndarray, rough_loss: Callable[[Layers], float]) -> np.ndarray:
    """Return each layer's loss. Within a group, it is shared out much as was predicted."""
    groups = {range(len(predicted)): math.inf}
    for _ in range(_MOST_SPLITS):
        divisible = [group for group in groups if len(group) > 1]
        if sum(groups[group] for group in divisible) <= _TARGET / 2:
            break
        worst = max(divisible, key=groups.__getitem__)
        first, second = worst[: len(worst) // 2], worst[len(worst) // 2 :]
        groups[first] = rough_loss(first)
        rest = groups.pop(worst) - groups[first]
        # Large losses do not add up. But where one half has none, the other needs no experiment.
        is_one_sided = math.isfinite(rest) and min(groups[first], abs(rest)) < _NEGLIGIBLE
        groups[second] = max(rest, 0) if is_one_sided else rough_loss(second)
    losses = np.zeros(len(predicted))
    for group, loss in groups.items():
        weights = predicted[group] + predicted[group].mean() / 4 + 1e-30
        losses[group] = min(loss, 1e6) * weights / weights.sum()
    return losses


def _bracket(
    measured: dict[int, float], too_few: int, count: int, target: float
) -> tuple[int, int]:
    """Return the most returned layers that are known to be too few, and the fewest to be enough."""
    enough = min(
        (n for n, loss in measured.items() if loss <= target and n > too_few), default=count
    )
    return max(n for n in (too_few, *measured) if n < enough), enough


def _next_trial(
    expected: np.ndarray, measured: dict[int, float], too_few: int, target: float
) -> int | None:
    """Return how many layers to return in the next trial, or None if no trial is worth making."""
    low, high = _bracket(measured, too_few, len(expected) - 1, target)
    if high - low <= 1:
        return None
    if high in measured and low in measured:
        return (low + high) // 2
    scale = 1.0
    if measured:  # The latest trial shows how far the expectations are off.
        latest = next(reversed(measured))
        scale = measured[latest] / max(expected[latest], 1e-12)
    guess = int(np.argmax(scale * expected <= target))
    if guess >= high and high in measured:
        return None
    # Each failure doubles the least step, in case the expectations say nothing.
    failures = sum(loss > target for loss in measured.values())
    least_step = min(2 ** max(failures - 1, 0), (high - low) // 2)
    return min(max(guess, low + least_step), high - 1)
