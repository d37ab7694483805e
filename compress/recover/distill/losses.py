"""The two parts of the training loss: on the student's outputs, and on its hidden states."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ndspark.compress.graph.network import Tensors
from ndspark.compress.recover.distill.pairing import paired_vectors
from ndspark.compress.recover.distill.process_group import ProcessGroup
from ndspark.compress.recover.distill.targets import DistillationTargets, HiddenState, vector_axis

_RIDGE = 1e-3  # This share of the mean variance regularises the first fit of a linear adapter.

# The tensors that the student computed for a batch, and the teacher's stored outputs for it.
StudentAndTeacher = tuple[Mapping[str, Tensor], Tensors]


def output_loss(
    targets: DistillationTargets, student_tensors: Mapping[str, Tensor], teacher_outputs: Tensors
) -> Tensor:
    """Return the compressor's score of one batch: the sum of the scored tensors' smooth losses."""
    total = 0.0
    for index, scored in enumerate(targets.scored_tensors):
        tensor = student_tensors[scored.tensor]
        axis = vector_axis(scored, tensor.ndim)
        if axis is None:
            tensor = tensor[..., None]
            axis = -1
        student, values = paired_vectors(tensor, axis, teacher_outputs, index)
        teacher = {"values": values}
        classes = teacher_outputs.get(f"classes{index}")
        if classes is not None:
            teacher["classes"] = torch.tensor(classes, device=student.device)
        total += scored.loss.training_loss(student, teacher)
    return total


class _LinearAdapter(NamedTuple):
    """A trainable map from the student's channels to the teacher's projection of a hidden state."""

    state: HiddenState
    target_index: int  # It names the teacher's stored arrays for this state.
    mean: Tensor  # (student's channels,)
    matrix: Tensor  # (student's channels, directions)


class HiddenStateLoss:
    """The squared error with which the student's hidden states predict the teacher's.

    The two are not compared directly, since the student may have fewer channels, or may hold the
    same information in another basis. Each of its states goes through a linear adapter, which is
    trained with the student and then thrown away.
    """

    def __init__(
        self,
        targets: DistillationTargets,
        states: Sequence[HiddenState],
        samples: Sequence[StudentAndTeacher],
        group: ProcessGroup,
    ) -> None:
        """Start each adapter at its least-squares fit to the samples of all the processes.

        The loss is weighted so that on those samples it is as large as the outputs' loss.
        """
        self._adapters = [
            _fit_adapter(state, index, samples, group)
            for index, state in targets.indexed_hidden_states
            if state in states
        ]
        self.parameters = [adapter.matrix for adapter in self._adapters]
        self._weight = 1.0
        hidden = group.weighted_mean((float(self(*pair)), 1) for pair in samples)
        output = group.weighted_mean((float(output_loss(targets, *pair)), 1) for pair in samples)
        self._weight = output / hidden if hidden > 0 else 0.0

    def __call__(self, student_tensors: Mapping[str, Tensor], teacher_outputs: Tensors) -> Tensor:
        """Return the weighted sum of the hidden states' mean squared errors on one batch."""
        total = 0.0
        for state, index, mean, matrix in self._adapters:
            tensor = student_tensors[state.tensor]
            student, teacher = paired_vectors(tensor, state.channel_axis, teacher_outputs, index)
            total += ((student - mean) @ matrix - teacher).square().sum() / max(teacher.numel(), 1)
        return self._weight * total


def _fit_adapter(
    state: HiddenState, index: int, samples: Sequence[StudentAndTeacher], group: ProcessGroup
) -> _LinearAdapter:
    """Fit an adapter by ridge regression. Every process gets the same one."""
    pairs = [
        paired_vectors(student_tensors[state.tensor], state.channel_axis, teacher_outputs, index)
        for student_tensors, teacher_outputs in samples
    ]
    student = torch.cat([student for student, _ in pairs]).double()
    teacher = torch.cat([teacher for _, teacher in pairs]).double()
    count = group.sum(student.new_tensor([len(student)]))
    mean = group.sum(student.sum(0)) / count.clamp(min=1)
    centred = student - mean
    gram = group.sum(centred.T @ centred)
    cross = group.sum(centred.T @ teacher)
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-12)
    matrix = torch.linalg.solve(gram, cross).float().contiguous()
    return _LinearAdapter(state, index, mean.float(), matrix.requires_grad_())
