"""Which of the teacher's tensors a student is trained to match, and what is stored of them.

A tensor is treated as a list of vectors, one for each position: a row, a token or a pixel. Only a
sample of the positions is stored. For a batch, the target with index `i` gives these arrays:

- `at{i}`: the sampled positions, as indices into the flattened axes other than the vectors'.
- `values{i}`: the teacher's vector at each of those positions.
- `classes{i}`: which classes the values belong to, if the loss keeps only the likeliest.
- `grid{i}`: the sizes of a hidden state's other axes, since a student's may differ.

The scored tensors are numbered first, and then the hidden states. Caches hold these names.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ndspark.compress.analysis.score import ScoredTensor
from ndspark.compress.graph.network import Tensors
from ndspark.compress.graph.patches import unpadded_positions

# These limit how much of a scored tensor, and of a hidden state, is stored for each row.
_OUTPUT_VALUES_PER_ROW = 2**14
_HIDDEN_POSITIONS_PER_ROW = 32


@dataclass(frozen=True, eq=False)
class HiddenState:
    """An inner tensor of the teacher, and a projection of its channels onto a few directions."""

    tensor: str
    channel_axis: int
    mean: np.ndarray  # (channels,)
    directions: np.ndarray  # (channels, directions)
    is_pooled: bool = False  # It is what the model's last pooling reads, and no residual sum.

    def project(self, vectors: np.ndarray) -> np.ndarray:
        """Turn `(positions, channels)` into `(positions, directions)`."""
        return (vectors - self.mean) @ self.directions


@dataclass(frozen=True)
class DistillationTargets:
    """The tensors that a student should match: those of the score, and some hidden states."""

    scored_tensors: Sequence[ScoredTensor]
    hidden_states: Sequence[HiddenState] = ()

    @property
    def tensor_names(self) -> list[str]:
        return [
            *(scored.tensor for scored in self.scored_tensors),
            *(state.tensor for state in self.hidden_states),
        ]

    @property
    def indexed_hidden_states(self) -> list[tuple[int, HiddenState]]:
        """Each hidden state, with the index that its stored arrays have in their names."""
        return list(enumerate(self.hidden_states, start=len(self.scored_tensors)))

    def extract(self, tensors: Tensors, mask: np.ndarray) -> Tensors:
        """Return the arrays to store for one batch, given the tensors that the teacher computed."""
        stored = {}
        for index, scored in enumerate(self.scored_tensors):
            positions, vectors = _sample_scored_tensor(scored, tensors[scored.tensor], mask)
            stored[f"at{index}"] = positions
            for name, array in scored.loss.teacher_outputs(vectors).items():
                stored[f"{name}{index}"] = array
        for index, state in self.indexed_hidden_states:
            tensor = np.moveaxis(tensors[state.tensor], state.channel_axis, -1)
            positions, vectors = sample_vectors(tensor, mask, _HIDDEN_POSITIONS_PER_ROW)
            stored[f"at{index}"] = positions
            stored[f"grid{index}"] = np.array(tensor.shape[:-1])
            stored[f"values{index}"] = state.project(vectors).astype(np.float16)
        return stored


def vector_axis(scored: ScoredTensor, rank: int) -> int | None:
    """Return the axis that holds the vector of each position, in a scored tensor of this rank.

    It is None if the tensor has only one value for each row or token, and so no such axis.
    """
    if scored.axis is not None:
        return scored.axis
    position_axes = 1 if scored.by_row else 2  # (rows,) or (rows, tokens)
    return -1 if rank > position_axes else None


def _sample_scored_tensor(
    scored: ScoredTensor, tensor: np.ndarray, mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sample as many positions of a scored tensor as there is room to store."""
    axis = vector_axis(scored, tensor.ndim)
    tensor = tensor[..., None] if axis is None else np.moveaxis(tensor, axis, -1)
    if scored.by_row:
        mask = np.asarray(mask.reshape(len(mask), -1).any(axis=1))
    stored_width = max(scored.loss.stored_width(tensor.shape[-1]), 1)
    return sample_vectors(tensor, mask, max(_OUTPUT_VALUES_PER_ROW // stored_width, 1))


def sample_vectors(
    tensor: np.ndarray, mask: np.ndarray, per_row: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sample positions that are not padding, at most `per_row` times the batch's rows in all.

    Return their flat indices, and the tensor's last axis at each of them.
    """
    positions = np.flatnonzero(unpadded_positions(tensor.shape[:-1], mask))
    limit = per_row * len(mask)
    if len(positions) > limit:
        # The tensor's own last values are the seed, so the sample differs from batch to batch, but
        # is the same whenever a task is repeated.
        random = np.random.default_rng(np.frombuffer(tensor.flat[-8:].tobytes(), np.uint8))
        positions = np.sort(random.choice(positions, limit, replace=False))
    return positions.astype(np.int32), tensor.reshape(-1, tensor.shape[-1])[positions]
