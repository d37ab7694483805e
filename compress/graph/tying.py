"""Tie a language model's head to its embedding table again, where the exporter made a copy."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network


def tie_embeddings(network: Network) -> Network:
    layers = [layer for layer in find_layers(network) if not layer.skip_reason]
    copies = {
        layer: table
        for table in layers
        for layer in (layers if table.kind == "table" else ())
        if _is_copy(network, layer, table)
    }
    if not copies:
        return network
    model = network.model.clone()
    values = ir.convenience.create_value_mapping(model.graph)
    for layer, table in copies.items():
        node, weight = values[layer.uses[0].result].producer(), values[table.weight]
        assert node is not None
        if not network.producers[layer.uses[0].result].attributes.get("transB"):
            turned = ir.val(f"{table.weight}/for/{layer.name}")
            model.graph.insert_before(node, ir.node("Transpose", [weight], outputs=[turned]))
            weight = turned
        node.replace_input_with(1, weight)
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    return replace(network, model=model)


def _is_copy(network: Network, layer: Layer, table: Layer) -> bool:
    if layer.kind != "matrix" or layer.uses[1:] or layer.weight_size != table.weight_size:
        return False
    own, rows = network.array(layer.weight), network.array(table.weight)
    return own.dtype == rows.dtype and np.array_equal(own.T if layer.transposed else own, rows)
