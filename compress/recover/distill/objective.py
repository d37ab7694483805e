"""How far a network's tensors are from the answers of a lesson."""

from collections.abc import Mapping, Sequence

import torch

from ndspark.compress.graph.network import Tensors
from ndspark.compress.recover.distill.operators import Tensor
from ndspark.compress.recover.distill.ranks import Team
from ndspark.compress.recover.distill.targets import Targets, is_plain

_DAMPING = 1e-3


def _at(tensor: Tensor, axis: int, answers: Tensors, index: int) -> tuple[Tensor, Tensor]:
    """Return the tensor at an answer's positions, and that answer."""
    rows = tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis])
    at, values = (
        torch.tensor(answers[f"{n}{index}"], device=rows.device) for n in ("at", "values")
    )
    return rows if len(at) == len(rows) else rows.index_select(0, at), values.float()


def divergence(targets: Targets, tensors: Mapping[str, Tensor], answers: Tensors) -> Tensor:
    """Return the score that plans are made by: the sum of the scored tensors' smooth losses."""
    total = 0.0
    for index, term in enumerate(targets.scored_tensors):
        tensor = tensors[term.tensor]
        tensor = tensor[..., None] if is_plain(term, tensor.ndim) else tensor
        student, values = _at(tensor, -1 if term.axis is None else term.axis, answers, index)
        teacher = {"values": values}
        if (classes := answers.get(f"classes{index}")) is not None:
            teacher["classes"] = torch.tensor(classes, device=student.device)
        total += term.loss.training_loss(student, teacher)
    return total


class Readouts:
    """A linear map from each inner state that a network still has to the original's digest of it.

    So a state may have lost channels, or turned, as long as it holds the same news.
    """

    def __init__(
        self, targets: Targets, seen: Sequence[tuple[Mapping[str, Tensor], Tensors]], team: Team
    ) -> None:
        """Start from the least squares fit to what all ranks have `seen`."""
        self._maps = {}
        for index, state in enumerate(targets.states, len(targets.scored_tensors)):
            if state.tensor in seen[0][0]:
                pairs = [_at(t[state.tensor], state.axis, answers, index) for t, answers in seen]
                found, wanted = (torch.cat(side).double() for side in zip(*pairs, strict=True))
                mean = team.sum(found.mean(0)) / team.size
                spread, shared = (team.sum((found - mean).T @ y) for y in (found - mean, wanted))
                spread.diagonal().add_(_DAMPING * spread.diagonal().mean() + 1e-12)
                matrix = torch.linalg.solve(spread, shared).float().contiguous()
                self._maps[index] = state, mean.float(), matrix.requires_grad_()
        self.parameters = [matrix for *_, matrix in self._maps.values()]

    def error(self, tensors: Mapping[str, Tensor], answers: Tensors) -> Tensor:
        total = 0.0
        for index, (state, mean, matrix) in self._maps.items():
            found, wanted = _at(tensors[state.tensor], state.axis, answers, index)
            total += ((found - mean) @ matrix - wanted).square().sum() / max(wanted.numel(), 1)
        return total
