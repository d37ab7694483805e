"""Move layers out of the branches of an `If`, where no technique could reach them.

Optimum exports a decoder twice, with and without its key-value cache, as two branches that share
one set of weights. `hoist_shared_layers` merges the branches into the main graph, and leaves a
small `If` wherever they differ.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ndspark.compress.graph.branch_merger import (
    BranchMerger,
    copy_node,
    outer_weight,
    replace_output,
)
from ndspark.compress.graph.network import Network
from ndspark.ml.graph.editing.ir_nodes import name_of


def hoist_shared_layers(model: ir.Model) -> None:
    """Rewrite, in place, each `If` whose branches share a layer. No output changes."""
    for node in list(model.graph):
        if node.op_type == "If" and not node.domain and _branches_share_a_weight(node):
            # The merger needs the types of the values inside the branches.
            common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
            BranchMerger(model.graph, node).merge()
            common.RemoveUnusedNodesPass()(model)


def _branches_share_a_weight(if_node: ir.Node) -> bool:
    then_weights = {outer_weight(node) for node in if_node.attributes["then_branch"].as_graph()}
    else_weights = {outer_weight(node) for node in if_node.attributes["else_branch"].as_graph()}
    return any(weight is not None for weight in then_weights & else_weights)


def inline_taken_branches(network: Network, feeds: Mapping[str, np.ndarray]) -> Network:
    """Replace each `If` whose condition is one of `feeds` with the branch that the feed selects."""
    if not any(node.op_type == "If" and node.input[0] in feeds for node in network.nodes):
        return network
    model = network.model.clone()
    for node in list(model.graph):
        if node.op_type == "If" and name_of(node.inputs[0]) in feeds:
            condition = feeds[name_of(node.inputs[0])]
            branch = "then_branch" if condition.all() else "else_branch"
            _inline_branch(model.graph, node, node.attributes[branch].as_graph())
    return replace(network, model=model)


def _inline_branch(graph: ir.Graph, if_node: ir.Node, branch: ir.Graph) -> None:
    suffix = f"/{if_node.name}"
    copies: dict[ir.Value, ir.Value] = {}
    for value in branch.initializers.values():
        copies[value] = ir.Value(name=f"{value.name}{suffix}", const_value=value.const_value)
        graph.register_initializer(copies[value])
    graph.insert_before(if_node, [copy_node(node, copies, suffix) for node in branch])
    for output, result in zip(if_node.outputs, branch.outputs, strict=True):
        replace_output(if_node, output, copies.get(result, result))
    graph.remove(if_node, safe=True)
