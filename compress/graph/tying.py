"""Tie a language model's head to its embedding table again, where the exporter made a copy."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network
from ndspark.ml.graph.editing.ir_nodes import attribute


def tie_embeddings(network: Network) -> Network:
    """Return a network in which each layer whose weight equals a table reads that table."""
    layers = [layer for layer in find_layers(network) if not layer.skip_reason]
    tables = [layer for layer in layers if layer.kind == "table"]
    copies = {
        layer: table for table in tables for layer in layers if _is_copy(network, layer, table)
    }
    if not copies:
        return network
    model = network.model.clone()
    values = ir.convenience.create_value_mapping(model.graph)
    for layer, table in copies.items():
        node = values[layer.uses[0].result].producer()
        assert node is not None
        weight = values[table.weight]
        if not attribute(node, "transB"):
            transposed = ir.val(f"{table.weight}/for/{layer.name}")
            model.graph.insert_before(node, ir.node("Transpose", [weight], outputs=[transposed]))
            weight = transposed
        node.replace_input_with(1, weight)
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    return replace(network, model=model)


def _is_copy(network: Network, layer: Layer, table: Layer) -> bool:
    if layer.kind != "matrix" or len(layer.uses) > 1 or layer.weight_size != table.weight_size:
        return False
    weight = network.array(layer.weight)
    if layer.transposed:
        weight = weight.T
    embeddings = network.array(table.weight)
    return weight.dtype == embeddings.dtype and np.array_equal(weight, embeddings)
