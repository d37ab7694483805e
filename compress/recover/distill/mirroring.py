"""Show the student a mirror image, when it meets the teacher's stored outputs a second time.

That makes a new training row for no pass of the teacher. It is right only as far as the teacher
gives a mirror image the same outputs, which it does not for digits, or for a mask of pixels. So
that is measured, and mirror images are used only while the student's own error is the larger.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ndspark.compress.analysis.score import divergence
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.data.crops import image_inputs
from ndspark.compress.graph.network import Tensors
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.recover.distill.targets import HiddenState

_MEASURED_ROWS = 64


def mirror(feeds: Tensors) -> Tensors:
    """Return a batch's inputs with left and right swapped in each image."""
    return feeds | {
        name: np.ascontiguousarray(np.flip(feeds[name], _width_axis(channel_axis)))
        for name, channel_axis in image_inputs(feeds).items()
    }


def mirror_back(tensors: Mapping[str, Any], states: Sequence[HiddenState]) -> dict[str, Any]:
    """Turn the student's feature maps of mirror images around, to line up with the teacher's."""
    turned = {one.tensor: tensors[one.tensor].flip(_width_axis(one.channel_axis)) for one in states}
    return {**tensors, **turned}


def mirror_error(workspace: Workspace, states: Sequence[HiddenState]) -> float:
    """Return the score of the teacher on mirror images, against itself on the images as they are.

    It is infinite if mirror images cannot be used at all.
    """
    names = [*workspace.scored_names, *(state.tensor for state in states)]
    session = PartialSession(workspace.network.open(), names)
    scores = []
    for batch in workspace.rows.batches(_MEASURED_ROWS):
        plain = session(batch.feeds)
        if not image_inputs(batch.feeds) or any(plain[one.tensor].ndim != 4 for one in states):
            return math.inf
        mirrored = session(mirror(batch.feeds))
        scores.append(divergence(workspace.scored_tensors, plain, mirrored, batch.mask))
    return float(np.mean(scores))


def _width_axis(channel_axis: int) -> int:
    return 3 if channel_axis == 1 else 2
