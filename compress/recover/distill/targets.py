"""What is kept of the original's tensors for a batch: its outputs, and a digest of inner states."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ndspark.compress.analysis.score import ScoredTensor
from ndspark.compress.graph.network import Tensors
from ndspark.compress.graph.patches import unpadded_positions

_OUTPUT_VALUES = 2**14  # for each row. Of a larger output, some positions are drawn
_STATE_POSITIONS = 32


@dataclass(frozen=True, eq=False)
class State:
    """An inner tensor, seen along the few `directions` of its channels that matter most."""

    tensor: str
    axis: int
    mean: np.ndarray  # (channels,)
    directions: np.ndarray  # (channels, n)


@dataclass(frozen=True)
class Targets:
    scored_tensors: Sequence[ScoredTensor]
    states: Sequence[State] = ()

    @property
    def outputs(self) -> list[str]:
        return [term.tensor for term in self.scored_tensors]

    @property
    def tensors(self) -> list[str]:
        return [*self.outputs, *(state.tensor for state in self.states)]

    def answers(self, tensors: Tensors, mask: np.ndarray) -> Tensors:
        """For each tensor, give the positions that count as `at`, and its `values` there."""
        found = {}
        for index, term in enumerate(self.scored_tensors):
            tensor = tensors[term.tensor]
            tensor = tensor[..., None] if is_plain(term, tensor.ndim) else tensor
            tensor = np.moveaxis(tensor, -1 if term.axis is None else term.axis, -1)
            rows = np.asarray(mask.reshape(len(mask), -1).any(axis=1)) if term.by_row else mask
            most = _OUTPUT_VALUES // (term.loss.stored_width(tensor.shape[-1]) or 1)
            found[f"at{index}"], values = positions(tensor, rows, max(most, 1))
            for name, array in term.loss.teacher_outputs(values).items():
                found[f"{name}{index}"] = array
        for index, state in enumerate(self.states, len(self.scored_tensors)):
            tensor = np.moveaxis(tensors[state.tensor], state.axis, -1)
            found[f"at{index}"], values = positions(tensor, mask, _STATE_POSITIONS)
            found[f"values{index}"] = ((values - state.mean) @ state.directions).astype(np.float16)
        return found


def is_plain(term: ScoredTensor, rank: int) -> bool:
    """Say whether each of a term's values is a position, as a token's score may be."""
    return term.axis is None and rank <= 2 - term.by_row


def positions(tensor: np.ndarray, mask: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Return some of the real positions, `most` for each row, and the last axis at each."""
    at = np.flatnonzero(unpadded_positions(tensor.shape[:-1], mask))
    if len(at) > most * len(mask):
        random = np.random.default_rng(np.frombuffer(tensor.flat[-8:].tobytes(), np.uint8))
        at = np.sort(random.choice(at, most * len(mask), replace=False))
    return at.astype(np.int32), tensor.reshape(-1, tensor.shape[-1])[at]
