"""Find the student's vector at each position for which the teacher's is stored.

A student may have fewer positions than the teacher. Its feature map of a smaller picture still
covers the same scene, so it is read between its pixels. Tokens that it has merged have no such
counterpart, and are not matched.
"""

import itertools

import numpy as np
import torch
from torch import Tensor

from ndspark.compress.analysis.score import selected_by_value
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.recover.distill.targets import DistillationTargets, HiddenState


def matchable_states(targets: DistillationTargets, student: Network) -> list[HiddenState]:
    """Return the hidden states that the student still has, with their positions in order.

    After it has chosen positions by their values, a residual sum may be in any order, even on a
    batch where it has the teacher's shape. What a pooling reads has been put back in order, or else
    is shorter, which `paired_vectors` sees.
    """
    reordered = selected_by_value(student, student.activations)
    return [
        state
        for state in targets.hidden_states
        if state.tensor in student.producers and (state.is_pooled or state.tensor not in reordered)
    ]


def paired_vectors(
    student_tensor: Tensor, axis: int, teacher_outputs: Tensors, index: int
) -> tuple[Tensor, Tensor]:
    """Return the student's and the teacher's vectors at the positions stored for one target.

    Both are empty if the positions of a hidden state do not correspond on this batch.
    """
    student = student_tensor.movedim(axis, -1)
    positions = teacher_outputs[f"at{index}"]
    teacher = torch.tensor(teacher_outputs[f"values{index}"], device=student.device).float()
    own_grid = student.shape[:-1]
    grid = tuple(teacher_outputs.get(f"grid{index}", own_grid))
    vectors = student.reshape(-1, student.shape[-1])
    if grid == own_grid:
        return (vectors if len(positions) == len(vectors) else _take(vectors, positions)), teacher
    if len(grid) == len(own_grid) == 3 and grid[0] == own_grid[0]:  # (rows, height, width)
        return _interpolate(vectors, own_grid, positions, grid), teacher
    return vectors[:0], teacher[:0]


def _take(vectors: Tensor, positions: np.ndarray) -> Tensor:
    return vectors.index_select(0, torch.tensor(positions, device=vectors.device))


def _interpolate(
    vectors: Tensor, own_grid: tuple[int, ...], positions: np.ndarray, grid: tuple[int, ...]
) -> Tensor:
    """Read a map at some pixels of another grid, as a bilinear resize to that grid would."""
    rows, *pixels = np.unravel_index(positions, grid)
    neighbours = []  # For each axis, this has the pixel on either side, and its share.
    for pixel, side, own_side in zip(pixels, grid[1:], own_grid[1:], strict=True):
        place = np.clip((pixel + 0.5) * own_side / side - 0.5, 0, own_side - 1)
        beyond = place % 1
        neighbours.append([(np.floor(place), 1 - beyond), (np.ceil(place), beyond)])
    corners, shares = [], []
    for (top, vertical), (left, horizontal) in itertools.product(*neighbours):
        corners.append(np.ravel_multi_index((rows, top.astype(int), left.astype(int)), own_grid))
        shares.append(vertical * horizontal)
    values = _take(vectors, np.concatenate(corners)).unflatten(0, (len(corners), len(positions)))
    return (values * values.new_tensor(np.stack(shares))[..., None]).sum(0)
