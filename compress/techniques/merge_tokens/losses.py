"""Measure what a merge after each block would lose, from a few runs.

No gradient predicts which tokens would be merged, so candidates are run. The losses change smoothly
with the share that stays and with the depth, so three shares are run at a few blocks, and the other
losses are interpolated on logarithmic scales.
"""

import functools

import numpy as np

from ndspark.compress.analysis.offers import SensitivityCurve
from ndspark.compress.techniques.merge_tokens.merging import RULES
from ndspark.compress.techniques.merge_tokens.rewriting import CheckedStack, merge_tokens
from ndspark.compress.techniques.positions import Measuring

SHARES = (0.9, 0.8, 0.7, 0.62, 0.55, 0.5, 0.45, 0.4, 0.35, 0.3, 0.25, 0.2, 0.15, 0.1)
_RUN_SHARES = (0.7, 0.4, 0.15)
_MOST_RUN_BLOCKS = 6
_MOST_MACS = 2e12  # for all runs together
_RUN_COST = 1 / 4  # On average, a run costs this share of the whole model.
_FEWEST_ROWS, _MOST_ROWS = 8, 32
_MOST_EMBEDDED_ROWS = 16  # An embedding's loss varies far less from row to row than a class's.
_LEAST_LOSS = 1e-9
_SLOPES = (1.5, 4.0)  # Beyond the runs, a loss goes by such a power of the log of the share.


def measure_curves(
    checked: CheckedStack, macs: int, measuring: Measuring
) -> list[SensitivityCurve]:
    """Return each block's curve, for the rule that loses least. `macs` are those of a row."""
    depth = len(checked.stack.blocks)
    count = min(2 + depth // 3, _MOST_RUN_BLOCKS)
    blocks = np.unique(np.linspace(0, depth - 1, count).round().astype(int)).tolist()
    runs = len(blocks) * len(_RUN_SHARES) + len(RULES)
    most_rows = _MOST_EMBEDDED_ROWS if measuring.fitting.workspace.is_for_search else _MOST_ROWS
    rows = int(np.clip(_MOST_MACS / (runs * _RUN_COST * max(macs, 1)), _FEWEST_ROWS, most_rows))

    # The rules are compared on two merges in a row, since only the second meets tokens with sizes.
    schedule = {depth // 2: 0.3, depth // 5: 0.6}
    edits = [functools.partial(merge_tokens, checked, schedule, rule) for rule in RULES]
    rule = list(RULES)[int(np.argmin(measuring.losses(edits, rows)))]

    edits = [
        functools.partial(merge_tokens, checked, {block: share}, rule)
        for block in blocks
        for share in _RUN_SHARES
    ]
    losses = np.reshape(measuring.losses(edits, rows), (len(blocks), len(_RUN_SHARES)))
    logs = np.log(np.maximum.accumulate(np.maximum(losses, _LEAST_LOSS), axis=1))
    curves = []
    for block in range(depth):
        points = np.array([np.interp(block, blocks, column) for column in logs.T])
        by_share = dict(zip(SHARES, _interpolate(points).tolist(), strict=True))
        measured = {(share,): by_share[share] for share in _RUN_SHARES}
        all_losses = {(share,): loss for share, loss in by_share.items()}
        curves.append(SensitivityCurve(all_losses, measured, {"rule": rule}))
    return curves


def _interpolate(log_losses: np.ndarray) -> np.ndarray:
    """Return the loss of each of the `SHARES`, given the logarithms of those that were run."""
    known, wanted = (np.log(-np.log(shares)) for shares in (_RUN_SHARES, SHARES))
    slopes = np.clip(np.diff(log_losses) / np.diff(known), *_SLOPES)
    below = np.minimum(wanted - known[0], 0) * slopes[0]
    above = np.maximum(wanted - known[-1], 0) * slopes[-1]
    return np.exp(np.interp(wanted, known, log_losses) + below + above)
