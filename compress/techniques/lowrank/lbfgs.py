"""Minimise a function of one vector by L-BFGS, with a preconditioner that changes as it goes.

L-BFGS estimates the inverse Hessian from the last few steps, starting from a first guess. SciPy's
version always takes a multiple of the identity for that guess. Here the caller supplies it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Evaluate = Callable[
    [np.ndarray], tuple[float, np.ndarray]
]  # from a point to its value and gradient
Precondition = Callable[[np.ndarray], np.ndarray]  # multiplies by a guess at the inverse Hessian

_REMEMBERED_STEPS = 8
_STEPS_PER_ROUND = 6  # Each round begins with a test for convergence and a new preconditioner.
_STALLED_RATIO = 0.998  # A round that leaves more than this share of the value is the last.
_FIRST_STEP_SCALE = 0.3  # The first step has no measured curvature to go by, so it is cautious.
_BACKTRACKS = 8
_BACKTRACK_RATIO = 0.3


class _PastStep(NamedTuple):
    """A step that was taken. Both vectors are the value before it less the value after it."""

    point_change: np.ndarray
    gradient_change: np.ndarray
    curvature: float  # the dot product of the two


def minimise(
    evaluate: Evaluate,
    preconditioner_at: Callable[[np.ndarray], Precondition],
    start: np.ndarray,
    max_steps: int,
    negligible: float,
) -> tuple[np.ndarray, float]:
    """Return the best point found, and its value. It stops early if the value is `negligible`."""
    point = start
    value, gradient = evaluate(point)
    history: deque[_PastStep] = deque(maxlen=_REMEMBERED_STEPS)
    value_before_round = np.inf
    for number in range(max_steps):
        if number % _STEPS_PER_ROUND == 0:
            if not negligible < value < _STALLED_RATIO * value_before_round:
                break
            value_before_round = value
            precondition = preconditioner_at(point)
        step = _newton_step(gradient, history, precondition)
        improvement = _backtrack(evaluate, point, value, step)
        if improvement is None:
            break
        step, new_value, new_gradient = improvement
        gradient_change = gradient - new_gradient
        curvature = float(step @ gradient_change)
        if curvature > 0:  # Otherwise the estimated Hessian would not stay positive definite.
            history.append(_PastStep(step, gradient_change, curvature))
        point = point - step
        value, gradient = new_value, new_gradient
    return point, value


def _backtrack(
    evaluate: Evaluate, point: np.ndarray, value: float, step: np.ndarray
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """Shorten a step until it lowers the value. Return it with the new value and gradient."""
    for _ in range(_BACKTRACKS):
        new_value, new_gradient = evaluate(point - step)
        if new_value < value:
            return step, new_value, new_gradient
        step = step * _BACKTRACK_RATIO
    return None


def _newton_step(
    gradient: np.ndarray, history: Sequence[_PastStep], precondition: Precondition
) -> np.ndarray:
    """Multiply the gradient by the estimated inverse Hessian, by L-BFGS's two-loop recursion."""
    step = gradient.copy()
    coefficients = []
    for past in reversed(history):
        coefficient = float(past.point_change @ step) / past.curvature
        step -= coefficient * past.gradient_change
        coefficients.append(coefficient)

    scale = _FIRST_STEP_SCALE
    if history:  # Scale the preconditioner to agree with the curvature along the latest step.
        latest = history[-1]
        predicted = float(latest.gradient_change @ precondition(latest.gradient_change))
        scale = latest.curvature / max(predicted, 1e-30)
    step = scale * precondition(step)

    for past, coefficient in zip(history, reversed(coefficients), strict=True):
        correction = coefficient - float(past.gradient_change @ step) / past.curvature
        step += correction * past.point_change
    return step
