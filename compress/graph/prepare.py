"""Bring any export to one form: flat, with weights as initialisers and batch norm folded."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import inliner
from onnx_ir.passes import common

from ndspark.compress.graph import branching, storage
from ndspark.compress.graph.editor import NetworkEditor
from ndspark.compress.graph.network import Network, NetworkNode
from ndspark.compress.graph.partial import PartialSession
from ndspark.ml.graph.editing.upgrade import upgrade_opset
from ndspark.ml.graph.model import binding, maps
from ndspark.spark_ext.errors import UserError

_REARRANGE = {"Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze"}


def prepare(model: onnx.ModelProto, opset: int = 7) -> Network:
    """Return an equivalent network. The model is not changed. onnxruntime runs opset 7 and up."""
    return _fold_batch_norms(_fold_rearranging(flatten(model, opset)))


def flatten(model: onnx.ModelProto, opset: int = 7) -> Network:
    """Return the same nodes, in running order and uniquely named, with no function or Constant."""
    fed = {port.name for port in binding.model_inputs(model)}
    inputs = [value for value in model.graph.input if value.name in fed]
    interface = onnx.GraphProto(input=inputs, output=model.graph.output)
    model = upgrade_opset(model, opset)
    if model.functions:
        model = inliner.inline_local_functions(model, convert_version=True)
    if any(entry.domain == "ai.onnx.ml" for entry in model.opset_import):
        maps.hide(model := onnx.ModelProto.FromString(model.SerializeToString()))
    flat = ir.from_proto(model)
    flat.ir_version = max(flat.ir_version, 4)  # before 4, weights had to be inputs too
    flat.graph.name = flat.graph.name or "model"
    try:
        common.TopologicalSortPass()(flat)
    except ValueError:
        raise UserError("the model's graph has a cycle, so it cannot run.") from None
    common.RemoveInitializersFromInputsPass()(flat)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(flat)
    for value in (value for graph in flat.graphs() for value in graph.initializers.values()):
        if value.const_value is not None and value.const_value.dtype != ir.DataType.STRING:
            value.const_value = storage.as_mapped_tensor(value.const_value)
    for node in flat.graph.all_nodes():
        node.name = node.name or next(filter(None, (value.name for value in node.outputs)), None)
    branching.hoist_shared_layers(flat)
    for node in flat.graph:
        source, result = next(iter(node.inputs), None), node.outputs[0]
        copies = node.op_type == "Identity" and not result.is_graph_output()
        if copies and source is not None and source.is_initializer():
            result.replace_all_uses_with(source)
        for value in node.outputs:  # cuts would outdate them
            value.shape = None
    common.RemoveUnusedNodesPass()(flat)
    common.NameFixPass()(flat)
    return Network(flat, interface, {})


def _fold_rearranging(network: Network) -> Network:
    """Look through what only rearranges a weight, as Keras does to each kernel."""
    weights = {name for name, tensor in network.constants.items() if _is_weight(tensor)}
    folded = []
    for node in network.nodes:
        fixed = all(name in weights or name in network.constants for name in node.input)
        moves = (
            node.op_type in _REARRANGE and not node.domain and fixed and node.input[0] in weights
        )
        if moves and network.only_reader(node.input[0]) and node.output[0] not in network.outputs:
            weights.add(node.output[0])
            folded.append(node.output[0])
    if not folded:
        return network
    editor, stored = NetworkEditor(network), PartialSession(network, folded)({})
    for name in folded:
        editor.replace_value(name, editor.add_constant(f"{name}/folded", stored[name]))
    return editor.to_network()


def _is_weight(tensor: ir.TensorProtocol) -> bool:
    """Integers are a quantised weight, which a folded `Cast` would make four times as large."""
    return len(tensor.shape) > 1 and tensor.dtype.is_floating_point()


def _fold_batch_norms(network: Network) -> Network:
    norms = [node for node in network.nodes if node.op_type == "BatchNormalization"]
    if not norms:
        return network
    editor = NetworkEditor(network)
    for norm in norms:
        _fold(editor, norm)
    return editor.to_network()


def _fold(editor: NetworkEditor, norm: NetworkNode) -> None:
    """Move a batch norm into the Conv or Gemm before it, if that is possible."""
    network = editor.network
    layer = network.producers.get(norm.input[0])
    if layer is None or layer.op_type not in ("Conv", "Gemm", "MatMul") or len(norm.output) > 1:
        return
    stored = [name for name in layer.input[1:] if name]
    if not all(name in network.constants for name in [*stored, *norm.input[1:]]):
        return
    if not all(network.only_reader(name) for name in (stored[0], norm.input[0])):
        return
    options, weight = dict(layer.attributes), network.array(stored[0])
    gain, shift, mean, variance = (network.array(n).astype(np.float64) for n in norm.input[1:])
    if gain.ndim != 1 or (layer.op_type == "MatMul" and not _makes_matrix(network, layer)):
        return
    gain = gain / np.sqrt(variance + norm.attributes.get("epsilon", 1e-5))
    beta = options.pop("beta", 1.0)
    bias = network.array(stored[1]) * beta if stored[1:] else 0.0
    outputs_first = layer.op_type == "Conv" or options.get("transB")
    scaled = weight * (gain.reshape(-1, *[1] * (weight.ndim - 1)) if outputs_first else gain)
    editor.set_constant(stored[0], scaled)
    bias = ((bias - mean) * gain + shift).astype(weight.dtype)
    inputs = [layer.input[0], stored[0], editor.add_constant(f"{norm.output[0]}/folded_bias", bias)]
    editor.move_before(layer.output[0])
    kind = "Gemm" if layer.op_type == "MatMul" else layer.op_type
    result = editor.add_node(
        kind, inputs, f"{norm.output[0]}/folded", node_name=layer.name, **options
    )
    editor.replace_value(norm.output[0], result)


def _makes_matrix(network: Network, node: NetworkNode) -> bool:
    """Say whether a MatMul's result has two axes, so that batch norm scales its columns."""
    graph = onnx.shape_inference.infer_shapes(network.outline()[0]).graph
    found = next((value for value in graph.value_info if value.name == node.output[0]), None)
    return found is not None and len(found.type.tensor_type.shape.dim) == 2
