"""Walk a graph with the operators' rules, and tie labels until each unit can be cut on its own."""

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure.flow import Flow, Seeds
from ndspark.compress.graph.structure.operators import final_uses
from ndspark.compress.graph.structure.rules import RULES
from ndspark.compress.graph.structure.sizes import Sizes
from ndspark.compress.graph.structure.sources import find_seeds
from ndspark.compress.graph.structure.ties import varying
from ndspark.ml.graph.editing.ir_nodes import describe_node, name_of, qualified_op

_WALKS = 3  # each further one starts from the constants that the last one found it needs


def walk(graph: ir.Graph, sizes: Sizes) -> Flow:
    seeds: Seeds = {}
    for _ in range(_WALKS):
        flow = _forward(graph, sizes, seeds)
        wanted = [
            pin.source
            for pin in flow.pins
            if pin.source and flow.ties.units(pin.labels).shape[pin.axis] > 1
        ]
        more = find_seeds(wanted, sizes)
        if more.keys() <= seeds.keys():
            break
        seeds = more | seeds
    _settle(flow)
    return flow


def all_labels(flow: Flow) -> list[np.ndarray]:
    found = [*flow.labels.values(), *(labels for _, labels, _ in flow.sites)]
    return list({id(labels): labels for labels in found}.values())


def _forward(graph: ir.Graph, sizes: Sizes, seeds: Seeds) -> Flow:
    flow = Flow(sizes, seeds)
    for node in graph:
        rule = RULES.get(qualified_op(node))
        if rule and sizes.cover(node):
            rule(flow, node)
        flow.close(node)
        extras = [] if node.op_type == "Split" else node.outputs[1:]
        if any(value.uses() or value.is_graph_output() for value in extras):  # rules ignore them
            flow.fix(
                flow.labels.get(node.outputs[0]),
                f"{describe_node(node)} gives more than one result",
            )
            flow.stop(node)
    for value, labels in flow.labels.items():
        if value.is_graph_output():
            flow.fix(labels, f"they are part of the output {name_of(value)!r}")
        if any(user.graph is not graph for user, _ in value.uses()):
            flow.fix(labels, f"a branch or loop of the graph uses {name_of(value)!r}")
    layers = {layer.node for layer in flow.layers}
    for (weight, _), labels in flow.weights.items():
        for user, slot in final_uses(weight):
            if user not in layers or slot != 1:
                other = describe_node(user) if user else "an output"
                flow.fix(labels, f"{other} also uses the weight {name_of(weight)!r}")
    return flow


def _settle(flow: Flow) -> None:
    """Tie labels until no pinned axis, and at most one axis of a tensor, has several units."""
    tensors = [labels for labels in all_labels(flow) if len(varying(labels)) > 1]
    changed = True
    while changed:
        changed = False
        for labels, axis, reason, _ in flow.pins:
            if flow.ties.units(labels).shape[axis] > 1:
                flow.mix(labels, [axis], reason)
                changed = True
        for labels in tensors:
            units = flow.ties.units(labels)
            if len(axes := varying(units)) > 1:
                axes.remove(int(np.argmax(units.shape)))
                flow.mix(labels, axes, "they lie along several axes of one tensor")
                changed = True
