"""Score a changed network by running it: with the default score, or with the user's function."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx

from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.analysis.score import WORST_SCORE, divergence
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.graph.footprint import Site
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.partial import PartialSession, tensors_to_keep
from ndspark.ml.graph.model.linked import LinkedModel, load_weights
from ndspark.spark_ext.errors import UserError

EvalFunc = Callable[[onnx.ModelProto], float]  # A higher value means a better model.


@dataclass(frozen=True)
class UserScore:
    """The user's `eval_func`, and what it gives the original model."""

    function: Broadcast[EvalFunc]
    original_score: float = 0.0

    def loss(self, network: Network) -> float:
        """Return how far a network scores below the original. Call this inside a task."""
        loss = self.original_score - self._call(network.to_model())
        return loss if math.isfinite(loss) else WORST_SCORE

    def score_in_task(self, runner: TaskRunner, model: LinkedModel) -> float:
        """Score a model in a new task, which is where the user's function is promised to run."""
        with runner.broadcast_scope():
            return runner.run(functools.partial(self._score_broadcast, runner.broadcast(model)))

    def _score_broadcast(self, broadcast: Broadcast[LinkedModel]) -> float:
        shared = broadcast.open().model
        model = load_weights(shared)
        if model is shared:  # The function might change the model that it is given.
            model = copy.copy(shared)
        return self._call(model)

    def _call(self, model: onnx.ModelProto) -> float:
        score = self.function.open()(model)
        try:
            return float(score)
        except (TypeError, ValueError):
            raise UserError(f"eval_func returned {score!r}, expected a number.") from None


def score_original(
    reference: LinkedModel,
    function: EvalFunc,
    score_key: str | None,
    runner: TaskRunner,
    cache: MeasurementCache,
) -> tuple[UserScore, MeasurementCache]:
    """Score the user's model with their function. Also return the cache for its scores.

    A function cannot be hashed, so that cache keeps nothing unless the user gave a `score_key`.
    """
    cache = MeasurementCache(cache.folder if score_key else None, [cache.key, score_key])
    broadcast_function = runner.broadcast(function)
    entry = cache.entry_name("baseline", ".json")
    score = cache.get(entry)
    if score is None:
        score = UserScore(broadcast_function).score_in_task(runner, reference)
        if not math.isfinite(score):
            raise UserError(f"eval_func gives the original {score}, expected a number.")
        cache.put(entry, score)
    return UserScore(broadcast_function, score), cache


class _ScoringBatch(NamedTuple):
    """What the original network computed for one batch."""

    unaffected: Tensors  # the activations from before the site that the rest of the network reads
    scored: Tensors
    mask: np.ndarray


class SiteScorer:
    """Gives the default score of networks that differ from the working model at one site.

    All that comes before the site is the same in each, and so is computed only once.
    """

    def __init__(self, workspace: Workspace, site: Site) -> None:
        self._workspace = workspace
        self._site = site
        self._network = workspace.network.open()
        self._original_tail = PartialSession(self._network, workspace.scored_names)

    def __call__(self, changed: Network) -> float:
        changed_part = PartialSession(changed, self._ends_of_change())
        losses, weights = [], []
        for unaffected, original, mask in self._batches:
            # This runs nothing if the changed part has already given the scored tensors.
            scored = self._original_tail(unaffected | changed_part(unaffected))
            losses.append(divergence(self._workspace.scored_tensors, original, scored, mask))
            weights.append(mask.sum() + 1e-9)  # The weights must not all be zero.
        return float(np.average(losses, weights=weights))

    def _ends_of_change(self) -> list[str]:
        """Name the tensors up to which a changed network must be run.

        After a layer with a single use, every candidate has the original's nodes, so one session
        serves them all from there on.
        """
        layer = self._site.layers[0]
        if len(self._site.layers) > 1 or len(layer.uses) > 1:
            return self._workspace.scored_names
        return [layer.refit_target or layer.uses[0].result]

    @functools.cached_property
    def _batches(self) -> list[_ScoringBatch]:
        """The last rows to fit on, which the candidates' statistics have not seen."""
        network, workspace = self._network, self._workspace
        scored = workspace.scored_names
        affected = network.downstream(
            use.result for layer in self._site.layers for use in layer.uses
        )
        unaffected = [name for name in network.activations if name not in affected]
        kept = tensors_to_keep(network, [unaffected, scored], [(), ()])[0]
        session = PartialSession(network, [*kept, *scored])
        batches = []
        for batch in workspace.rows_and_spans.batches(workspace.row_counts.score, last=True):
            tensors = session(batch.feeds)
            before_site = {name: tensors[name] for name in kept}
            original = {name: tensors[name] for name in scored}
            batches.append(_ScoringBatch(before_site, original, batch.mask))
        return batches
