"""Bring any export to one form: flat, unfused, with stored weights, and with batch norm folded."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import inliner
from onnx_ir.passes import common

from ndspark.compress.graph import branching, frozen_norms, storage, unblocking, unfusing
from ndspark.compress.graph.editor import NetworkEditor
from ndspark.compress.graph.network import Network, NetworkNode
from ndspark.compress.graph.partial import PartialSession
from ndspark.ml.graph.editing.upgrade import upgrade_opset
from ndspark.ml.graph.model import binding, maps
from ndspark.spark_ext.errors import UserError

_OLDEST_OPSET = 7  # onnxruntime runs nothing older.
_LEAST_FLOAT16_SPAN = 16  # Weights that are so many times below the largest must keep their digits.
_REARRANGING = {"Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze"}


def prepare(model: onnx.ModelProto, opset: int = _OLDEST_OPSET) -> Network:
    """Return an equivalent network with at least this opset. The model is not changed."""
    network = flatten(model, max(opset, unblocking.least_opset(model)))
    network = unfusing.unfuse(unblocking.unblock(network))
    return _fold_batch_norms(frozen_norms.restore_batch_norms(_fold_rearranged_weights(network)))


def flatten(model: onnx.ModelProto, opset: int = _OLDEST_OPSET) -> Network:
    """Return the same nodes, sorted and uniquely named, with no local function and no Constant."""
    input_names = {port.name for port in binding.model_inputs(model)}
    inputs = [value for value in model.graph.input if value.name in input_names]
    interface = onnx.GraphProto(input=inputs, output=model.graph.output)

    flat = _to_sorted_ir(upgrade_opset(model, opset))
    _make_constants_initialisers(flat)
    for node in flat.graph.all_nodes():
        if not node.name:
            node.name = next((value.name for value in node.outputs if value.name), None)
    branching.hoist_shared_layers(flat)
    _bypass_copies_of_constants(flat.graph)
    for node in flat.graph:
        for value in node.outputs:
            value.shape = None  # Pruning would make recorded shapes wrong.
    common.RemoveUnusedNodesPass()(flat)
    common.NameFixPass()(flat)
    return Network(flat, interface, {})


def _to_sorted_ir(model: onnx.ModelProto) -> ir.Model:
    """Return a model on onnx-ir, with its functions inlined and its nodes in running order."""
    if model.functions:
        model = inliner.inline_local_functions(model, convert_version=True)
    if any(entry.domain == "ai.onnx.ml" for entry in model.opset_import):
        model = onnx.ModelProto.FromString(model.SerializeToString())  # `hide` works in place.
        maps.hide(model)
    converted = ir.from_proto(model)
    converted.ir_version = max(converted.ir_version, 4)  # Before 4, weights had to be inputs too.
    converted.graph.name = converted.graph.name or "model"
    try:
        common.TopologicalSortPass()(converted)
    except ValueError:
        raise UserError("the model's graph has a cycle, so it cannot run.") from None
    return converted


def _make_constants_initialisers(model: ir.Model) -> None:
    """Hold every stored tensor as an initialiser that is no input, and whose data is an array."""
    common.RemoveInitializersFromInputsPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None and value.const_value.dtype != ir.DataType.STRING:
                value.const_value = storage.as_mapped_tensor(value.const_value)


def _bypass_copies_of_constants(graph: ir.Graph) -> None:
    """Let the readers of an Identity of an initialiser read the initialiser itself."""
    for node in graph:
        if node.op_type == "Identity" and not node.outputs[0].is_graph_output():
            source = node.inputs[0]
            if source is not None and source.is_initializer():
                node.outputs[0].replace_all_uses_with(source)


def _fold_rearranged_weights(network: Network) -> Network:
    """Store the results of nodes that only cast or reshape a weight, as in Keras's exports."""
    weights = {name for name, tensor in network.constants.items() if _is_float_weight(tensor)}
    folded = []
    for node in network.nodes:
        if node.op_type not in _REARRANGING or node.domain or node.input[0] not in weights:
            continue
        is_constant = all(name in weights or name in network.constants for name in node.input)
        result = node.output[0]
        if is_constant and network.only_reader(node.input[0]) and result not in network.outputs:
            weights.add(result)
            folded.append(result)
    if not folded:
        return network
    arrays = PartialSession(network, folded)({})
    editor = NetworkEditor(network)
    for name in folded:
        editor.replace_value(name, editor.add_constant(f"{name}/folded", arrays[name]))
    return editor.to_network()


