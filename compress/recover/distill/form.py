"""A network as a torch function of its trained constants.

Only the nodes that a gradient passes through run in torch. All others, such as masks, sizes and
look-ups in tables, run on onnxruntime, and so may be any operator at all.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ndspark.compress.graph.network import Network, NetworkNode, Tensors
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.recover.distill import weights
from ndspark.compress.recover.distill.operators import RULES, SIZED, Tensor, rounded
from ndspark.spark_ext.errors import UserError

_FIRST_OUTPUT_ONLY = RULES.keys() - {"Split"}
_TOLERANCES = {"float16": 0.03, "int8": 0.1}  # a value that rounds the other way moves many more


def missing(network: Network, trained: Iterable[str], scored: Sequence[str]) -> list[str]:
    """Name the operators that a gradient must pass through, and that have no torch form."""
    nodes = weights.live(network, trained, scored)
    read = {*scored, *(name for node in nodes for name in node.reads)}
    found = set()
    for node in (node for node in nodes if node.op_type not in weights.MEASURES):
        if node.domain or node.op_type not in RULES:
            found.add(f"{node.domain}.{node.op_type}".lstrip("."))
        elif node.op_type in _FIRST_OUTPUT_ONLY and not read.isdisjoint(
            filter(None, node.output[1:])
        ):
            found.add(f"{node.op_type} with several outputs")
    return sorted(found)


def check(network: Network, trained: Sequence[str], scored: Sequence[str], feeds: Tensors) -> None:
    """Refuse a network that torch cannot train, or for which it differs from onnxruntime."""
    if reason := obstacle(network, trained, scored, feeds):
        raise UserError(f"cannot distil: {reason} Leave out distill, or skip the layers before it.")


def obstacle(
    network: Network, trained: Sequence[str], scored: Sequence[str], feeds: Tensors
) -> str | None:
    """Return the reason why a network cannot be trained in torch, or None if it can."""
    if names := missing(network, trained, scored):
        return (
            f"there is no torch form of {', '.join(names)}, which the gradient must pass through."
        )
    try:
        return _first_difference(network, trained, scored, feeds)
    except UserError as error:  # The torch form of an operator does not take one of the nodes.
        return str(error)


def _first_difference(
    network: Network, trained: Sequence[str], scored: Sequence[str], feeds: Tensors
) -> str | None:
    """Say from which node on torch and onnxruntime give different results, if they do."""
    kinds = {network.array(name).dtype for name in trained}
    tolerance = max((_TOLERANCES.get(kind.name, 1e-3) for kind in kinds), default=0)

    def differing(names: Sequence[str]) -> list[str]:
        wanted = PartialSession(network, names)(feeds)
        with torch.no_grad():
            found = Form(network, trained, names)(feeds)
        return [
            name for name in names if not _is_near(found[name].numpy(), wanted[name], tolerance)
        ]

    if differing(scored):
        nodes = weights.live(network, trained, scored)
        names = differing(
            [*(n.output[0] for n in nodes if n.output[0] in network.activations), *scored]
        )
        node = network.producers[(names or scored)[0]]
        return (
            f"torch and onnxruntime give different results from the {node.op_type} "
            f"{node.name!r} on."
        )
    return None


def _is_near(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> bool:
    if found.shape != wanted.shape:
        return False
    found, wanted = (np.clip(array.astype(float), -1e30, 1e30) for array in (found, wanted))
    size = np.linalg.norm(wanted[np.abs(wanted) < 1e30])
    return bool(np.linalg.norm(found - wanted) <= tolerance * size)


def as_tensor(array: Any, device: Any) -> Tensor:
    """Floats go to the device. Whole numbers are mostly sizes, so they wait until they must."""
    array = np.asarray(array)
    if array.dtype.kind == "f":
        return torch.from_numpy(array.astype(np.float32)).to(device)
    return torch.from_numpy(array.copy())


class Form:
    """Gives the `wanted` tensors. A trained integer is held as a float, and rounded on its way."""

    def __init__(
        self, network: Network, trained: Sequence[str], wanted: Sequence[str], device: Any = "cpu"
    ) -> None:
        self.device, self._network, self._wanted = torch.device(device), network, wanted
        self.parameters = {
            name: as_tensor(network.array(name).astype(np.float32), device).requires_grad_()
            for name in trained
        }
        self._limits = {  # int8 keeps its range, which may be 7 bits so that no kernel overflows
            name: float(np.abs(array.astype(int)).max()) if array.itemsize == 1 else 2.0**30
            for name in trained
            if (array := network.array(name)).dtype.kind == "i"
        }
        self.is_rounded = bool(self._limits)
        nodes = weights.live(network, trained, wanted)
        read = {name for node in nodes for name in node.input} - set(trained)
        self._constants = {
            name: as_tensor(network.array(name), device) for name in read & network.constants.keys()
        }
        self._steps = self._schedule(nodes)

    def _schedule(
        self, nodes: Sequence[NetworkNode]
    ) -> list[PartialSession | tuple[NetworkNode, Mapping[str, Any]]]:
        """When torch needs a tensor of onnxruntime's, that computes all it can by then."""
        network, steps = self._network, list[Any]()
        made = {name for node in nodes for name in node.output}
        others = [n for n in network.nodes_between((), self._wanted) if made.isdisjoint(n.output)]
        handed = {*self._wanted, *(name for node in nodes for name in node.input)}
        known = {"", *network.constants, *(port.name for port in network.input_ports)}
        for node in (*nodes, None):
            if not known.issuperset(node.input if node else self._wanted):
                now, later = list[str](), []
                for other in others:
                    if known.issuperset(other.reads):
                        known.update(other.output)
                        now += other.output
                    else:
                        later.append(other)
                others, needed = later, handed.union(*(other.reads for other in later))
                steps.append(
                    PartialSession(network, [name for name in now if name and name in needed])
                )
            if node:
                known.update(node.output)
                steps.append((node, {**node.attributes, "opset": network.opset}))
                steps[-1][1]["outputs"] = len(node.output)
        return steps

    def __call__(self, feeds: Tensors) -> dict[str, Tensor]:
        arrays, values = dict(feeds), self._constants | self.parameters
        for name, limit in self._limits.items():
            values[name].data.clamp_(-limit, limit)
            values[name] = rounded(values[name])

        def value(name: str) -> Tensor:
            if name not in values:
                values[name] = as_tensor(arrays[name], self.device)
            return values[name]

        for step in self._steps:
            if isinstance(step, PartialSession):
                arrays |= step(arrays)
                continue
            node, options = step
            inputs = [value(name) if name else None for name in node.input]
            if node.op_type in weights.MEASURES:
                sizes = value(node.input[0]).shape[options.get("start") : options.get("end")]
                measure = sizes if node.op_type == "Shape" else math.prod(sizes)
                arrays[node.output[0]] = np.array(measure, np.int64)
            else:
                values.update(zip(node.output, self._run(node, options, inputs), strict=False))
        return {name: value(name) for name in self._wanted}

    def _run(
        self, node: NetworkNode, options: Mapping[str, Any], inputs: list[Tensor]
    ) -> Sequence[Tensor]:
        if self.device.type != "cpu" and node.op_type not in SIZED:
            inputs = [x if x is None else x.to(self.device) for x in inputs]
        try:
            found = RULES[node.op_type](options, *inputs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, IndexError) as error:
            raise UserError(
                f"the torch form of {node.op_type} does not take the node {node.name!r}: {error}."
            ) from None
        return found if isinstance(found, tuple) else [found]

    def state(self) -> Tensors:
        return {name: p.detach().cpu().numpy().copy() for name, p in self.parameters.items()}

    def arrays(self) -> Tensors:
        """Return the trained constants, in the types that the network stores."""
        found = self.state()
        for name, limit in self._limits.items():
            found[name] = np.rint(found[name].clip(-limit, limit))
        return {name: a.astype(self._network.array(name).dtype) for name, a in found.items()}

    @torch.no_grad()
    def load(self, arrays: Tensors) -> None:
        for name, array in arrays.items():
            self.parameters[name].copy_(torch.from_numpy(array.astype(np.float32)))
