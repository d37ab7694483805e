"""Part of the `analyse` stage: measure the techniques that change positions, by running them."""

import functools
from collections.abc import Sequence

import numpy as np

from ndspark.compress.analysis.cache import MeasurementCache
from ndspark.compress.analysis.offers import SensitivityCurve
from ndspark.compress.analysis.score import divergence
from ndspark.compress.analysis.scorers import UserScore
from ndspark.compress.analysis.workspace import Workspace
from ndspark.compress.graph.editor import Edit, apply_edits
from ndspark.compress.graph.footprint import Site
from ndspark.compress.graph.network import Network, NetworkNode
from ndspark.compress.graph.partial import PartialSession, tensors_to_keep
from ndspark.compress.techniques.base import Fitting
from ndspark.compress.techniques.choosing import Techniques, position_techniques
from ndspark.compress.techniques.positions import Measuring


def measure_positions(
    techniques: Techniques,
    sites: Sequence[Site],
    fitting: Fitting,
    user_score: UserScore | None,
    cache: MeasurementCache,
) -> tuple[dict[Site, SensitivityCurve], dict[str, int]]:
    """Return their sites' curves, and how many points were "measured" now and how many "cached"."""
    measuring = Measuring(fitting, functools.partial(run_edits, fitting, user_score))
    curves: dict[Site, SensitivityCurve] = {}
    counts = {"measured": 0, "cached": 0}
    for name, technique in position_techniques(techniques).items():
        its_sites = [site for site in sites if site.technique == name]
        if not its_sites:
            continue
        described = [(site.name, [layer.name for layer in site.layers]) for site in its_sites]
        entry = cache.entry_name("positions", ".json", name, described)
        if stored := cache.get(entry):
            its_curves = [SensitivityCurve.from_json(curve) for curve in stored]
        else:
            with fitting.runner.broadcast_scope():
                its_curves = technique.measure(its_sites, measuring)
            cache.put(entry, [curve.to_json() for curve in its_curves])
        counts["cached" if stored else "measured"] += sum(len(one.measured) for one in its_curves)
        curves.update(zip(its_sites, its_curves, strict=True))
    return curves, counts


def run_edits(
    fitting: Fitting, user_score: UserScore | None, edits: Sequence[Edit], rows: int
) -> list[float]:
    """Return the loss of the working model with each edit, on the last so many rows to fit on."""
    workspace, runner, _ = fitting
    task_count = min(len(edits), runner.parallelism)
    tasks = [
        functools.partial(_losses, workspace, user_score, edits[first::task_count], rows)
        for first in range(task_count)
    ]
    losses = [0.0] * len(edits)
    for first, task_losses in enumerate(runner.run_all(tasks)):
        losses[first::task_count] = task_losses
    return losses


def _losses(
    workspace: Workspace, user_score: UserScore | None, edits: Sequence[Edit], rows: int
) -> list[float]:
    """Run the working model once, and each edited network from where it starts to differ."""
    network, scored = workspace.network.open(), workspace.scored_names
    if user_score is not None:
        return [user_score.loss(apply_edits(network, edit)) for edit in edits]
    edited = [apply_edits(network, edit) for edit in edits]
    starts = [
        tensors_to_keep(one, [_unchanged_tensors(network, one), scored], [(), ()])[0]
        for one in edited
    ]
    run_original = PartialSession(network, [*scored, *(name for names in starts for name in names)])
    batches = list(workspace.rows_and_spans.batches(rows, last=True))
    originals = [run_original(batch.feeds) for batch in batches]
    weights = [len(batch.rows) for batch in batches]
    losses = []
    for one, start in zip(edited, starts, strict=True):
        run_edited = PartialSession(one, scored)
        batch_losses = []
        for batch, original in zip(batches, originals, strict=True):
            changed = run_edited({name: original[name] for name in start})
            batch_losses.append(divergence(workspace.scored_tensors, original, changed, batch.mask))
        losses.append(float(np.average(batch_losses, weights=weights)))
    return losses


def _unchanged_tensors(network: Network, edited: Network) -> list[str]:
    """Name the activations that an edited copy of a network computes just as the network does."""
    same = {port.name for port in network.input_ports}
    same.update(
        name for name, one in edited.constants.items() if network.constants.get(name) is one
    )
    for node in edited.nodes:
        before = network.producers.get(node.output[0])
        if before and _operation(before) == _operation(node) and same.issuperset(node.reads):
            same.update(node.output)
    return [name for name in edited.activations if name in same]


def _operation(node: NetworkNode) -> tuple[object, ...]:
    return node.op_type, node.input, node.output, node.attributes
