"""Find out whether torch can train a network, by running it there and on onnxruntime."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from ndspark.compress.analysis.score import selected_by_value
from ndspark.compress.graph.network import SHAPE_OPERATORS, Network, Tensors
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.recover.distill.operators import OPERATORS
from ndspark.compress.recover.distill.torch_module import TorchModule
from ndspark.compress.recover.distill.trainable import gradient_path
from ndspark.spark_ext.errors import UserError

# The relative error that is allowed between the two, by the type of the trained constants. In a low
# precision, one value that happens to round the other way changes many values after it.
_TOLERANCES = {"float16": 0.03, "int8": 0.1}
_DEFAULT_TOLERANCE = 1e-3
_SELECTING_TOLERANCE = 0.1  # So does a near tie that a choice of positions breaks the other way.

_SEVERAL_OUTPUTS = ("Split", "TopK")  # Every other implementation gives only the first output.

_MASKED = 1e30  # A value of this magnitude or more stands for infinity, as a masked logit does.


def check_trainable(
    network: Network, trainable: Sequence[str], scored: Sequence[str], feeds: Tensors
) -> None:
    """Refuse a network that torch cannot run, or on which it disagrees with onnxruntime."""
    if reason := find_obstacle(network, trainable, scored, feeds):
        raise UserError(f"cannot distil: {reason} Leave out distill, or skip the layers before it.")


def find_obstacle(
    network: Network, trainable: Sequence[str], scored: Sequence[str], feeds: Tensors
) -> str | None:
    """Return the reason why a network cannot be trained in torch, or None if it can."""
    if names := _missing_operators(network, trainable, scored):
        return (
            f"there is no torch form of {', '.join(names)}, which the gradient must pass through."
        )
    try:
        return _first_disagreement(network, trainable, scored, feeds)
    except UserError as error:  # An operator's implementation does not accept one of the nodes.
        return str(error)


def _missing_operators(
    network: Network, trainable: Iterable[str], scored: Sequence[str]
) -> list[str]:
    """Name the operators that a gradient must pass through, and that are not implemented."""
    nodes = gradient_path(network, trainable, scored)
    read = {*scored, *(name for node in nodes for name in node.reads)} - {""}
    missing = set()
    for node in nodes:
        if node.op_type in SHAPE_OPERATORS:
            continue
        if node.domain:
            missing.add(f"{node.domain}.{node.op_type}")
        elif node.op_type not in OPERATORS:
            missing.add(node.op_type)
        elif node.op_type not in _SEVERAL_OUTPUTS and not read.isdisjoint(node.output[1:]):
            missing.add(f"{node.op_type} with several outputs")
    return sorted(missing)


def _first_disagreement(
    network: Network, trainable: Sequence[str], scored: Sequence[str], feeds: Tensors
) -> str | None:
    """If torch and onnxruntime disagree on a scored tensor, say at which node that begins."""
    if not _differing_tensors(network, trainable, scored, feeds):
        return None
    # Comparing every tensor takes more memory, so it is done only to find the node at fault.
    outputs = [node.output[0] for node in gradient_path(network, trainable, scored)]
    activations = [name for name in outputs if name in network.activations]
    differing = _differing_tensors(network, trainable, [*activations, *scored], feeds)
    # With more outputs onnxruntime fuses fewer nodes, and the difference may then disappear.
    node = network.producers[differing[0] if differing else scored[0]]
    return f"torch and onnxruntime give different results from the {node.op_type} {node.name!r} on."


def _differing_tensors(
    network: Network, trainable: Sequence[str], names: Sequence[str], feeds: Tensors
) -> list[str]:
    """Return those of the named tensors on which torch and onnxruntime disagree."""
    dtypes = {network.array(name).dtype.name for name in trainable}
    tolerance = max((_TOLERANCES.get(dtype, _DEFAULT_TOLERANCE) for dtype in dtypes), default=0)
    if not selected_by_value(network, network.activations).isdisjoint(names):
        tolerance = max(tolerance, _SELECTING_TOLERANCE)
    expected = PartialSession(network, names)(feeds)
    with torch.no_grad():
        actual = TorchModule(network, trainable, names)(feeds)
    return [
        name for name in names if not _is_close(actual[name].numpy(), expected[name], tolerance)
    ]


def _is_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Say whether the error is small beside the norm of the expected values that are not masked."""
    if actual.shape != expected.shape:
        return False
    actual = np.clip(actual.astype(float), -_MASKED, _MASKED)
    expected = np.clip(expected.astype(float), -_MASKED, _MASKED)
    norm = np.linalg.norm(expected[np.abs(expected) < _MASKED])
    return bool(np.linalg.norm(actual - expected) <= tolerance * norm)
