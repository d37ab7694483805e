"""The default score: how far a network's outputs are from the original's. It needs no labels.

The score is a sum of smooth losses, one for each scored tensor. The model's task says which loss
suits an output. This module follows the graph to the tensors at which that loss can be taken.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.graph.patches import unpadded_positions
from ndspark.ml.feeding.feeder import Batch
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.tasks import Task
from ndspark.ml.tasks.smooth_losses import SmoothLoss, SoftmaxDivergence, SquaredError
from ndspark.spark_ext.errors import UserError

SCORES = ("auto", "kl", "squared")
WORST_SCORE = 1e12  # It stands in for the score of a network whose outputs are not finite.

_SELECTING_OPERATORS = {"NonMaxSuppression", "NonZero", "TopK", "Compress", "Unique"}


@dataclass(frozen=True)
class ScoredTensor:
    """A tensor of the network, and the loss that is taken of it.

    Its `repr` is part of the cache's key, so a renamed field makes every cache be measured again.
    """

    tensor: str
    axis: int | None  # Where the classes or features lie, or None if each value counts on its own.
    loss: SmoothLoss
    by_row: bool = False  # It has no axis of tokens, even if a size equals the number of tokens.

    def positions(self, tensors: Tensors, mask: np.ndarray) -> np.ndarray:
        """Return the tensor as `(positions, classes)` or `(values, 1)`, without its padding."""
        values = self._classes_last(tensors[self.tensor])
        return values[self._unpadded(values, mask)].astype(np.float64)

    def random_gradient(
        self, tensors: Tensors, mask: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        """Draw a gradient for the tensor, whose covariance is the Hessian of a row's loss."""
        values = self._classes_last(tensors[self.tensor]).astype(np.float32)
        signs = random.choice(np.array([-1, 1], np.float32), values.shape)
        unpadded = self._unpadded(values, mask)[..., None]
        # A row's loss is the mean over its positions, and a covariance scales by the square.
        weight = np.float32(max(unpadded.sum() / len(mask), 1) ** -0.5)
        gradient = self.loss.random_gradient(values, signs) * unpadded * weight
        return gradient[..., 0] if self.axis is None else np.moveaxis(gradient, -1, self.axis)

    def _classes_last(self, tensor: np.ndarray) -> np.ndarray:
        return tensor[..., None] if self.axis is None else np.moveaxis(tensor, self.axis, -1)

    def _unpadded(self, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        if self.by_row:
            mask = np.asarray(mask.reshape(len(mask), -1).any(axis=1))
        return unpadded_positions(values.shape[:-1], mask)


def divergence(
    scored_tensors: Sequence[ScoredTensor], original: Tensors, changed: Tensors, mask: np.ndarray
) -> float:
    """Return the score of a changed network on one batch."""
    with np.errstate(invalid="ignore", over="ignore"):
        total = sum(
            scored.loss.mean(scored.positions(original, mask), scored.positions(changed, mask))
            for scored in scored_tensors
        )
    return min(max(total, 0.0), WORST_SCORE) if np.isfinite(total) else WORST_SCORE


def selected_by_value(network: Network, changing: Collection[str]) -> set[str]:
    """Return the tensors whose entries are chosen or sorted by the values of `changing` ones.

    A small change to the network reorders such a tensor, so its entries cannot be compared.
    """
    return network.downstream(
        output
        for node in network.nodes
        if node.op_type in _SELECTING_OPERATORS and any(name in changing for name in node.input)
        for output in node.output
    )


class _ReachedTensor(NamedTuple):
    """A tensor that may be scored, with what the nodes after it have shown."""

    name: str
    holds_logits: bool = False
    softmax_axis: int | None = None  # It is the input of a softmax or an ArgMax over this axis.


def choose_scored_tensors(
    network: Network,
    layers: Sequence[Layer],
    batch: Batch,
    task: Task,
    score: str,
    *,
    all_logits: bool = False,
    embedding: str | None = None,
) -> list[ScoredTensor]:
    """Choose the tensors to score, by walking back from the outputs on one batch.

    `score` is the user's option. `all_logits` says that the labels show the outputs to be logits.
    `embedding` names the output that a search compares, if there is one.
    """
    changing = network.downstream(use.result for layer in layers for use in layer.uses)
    selected = selected_by_value(network, changing)
    compares_vectors = score == "auto" and task.smooth_loss(holds_logits=False).over_vectors
    if not compares_vectors or embedding in selected:
        embedding = None
    all_logits = all_logits or score == "kl"
    rules = _ScoringRules(network, changing, selected, task, score, all_logits, embedding)
    pending = [_ReachedTensor(name) for name in network.main_outputs if name in changing]
    scored_tensors: dict[str, ScoredTensor] = {}
    seen: set[str] = set()
    while pending:
        values = PartialSession(network, [reached.name for reached in pending])(batch.feeds)
        earlier: dict[str, _ReachedTensor] = {}
        for reached in pending:
            value = values[reached.name]
            sources = rules.sources_to_score(reached, value)
            if sources is None:
                scored_tensors[reached.name] = rules.with_loss(reached, value, batch.mask)
            else:
                earlier.update((source.name, source) for source in sources)
        pending = [reached for name, reached in earlier.items() if name not in seen]
        seen.update(earlier)
    if layers and not scored_tensors:
        raise UserError("no floating-point output depends on the model's layers. Give eval_func.")
    return list(scored_tensors.values())


@dataclass(frozen=True)
class _ScoringRules:
    """The two decisions that `choose_scored_tensors` makes about each tensor that it reaches."""

    network: Network
    changing: set[str]  # the tensors that depend on a layer
    selected: set[str]  # those whose entries are chosen or sorted by value
    task: Task
    score: str
    all_logits: bool
    embedding: str | None

    def sources_to_score(
        self, reached: _ReachedTensor, value: np.ndarray
    ) -> list[_ReachedTensor] | None:
        """Return the tensors to score in this one's place, or None if it can be scored itself."""
        if reached.name == self.embedding:
            return None
        node = self.network.producers[reached.name]
        if self.score != "squared":  # A divergence is taken of the logits before a probability.
            if node.op_type in ("Softmax", "LogSoftmax", "ArgMax"):
                axis = node.attributes.get("axis", self._default_axis(node.op_type))
                return [_ReachedTensor(node.input[0], holds_logits=True, softmax_axis=axis)]
            if node.op_type == "Sigmoid" and self.task.multi_label and not reached.holds_logits:
                return [_ReachedTensor(node.input[0], holds_logits=True)]
        parts = self._joined_parts(reached.name)
        if parts and not reached.holds_logits:
            return [_ReachedTensor(part) for part in parts]
        # Go further back from integers and from reordered values, which have no smooth loss. Go
        # back through a copy too, since it may hide a softmax.
        is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
        is_copy = node.op_type in ("Identity", "Cast")
        comparable = is_float and reached.name not in self.selected
        if comparable and (reached.holds_logits or not is_copy):
            return None
        copies_logits = is_copy and is_float and self._looks_like_logits(reached.name)
        return [_ReachedTensor(name, copies_logits) for name in node.reads if name in self.changing]

    def with_loss(
        self, reached: _ReachedTensor, value: np.ndarray, mask: np.ndarray
    ) -> ScoredTensor:
        """Return the tensor with the loss that suits it."""
        name = reached.name
        if np.isnan(value).any():
            raise UserError(f"the original model gives NaN in {name!r} on these rows.")
        if name == self.embedding:
            loss = self.task.smooth_loss(holds_logits=False)
            return ScoredTensor(name, 1, loss.scaled_to(value.astype(np.float64)), by_row=True)
        by_row = value.ndim <= 2 and not self._is_ragged_output(name)
        loss = self._loss(reached)
        if loss.over_classes:
            axis = reached.softmax_axis
            if axis is None:
                axis = 1 if value.ndim > 3 else -1  # A map of pixels has its classes first.
            one_value_a_token = value.shape == mask.shape and not by_row
            if value.ndim > 1 and value.shape[axis] > 1 and not one_value_a_token:
                return ScoredTensor(name, axis, loss, by_row)
            loss = SquaredError()
        values = ScoredTensor(name, None, loss, by_row).positions({name: value}, mask)
        return ScoredTensor(name, None, loss.scaled_to(values), by_row)

    def _loss(self, reached: _ReachedTensor) -> SmoothLoss:
        if self.score == "squared":
            return SquaredError()
        if reached.softmax_axis is not None:
            return SoftmaxDivergence()
        holds_logits = reached.holds_logits or self._looks_like_logits(reached.name)
        loss = self.task.smooth_loss(holds_logits)
        if loss.over_vectors:  # This is another output of an embedder, such as its tokens' states.
            loss = SquaredError()
        return SoftmaxDivergence() if self.score == "kl" and not loss.over_classes else loss

    def _looks_like_logits(self, name: str) -> bool:
        return self.score != "squared" and (self.all_logits or "logit" in name.lower())

    def _default_axis(self, operator: str) -> int:
        if operator == "ArgMax":
            return 0
        return -1 if self.network.opset >= 13 else 1

    def _is_ragged_output(self, name: str) -> bool:
        """Say whether the tensor is an output in which a row's size is not fixed."""
        ports = (Port.of(value) for value in self.network.interface.output if value.name == name)
        return any(not isinstance(size, int) for port in ports for size in (port.shape or ())[1:])

    def _joined_parts(self, name: str) -> list[str]:
        """Return the tensors that this one is concatenated from, if it is.

        Each part is scored on its own scale. Otherwise a detector's boxes, in pixels, would
        outweigh the probabilities beside them.
        """
        producers = self.network.producers
        node = producers[name]
        while node.op_type in ("Reshape", "Transpose") and node.input[0] in producers:
            node = producers[node.input[0]]
        if node.op_type != "Concat" or "logit" in name.lower():
            return []
        return [part for part in node.input if part in self.changing]
