"""Score a changed network: by its divergence from the original, or by the user's function."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.analysis.score import divergence
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.execution.broadcast import Broadcast
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.graph.footprint import Site
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.partial import PartialSession, tensors_to_keep
from ndspark.ml.graph.model.linked import LinkedModel, load_weights
from ndspark.spark_ext.errors import UserError

EvalFunc = Callable[[onnx.ModelProto], float]


@dataclass(frozen=True)
class UserScore:
    """A user's score, and what it gives the original model."""

    function: Broadcast[EvalFunc]
    original_score: float = 0.0

    def score(self, model: onnx.ModelProto) -> float:
        found = self.function.open()(model)
        try:
            return float(found)
        except (TypeError, ValueError):
            raise UserError(f"eval_func returned {found!r}, expected a number.") from None

    def score_in_task(self, runner: TaskRunner, model: LinkedModel) -> float:
        """Score a model in a task, which is where the user's function is promised to run."""
        with runner.broadcast_scope():
            return runner.run(functools.partial(self._score_broadcast, runner.broadcast(model)))

    def _score_broadcast(self, model: Broadcast[LinkedModel]) -> float:
        # The function gets a copy, since it might change the model that it is given.
        whole = load_weights(model.open().model)
        return self.score(copy.copy(whole) if whole is model.open().model else whole)

    def loss(self, network: Network) -> float:
        loss = self.original_score - self.score(network.to_model())
        return loss if math.isfinite(loss) else 1e12


def score_original(
    reference: LinkedModel,
    function: EvalFunc,
    key: str | None,
    runner: TaskRunner,
    cache: MeasurementCache,
) -> tuple[UserScore, MeasurementCache]:
    """Score the user's model, and return the cache for this score: none, unless it has a key."""
    cache = MeasurementCache(cache.folder if key else None, [cache.key, key])
    user_score, name = UserScore(runner.broadcast(function)), cache.entry_name("baseline", ".json")
    if (baseline := cache.get(name)) is None:
        baseline = user_score.score_in_task(runner, reference)
        if not math.isfinite(baseline):
            raise UserError(f"eval_func gives the original {baseline}, expected a number.")
        cache.put(name, baseline)
    return UserScore(user_score.function, baseline), cache


class SiteScorer:
    """Scores networks that differ at one site, from activations that are computed once."""

    def __init__(self, workspace: Workspace, site: Site) -> None:
        self._work, self._site, self._network = workspace, site, workspace.network.open()
        self._scored = [term.tensor for term in workspace.scored_tensors]
        self._after = PartialSession(self._network, self._scored)
        self._saved: list[tuple[Tensors, Tensors, np.ndarray]] = []

    def __call__(self, changed: Network) -> float:
        network, (layer, *others) = self._network, self._site.layers
        if not self._saved:
            moved = network.downstream(u.result for one in self._site.layers for u in one.uses)
            fixed = [name for name in network.activations if name not in moved]
            kept = tensors_to_keep(network, [fixed, self._scored], [(), ()])[0]
            before = PartialSession(network, [*kept, *self._scored])
            for batch in self._work.rows.batches(self._work.row_counts.score, last=True):
                found = before(batch.feeds)
                state, original = ({n: found[n] for n in names} for names in (kept, self._scored))
                self._saved.append((state, original, batch.mask))
        # The part after a single use never changes, so one session serves the whole curve.
        joint = None if others or layer.uses[1:] else layer.refit_target or layer.uses[0].result
        part = PartialSession(changed, [joint] if joint else self._scored)
        losses = [
            divergence(self._work.scored_tensors, original, self._after(state | part(state)), mask)
            for state, original, mask in self._saved
        ]
        return float(np.average(losses, weights=[mask.sum() + 1e-9 for *_, mask in self._saved]))