def _is_float_weight(tensor: ir.TensorProtocol) -> bool:
    """Say whether a tensor is a weight in floats. Folding the Cast of integers would enlarge it."""
    return len(tensor.shape) > 1 and tensor.dtype.is_floating_point()


def _fold_batch_norms(network: Network) -> Network:
    """Move each batch norm into the layer before it, wherever that is possible."""
    norms = [node for node in network.nodes if node.op_type == "BatchNormalization"]
    if not norms:
        return network
    editor = NetworkEditor(network)
    for norm in norms:
        layer = network.producers.get(norm.input[0])
        if layer is not None and _can_fold(network, layer, norm):
            _fold_batch_norm(editor, layer, norm)
    return editor.to_network()


def _can_fold(network: Network, layer: NetworkNode, norm: NetworkNode) -> bool:
    is_training = len(norm.output) > 1
    if layer.op_type not in ("Conv", "Gemm", "MatMul") or is_training:
        return False
    layer_parameters = [name for name in layer.input[1:] if name]
    if not all(name in network.constants for name in [*layer_parameters, *norm.input[1:]]):
        return False
    if not network.only_reader(layer.input[1]) or not network.only_reader(norm.input[0]):
        return False
    if len(network.constants[norm.input[1]].shape) != 1:
        return False
    if layer.op_type == "MatMul":
        # Batch norm scales axis 1, which holds a MatMul's output channels only if it has two axes.
        result_type = network.infer_types().get(layer.output[0])
        if result_type is None or len(result_type.shape.dim) != 2:
            return False
    return not _leaves_its_range(network, layer, norm)


def _folded_weight(
    network: Network, layer: NetworkNode, norm: NetworkNode
) -> tuple[np.ndarray, np.ndarray]:
    """Return in float64 a layer's weight times the norm's gain for each channel, and that gain."""
    scale, variance = (network.array(norm.input[index]).astype(np.float64) for index in (1, 4))
    gain = scale / np.sqrt(variance + norm.attributes.get("epsilon", 1e-5))
    weight = network.array(layer.input[1])
    has_outputs_first = layer.op_type == "Conv" or layer.attributes.get("transB")
    gain_shape = [-1] + [1] * (weight.ndim - 1) if has_outputs_first else [-1]
    return weight * gain.reshape(gain_shape), gain


def _leaves_its_range(network: Network, layer: NetworkNode, norm: NetworkNode) -> bool:
    """Say whether a float16 weight would overflow or lose its digits, if a norm were folded in."""
    if network.constants[layer.input[1]].dtype != ir.DataType.FLOAT16:
        return False
    folded, _ = _folded_weight(network, layer, norm)
    limits = np.finfo(np.float16)
    return not limits.smallest_normal * _LEAST_FLOAT16_SPAN < np.abs(folded).max() < limits.max


def _fold_batch_norm(editor: NetworkEditor, layer: NetworkNode, norm: NetworkNode) -> None:
    """Replace a layer and its batch norm with one layer that has a scaled weight and a new bias."""
    network = editor.network
    source, weight_name = layer.input[:2]
    offset, mean = (network.array(name).astype(np.float64) for name in norm.input[2:4])
    weight, gain = _folded_weight(network, layer, norm)
    editor.set_constant(weight_name, weight)

    attributes = dict(layer.attributes)
    beta = attributes.pop("beta", 1.0)
    has_bias = len(layer.input) > 2 and layer.input[2]
    old_bias = network.array(layer.input[2]) * beta if has_bias else 0.0
    bias = ((old_bias - mean) * gain + offset).astype(network.array(weight_name).dtype)
    bias_name = editor.add_constant(f"{norm.output[0]}/folded_bias", bias)

    editor.move_before(layer.output[0])
    result = editor.add_node(
        "Gemm" if layer.op_type == "MatMul" else layer.op_type,
        [source, weight_name, bias_name],
        f"{norm.output[0]}/folded",
        node_name=layer.name,
        **attributes,
    )
    editor.replace_value(norm.output[0], result)
