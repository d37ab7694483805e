"""Refit a network after its picture has shrunk, toward the pooled features of the full picture.

Only what follows the global pool is changed. The maps before it have no counterpart at full size,
and making them imitate the original's statistics or its resampled maps loses more than it gains.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.graph.editor import Edit, NetworkEditor, apply_edits, set_constants
from ndspark.compress.graph.network import Tensors
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.techniques.resolution import correction
from ndspark.compress.techniques.resolution.trunk import Features

LEAST_ROWS = 8  # Fewer say too little of a channel's variance.


def pooled_features(
    workspace: Workspace, features: Sequence[Features], rows: int, edits: Sequence[Edit]
) -> Tensors:
    """Return the first rows' features in the working model with these edits. This is a task."""
    names = [one.name for one in features]
    session = PartialSession(apply_edits(workspace.network.open(), *edits), names)
    parts: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for batch in workspace.rows.batches(rows):
        for name, values in session(batch.feeds).items():
            parts[name].append(values[: len(batch.rows)])
    return {name: np.concatenate(arrays)[:rows] for name, arrays in parts.items()}


def correct(
    features: Sequence[Features], small: Tensors, full: Tensors, editor: NetworkEditor
) -> None:
    """Refit the layer that reads each pooled tensor, or scale and shift it if no layer does."""
    network = editor.network
    for name, head in features:
        pair = [one[name].reshape(len(one[name]), -1).astype(np.float64) for one in (small, full)]
        if not np.isfinite(pair).all():
            continue
        if head is None:
            matched = correction.match_moments(*pair)
            constants = [
                one.reshape(full[name].shape[1:]).astype(full[name].dtype) for one in matched
            ]
            editor.insert_after(name, functools.partial(_scaled_and_shifted, editor, *constants))
        else:
            weight = head.read_weight(network).reshape(head.outputs, head.inputs)
            fitted, shift = correction.refit_head(weight, *pair, has_bias=bool(head.bias))
            new_weight = {head.weight: head.to_stored_layout(fitted)}
            set_constants(new_weight | head.shifted_bias(network, shift), editor)


def _scaled_and_shifted(
    editor: NetworkEditor, scale: np.ndarray, shift: np.ndarray, name: str
) -> str:
    scale_name = editor.add_constant(f"{name}/scale", scale)
    scaled = editor.add_node("Mul", [name, scale_name], f"{name}/scaled")
    shift_name = editor.add_constant(f"{name}/shift", shift)
    return editor.add_node("Add", [scaled, shift_name], f"{name}/shifted")
