"""Part of the `sample` stage: rewrite the network for the techniques, and check the rewrite."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ndspark.compress.analysis.score import ScoredTensor
from ndspark.compress.data.sampling import SampledRows
from ndspark.compress.graph import example, probing, structure
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.stages.load import SourceModel
from ndspark.compress.techniques.base import WorkingModel
from ndspark.compress.techniques.choosing import Techniques
from ndspark.ml.feeding.feeder import Batch
from ndspark.ml.graph.model.binding import Port
from ndspark.spark_ext.errors import UserError

# The rewrites are exact but for rounding. In float16, or in a model that is partly quantised
# already, rounding alone can move an output by a percent or two.
_MOST_RELATIVE_ERROR = 0.05


def build(
    loaded: SourceModel,
    rows: SampledRows,
    scored_tensors: Sequence[ScoredTensor],
    techniques: Techniques,
    has_eval_func: bool,
) -> WorkingModel:
    """Return the working model, with the exact rewrites that the techniques ask for."""
    network, layers, probes = loaded.network, loaded.layers, rows.probed_shapes
    scored = [term.tensor for term in scored_tensors]
    fits_on_rows = any(technique.needs_rows for technique in techniques.values())
    if fits_on_rows and scored and not has_eval_func:
        network, probes = _narrowed(network, rows, scored)
        if network is not loaded.network:
            layers = find_layers(network)
    fixed = dict(loaded.fixed_layers)
    if not has_eval_func:
        seen = {name for node in network.nodes_between((), scored) for name in node.output}
        for layer in layers:
            if seen.isdisjoint(use.result for use in layer.uses):
                fixed.setdefault(layer.name, "the score cannot see it: give an eval_func")
    costs = Costs.from_shapes(network, probes[0])
    feeds = [batch.feeds for batch in rows.first_batches]
    working = WorkingModel(network, layers, fixed, costs, probes, rows.typical_row, feeds, scored)
    for technique in techniques.values():
        working = replace(working, network=technique.prepare(working, feeds))
    return working


def _narrowed(
    network: Network, rows: SampledRows, scored: Sequence[str]
) -> tuple[Network, list[dict[str, probing.Shape]]]:
    """Where only one token is read in the end, make the last layers compute only that token.

    Return the network and its tensors' shapes. It stays as it is if a scored tensor would change.
    """
    model = network.model.clone()
    if structure.narrow_sequences(model, probing.shapes_by_tensor(rows.probed_shapes)):
        narrowed = replace(network, model=model)
        batches = example.varied_batches(rows.typical_row, network.input_ports)
        probes = probing.probe_shapes(narrowed, rows.typical_row, batches)
        if all(probes[0].get(name) == rows.probed_shapes[0][name] for name in scored):
            return narrowed, probes
    return network, rows.probed_shapes


def check_equivalent(
    network: Network, batch: Batch, expected: Tensors, outputs: Sequence[Port]
) -> None:
    """Refuse a working model that does not give the `expected` outputs of the user's model.

    Analysis, fitting and distillation all need the inner tensors of the working model, and so take
    it for the original. That is sound only if the two agree.
    """
    if not outputs or draws_random_numbers(network):
        return
    results = PartialSession(network, [port.name for port in outputs])(batch.feeds)
    for name, result in results.items():
        error = _relative_error(np.ravel(result), np.ravel(expected[name]))
        if not error <= _MOST_RELATIVE_ERROR:
            raise UserError(
                f"preparing the model for compression changed its output {name!r} by {error:.0%}, "
                "so no result could be trusted. The likeliest cause is the conversion of an old "
                "opset. Export the model again, with opset 17 or later."
            )


def _relative_error(result: np.ndarray, expected: np.ndarray) -> float:
    if result.shape != expected.shape:
        return np.inf
    finite = np.isfinite(expected)  # A masked logit is infinite.
    result, expected = result[finite].astype(np.float64), expected[finite].astype(np.float64)
    return float(np.linalg.norm(result - expected) / (np.linalg.norm(expected) or 1))


def draws_random_numbers(network: Network) -> bool:
    """Say whether two runs of the network may differ by design."""
    return any(
        node.op_type.startswith("Random")
        or node.op_type in ("Bernoulli", "Multinomial")
        or (node.op_type == "Dropout" and _is_training(network, node.input))
        for node in network.nodes
    )


def _is_training(network: Network, dropout_inputs: Sequence[str]) -> bool:
    """A Dropout does nothing unless its third input, `training_mode`, may be true."""
    if len(dropout_inputs) < 3 or not (mode := dropout_inputs[2]):
        return False
    return mode not in network.constants or bool(network.array(mode))
