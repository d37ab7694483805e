"""GPTQ (Frantar et al., 2022): round inputs' weights in turn, each making up for those before it.

Inputs are correlated, so the error of rounding one input's weights can be partly cancelled by
changing the weights of the inputs that are not yet rounded. Write the inputs' covariance as `U U'`,
with `U` upper triangular. If `E` is the weights less their rounded values, `(inputs, outputs)`, the
output's squared error is the squared norm of `U' E`. Row `i` of that involves only the inputs up to
`i`. So when input `i`'s turn comes, it is aimed at the value that would make that row zero.
"""

from collections.abc import Callable

import numpy as np

_BATCH_INPUTS = 64  # So many inputs get the errors of all earlier batches by one matrix product.


def feedback_matrix(upper: np.ndarray) -> np.ndarray:
    """Return the matrix whose entry `[i, j]` is how much input `i` takes of input `j`'s error."""
    return np.ascontiguousarray((upper / np.diagonal(upper)).T)


def round_in_turn(
    weight: np.ndarray, feedback: np.ndarray, round_input: Callable[[int, np.ndarray], np.ndarray]
) -> None:
    """Call `round_input(index, aim)` for each row of a weight of `(inputs, outputs)`, in order.

    `aim` is the row with the corrections for earlier errors. The function must round it, keep the
    integers, and return the real values that they stand for.
    """
    errors = np.empty_like(weight)
    for start in range(0, len(weight), _BATCH_INPUTS):
        batch = slice(start, start + _BATCH_INPUTS)
        aims = weight[batch] + feedback[batch, :start] @ errors[:start]
        for index, aim in enumerate(aims, start):
            aim += feedback[index, start:index] @ errors[start:index]
            errors[index] = weight[index] - round_input(index, aim)
