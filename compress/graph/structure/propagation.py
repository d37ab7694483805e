"""Propagate labels through a graph, and tie them until each unit can be cut on its own."""

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure.flow import LabelFlow, Seeds
from ndspark.compress.graph.structure.operators import weight_uses
from ndspark.compress.graph.structure.rules import RULES
from ndspark.compress.graph.structure.seeds import find_seeds
from ndspark.compress.graph.structure.shapes import ProbedShapes
from ndspark.compress.graph.structure.ties import varying_axes
from ndspark.ml.graph.editing.ir_nodes import describe_node, is_used, name_of, qualified_op

_MAX_PASSES = 3


def propagate_labels(graph: ir.Graph, shapes: ProbedShapes) -> LabelFlow:
    """Return the labels of all tensors of a graph, tied into units.

    A pass may find units that are blocked only by a tensor that has no labels, such as a position
    bias. The next pass then also starts labels at the constants that such a tensor comes from.
    """
    seeds: Seeds = {}
    for _ in range(_MAX_PASSES):
        flow = _run_pass(graph, shapes, seeds)
        blockers = [
            pin.blocker
            for pin in flow.pins
            if pin.blocker and flow.ties.units(pin.labels).shape[pin.axis] > 1
        ]
        new_seeds = find_seeds(blockers, shapes)
        if new_seeds.keys() <= seeds.keys():
            break
        seeds = new_seeds | seeds
    _tie_until_independent(flow)
    return flow


def _run_pass(graph: ir.Graph, shapes: ProbedShapes, seeds: Seeds) -> LabelFlow:
    flow = LabelFlow(shapes, seeds)
    for node in graph:
        rule = RULES.get(qualified_op(node))
        if rule and shapes.are_known_for(node):
            rule(flow, node)
        flow.protect_unhandled_inputs(node)
        # Only the rule for Split looks at more than a node's first output.
        if node.op_type != "Split" and any(map(is_used, node.outputs[1:])):
            reason = f"{describe_node(node)} gives more than one result"
            flow.protect(flow.labels.get(node.outputs[0]), reason)
            flow.protect_inputs(node)
    _protect_values_that_leave(flow, graph)
    _protect_weights_with_other_uses(flow)
    return flow


def _protect_values_that_leave(flow: LabelFlow, graph: ir.Graph) -> None:
    """Protect the graph's outputs, and the values that its subgraphs read."""
    for value, labels in flow.labels.items():
        if value.is_graph_output():
            flow.protect(labels, f"they are part of the output {name_of(value)!r}")
        if any(reader.graph is not graph for reader, _ in value.uses()):
            flow.protect(labels, f"a branch or loop of the graph uses {name_of(value)!r}")


def _protect_weights_with_other_uses(flow: LabelFlow) -> None:
    """Protect each weight that is also read as something other than a labelled layer's weight."""
    layer_nodes = {layer.node for layer in flow.layers}
    for (weight, _), labels in flow.weight_labels.items():
        for reader, slot in weight_uses(weight):
            if reader not in layer_nodes or slot != 1:
                other = describe_node(reader) if reader else "an output"
                flow.protect(labels, f"{other} also uses the weight {name_of(weight)!r}")


def _tie_until_independent(flow: LabelFlow) -> None:
    """Tie labels until no pinned axis, and at most one axis of any tensor, has several units.

    Removing a unit then removes whole slices of every tensor, whatever happens to other units.
    """
    multi_axis = [labels for labels in flow.all_label_arrays() if len(varying_axes(labels)) > 1]
    changed = True
    while changed:
        changed = False
        for pin in flow.pins:
            if flow.ties.units(pin.labels).shape[pin.axis] > 1:
                flow.tie_along(pin.labels, [pin.axis], pin.reason)
                changed = True
        for labels in multi_axis:
            units = flow.ties.units(labels)
            axes = varying_axes(units)
            if len(axes) > 1:
                axes.remove(int(np.argmax(units.shape)))  # The longest axis keeps its units.
                flow.tie_along(labels, axes, "they lie along several axes of one tensor")
                changed = True
