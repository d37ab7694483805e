"""What is kept of the original's tensors for a batch: its outputs, and a digest of inner states."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ndspark.compress.analysis import likeness
from ndspark.compress.analysis.score import ScoredTensor
from ndspark.compress.graph.network import Tensors
from ndspark.compress.graph.patches import unpadded_positions

TEMPERATURE = 2.0  # as the score's
LOWEST = -1e4  # stands for the logit of a class that is ruled out

_OUTPUT_VALUES = 2**14  # for each row. Of a larger output, some positions are drawn
_STATE_POSITIONS = 32
_ALL_CLASSES, _TOP_CLASSES = 2048, 64  # of a vocabulary, the unlikely ones are taken as one


@dataclass(frozen=True, eq=False)
class State:
    """An inner tensor, seen along the few `directions` of its channels that matter most."""

    tensor: str
    axis: int
    mean: np.ndarray  # (channels,)
    directions: np.ndarray  # (channels, n)


@dataclass(frozen=True)
class Targets:
    terms: Sequence[ScoredTensor]
    states: Sequence[State] = ()

    @property
    def outputs(self) -> list[str]:
        return [term.tensor for term in self.terms]

    @property
    def tensors(self) -> list[str]:
        return [*self.outputs, *(state.tensor for state in self.states)]

    def answers(self, tensors: Tensors, mask: np.ndarray) -> Tensors:
        """For each tensor, give the positions that count as `at`, and its `values` there."""
        found = {}
        for index, term in enumerate(self.terms):
            tensor = tensors[term.tensor]
            tensor = tensor[..., None] if is_plain(term, tensor.ndim) else tensor
            tensor = np.moveaxis(tensor, -1 if term.axis is None else term.axis, -1)
            top = term.axis is not None and tensor.shape[-1] > _ALL_CLASSES
            rows = np.asarray(mask.reshape(len(mask), -1).any(axis=1)) if term.by_row else mask
            most = _OUTPUT_VALUES // (_TOP_CLASSES if top else tensor.shape[-1] or 1)
            found[f"at{index}"], values = positions(tensor, rows, max(most, 1))
            if term.axis is not None:
                values = likeness.log_chances(values.clip(LOWEST), TEMPERATURE)
            if top:
                classes = np.argpartition(values, -_TOP_CLASSES)[:, -_TOP_CLASSES:]
                found[f"classes{index}"] = classes.astype(np.int32)
                values = np.take_along_axis(values, classes, 1)
            found[f"values{index}"] = values.astype(np.float32)
        for index, state in enumerate(self.states, len(self.terms)):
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
