"""Part of the search: make sure that a quantised model which is not cut keeps its quality."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ndspark.compress.evaluate.quality import Quality
from ndspark.compress.plan.allocate import Plan
from ndspark.compress.plan.search import Search
from ndspark.compress.plan.trial import FittedModel, Trial
from ndspark.compress.plan.within_quality import Experiments, Layers, within_quality
from ndspark.compress.stages.verify import Verifier
from ndspark.compress.techniques.applying import Fitter
from ndspark.compress.techniques.base import Option
from ndspark.ml.graph.model.linked import LinkedModel

# The held-out rows alone pass a model if there are so many, and it loses this share of the limit.
_ENOUGH_ROWS, _PLAINLY_WITHIN = 64, 0.6
_LEAST_CHOOSING_ROWS, _LEAST_ROUGH_ROWS, _LEAST_CALIBRATION_ROWS = 256, 32, 64
_STANDARD_ERRORS = 1.5  # A metric is coarse, so only a drop that is clear by so many counts.
_COLLAPSE = 4.0  # A collapse counts as at least so many times the limit.
# An option's worth is the loss that is accepted for the time and size that it saves. A bolder plan
# accepts so many times that loss, and therefore quantises more layers.
_BOLDNESS = (256, 16)
# It is tried only if its total worth is this many times that of the plan that loses least.
_LEAST_GAIN = 1.25
_SIMILAR_WORTH = 0.9  # An option with this share of another's worth saves about as much.


@dataclass(frozen=True)
class QualityGuard:
    """Judges models against the user's file, and returns layers to float where they lose too much.

    About one point may be lost, or else `max_drop`.
    """

    search: Search
    fitter: Fitter
    verifier: Verifier
    max_drop: float | None = None
    _passed: list[Trial] = field(default_factory=list, init=False)

    def passes(self, trial: Trial) -> bool:
        """Say whether a model keeps its quality. In doubt, it is measured on more rows."""
        if any(trial is other for other in self._passed):
            return True
        loss = self._share_of_limit(trial.quality)
        has_enough_rows = self.verifier.evaluation.held_out.count >= _ENOUGH_ROWS
        if loss > 1 or (loss <= _PLAINLY_WITHIN and has_enough_rows):
            return loss <= 1
        return self._share_of_limit(self._on_choosing_rows(trial.model)) <= 1

    def first_trial(self) -> Trial:
        """Build the plan that loses least, or a bolder one that is measured to keep its quality.

        The score can overstate a loss many times, as where it counts the boxes that a detector puts
        on no object. So a plan that leaves much of the model in float is not taken on trust.
        """
        planner = self.search.planner

        def worth(plan: Plan) -> float:
            return sum(option.worth for option in planner.chosen(plan).values())

        for boldness in _BOLDNESS if self.verifier.evaluation.held_out.count else ():
            plan = tuple(_bold_choice(offered, boldness) for offered in planner.options.values())
            if worth(plan) <= _LEAST_GAIN * worth(planner.least_loss):
                break
            trial = self.search.build(plan)
            if self.passes(trial):
                self._passed.append(trial)
                return trial
        return self.search.build_least_loss()

    def with_layers_in_float(self, failed: Trial) -> Trial:
        """Return a model that passes, in place of one that `failed`. It may be the original."""
        planner, full_plan = self.search.planner, self.search.planner.least_loss
        chosen = planner.chosen(full_plan)
        sites = [site for site, option in chosen.items() if option.candidate is not None]
        sites.sort(key=lambda site: site.layers[0].position)

        def plan_of(layers: Layers) -> Plan:
            return planner.only_at(full_plan, {sites[layer] for layer in layers})

        @functools.lru_cache(maxsize=2)  # The model that is confirmed is one of the last trials.
        def fitted(plan: Plan) -> FittedModel:
            picks, network = planner.picks(plan), self.fitter.working.network
            return FittedModel(picks, network, self.fitter.finish(network, picks), ())

        def loss(layers: Layers) -> float:
            model = fitted(plan_of(layers)).final.to_linked_model()
            return self._share_of_limit(self._on_choosing_rows(model))

        def confirm(layers: Layers) -> tuple[Trial, float]:
            plan = plan_of(layers)
            trial = replace(self.verifier.verify(plan, fitted(plan)), fitted=fitted(plan))
            self.search.trials[plan] = trial
            return trial, self._share_of_limit(trial.quality)

        experiments = Experiments(lambda layers: self._rough_loss(plan_of(layers)), loss, confirm)
        trial = None
        if sites:
            options = [chosen[site] for site in sites]
            predicted, worths = [one.loss for one in options], [one.worth for one in options]
            trial = within_quality(predicted, worths, experiments)
        if trial is None:
            trial = self.verifier.verify_original(plan_of([])).with_warning(
                "No layer can be quantised safely, so the result is the original, unchanged. "
                "To trade quality for size, give keep with the budget of bytes."
            )
        assert trial.plan is not None
        kept = {pick.site for pick in planner.picks(trial.plan)}
        returned = [site.name for site in sites if site not in kept]
        return replace(trial, returned_to_float=returned, notes=_notes(returned, failed))

    def _share_of_limit(self, quality: Quality) -> float:
        """Return the largest of a model's losses, as a share of what it may lose."""
        allowed = self.max_drop or 1.0
        shares = [loss.points / loss.limit / allowed for loss in quality.losses]
        drop, error = quality.after["drop"], quality.after["drop_error"]
        if drop is not None and self.max_drop:
            shares.append(drop / allowed)
        elif drop is not None and error is not None and quality.after["value"] is not None:
            shares.append(drop - _STANDARD_ERRORS * error)  # It is the drop of a true metric.
        if quality.collapsed:
            shares.append(_COLLAPSE)
        return max(shares, default=0.0)

    def _on_choosing_rows(self, model: LinkedModel) -> Quality:
        """Measure a model on the last rows to fit on. Calibration takes the first."""
        workspace = self.fitter.workspace
        wanted = max(self.verifier.evaluation.held_out.count, _LEAST_CHOOSING_ROWS)
        rows = workspace.rows.last(wanted, workspace.row_counts.chunk)
        return self.verifier.quality(model, rows, "choosing")

    def _rough_loss(self, plan: Plan) -> float:
        """Calibrate a plan on a few rows, and return its smooth loss on a few others."""
        workspace = self.fitter.workspace
        rows, counts = workspace.rows, workspace.row_counts
        first = rows.first(max(counts.score, _LEAST_CALIBRATION_ROWS), counts.chunk)
        last = rows.last(max(counts.score, _LEAST_ROUGH_ROWS), counts.chunk)
        fitter = replace(self.fitter, workspace=replace(workspace, rows=first))
        network = fitter.finish(fitter.working.network, self.search.planner.picks(plan))
        quality = self.verifier.quality(network.to_linked_model(), last, "rough")
        shares = [loss.smooth_points / loss.limit for loss in quality.losses]
        share = max(shares, default=0.0) / (self.max_drop or 1.0)
        return share + _COLLAPSE * bool(quality.collapsed)


def _bold_choice(offered: Sequence[Option], boldness: float) -> int:
    """Return the index of an option. Boldness never buys a small gain with a larger loss."""
    boldest = min(offered, key=lambda option: option.loss - boldness * option.worth)
    least_worth = _SIMILAR_WORTH * boldest.worth
    similar = [index for index, option in enumerate(offered) if option.worth >= least_worth]
    return min(similar, key=lambda index: offered[index].loss - offered[index].worth)


def _notes(returned: Sequence[str], failed: Trial) -> list[str]:
    if not returned:
        return []
    layers = "1 layer was" if len(returned) == 1 else f"{len(returned)} layers were"
    worst = failed.quality.worst_loss
    note = f"{layers} returned to float, to keep the model's quality."
    if worst is not None and worst.points > worst.limit:
        note += f" Without that, it lost about {worst.points:.3g} points of {worst.measure}."
    return [note]
