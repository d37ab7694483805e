"""Bring any export to one form: flat, with weights as initialisers and batch norm folded."""

import graphlib
import heapq
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper, version_converter

from compress.network import Edit, Network, Part, attributes
from ml.graph.describe import count_bytes, node_reads
from spark_ext.errors import UserError

_MAX_BYTES = 2**31 - 2**24  # what one protobuf message holds, less room for the nodes
_REARRANGE = {"Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze"}


def opset(model: onnx.ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)


def with_opset(model: onnx.ModelProto, least: int) -> onnx.ModelProto:
    """Return the model with an opset of at least `least`."""
    if not 0 < opset(model) < least:
        return model
    try:
        converted = version_converter.convert_version(model, least)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise UserError(
            f"the model has opset {opset(model)}, expected {least} or later, and ONNX cannot "
            f"convert it: {str(error).strip()}. Export it again with a newer opset."
        ) from None
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", least)])
    converted.ir_version = max(converted.ir_version, needed)
    return converted


def check(model: onnx.ModelProto, what: str) -> None:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UserError(f"{what} fails ONNX's checker: {' '.join(str(error).split())}") from None


def prepare(model: onnx.ModelProto) -> Network:
    """Return an equivalent network. The model is not changed."""
    if count_bytes(model) > _MAX_BYTES:
        raise UserError(
            f"the model holds {count_bytes(model) / 1e9:.1f} GB of weights, and at most 2.1 GB "
            "can be compressed. Split it, and compress the parts."
        )
    model = with_opset(model, 7)  # the oldest that onnxruntime runs
    if model.functions:
        model = inliner.inline_local_functions(model, convert_version=True)
    network = _fold_batch_norms(_fold_constants(_network(model)))
    check(network.to_model(), "the model")
    return _rebuilt(network, network.between((), network.outputs))


def _rebuilt(network: Network, nodes: list[onnx.NodeProto]) -> Network:
    flat = Network(network.shell, tuple([node] for node in nodes), {})
    constants = {name: t for name, t in network.constants.items() if name in flat.readers}
    return Network(flat.shell, flat.slots, constants)


def _network(model: onnx.ModelProto) -> Network:
    shell = onnx.ModelProto()
    shell.CopyFrom(model)
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = list(shell.graph.node)
    for field in ("node", "initializer", "value_info", "input"):
        shell.graph.ClearField(field)
    shell.graph.input.extend(value for value in model.graph.input if value.name not in constants)
    shell.graph.name = shell.graph.name or "model"
    shell.ir_version = max(shell.ir_version, 4)  # before 4, weights had to be inputs too
    shell = onnx.ModelProto.FromString(shell.SerializeToString())  # frees the weights' copy
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    return Network(shell, tuple([node] for node in _in_order(nodes)), constants)


def _in_order(nodes: list[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Sort nodes that an optimiser left out of order. Those in order stay so."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = [[makers[name] for name in node_reads(node) if name in makers] for node in nodes]
    sorter, ready = graphlib.TopologicalSorter(dict(enumerate(needs))), list[int]()
    try:
        sorter.prepare()
    except graphlib.CycleError:
        raise UserError("the model's graph has a cycle, so it cannot run.") from None
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        yield nodes[ready[0]]
        sorter.done(heapq.heappop(ready))


def _fold_constants(network: Network) -> Network:
    """Turn `Constant` nodes into initialisers, and look through what only rearranges a weight."""
    constants, aliases, nodes = dict(network.constants), dict[str, str](), []
    for node in network.nodes:
        sole = bool(node.input) and len(network.readers.get(node.input[0], ())) == 1
        sole = sole and node.input[0] not in aliases
        node.input[:] = [aliases.get(name, name) for name in node.input]
        name, fixed = node.output[0], all(source in constants for source in node.input)
        if node.domain not in ("", "ai.onnx") or not fixed or name in network.outputs:
            nodes.append(node)
        elif node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[name] = node.attribute[0].t
            constants[name].name = name
        elif node.op_type == "Identity":
            aliases[name] = node.input[0]
            nodes.append(node)  # a body of `If` or `Loop` may still read it
        elif node.op_type in _REARRANGE and sole and _is_weight(constants[node.input[0]]):
            value = Part(Network(network.shell, ([node],), constants), [name])({})[name]
            constants[name] = numpy_helper.from_array(value, name)
        else:
            nodes.append(node)
    folded = Network(network.shell, tuple([node] for node in nodes), constants)
    return _rebuilt(folded, folded.between((), folded.outputs))


def _is_weight(tensor: onnx.TensorProto) -> bool:
    """Integers are a quantised weight, which a folded `Cast` would make four times as large."""
    return len(tensor.dims) > 1 and "INT" not in onnx.TensorProto.DataType.Name(tensor.data_type)


def _fold_batch_norms(network: Network) -> Network:
    edits = []
    for position, node in enumerate(network.nodes):
        if node.op_type == "BatchNormalization" and (edit := _folded(network, position)):
            edits.append(edit)
    return network.edited(*edits)


def _folded(network: Network, position: int) -> Edit | None:
    """Return the edit that moves a batch norm into the Conv or Gemm before it, if one can."""
    norm = network.nodes[position]
    layer = network.producers.get(norm.input[0])
    if layer is None or layer.op_type not in ("Conv", "Gemm", "MatMul") or len(norm.output) > 1:
        return None
    stored = [name for name in layer.input[1:] if name]
    if not all(name in network.constants for name in [*stored, *norm.input[1:]]):
        return None
    if any(len(network.readers[name]) > 1 for name in (stored[0], norm.input[0])):
        return None
    options, weight = attributes(layer), network.array(stored[0])
    gain, shift, mean, variance = (network.array(n).astype(np.float64) for n in norm.input[1:])
    if gain.ndim != 1 or (layer.op_type == "MatMul" and not _makes_matrix(network, layer)):
        return None
    gain = gain / np.sqrt(variance + attributes(norm).get("epsilon", 1e-5))
    bias = network.array(stored[1]) * options.pop("beta", 1.0) if stored[1:] else 0.0
    options.pop("beta", None)
    outputs_first = layer.op_type == "Conv" or options.get("transB")
    scaled = weight * (gain.reshape(-1, *[1] * (weight.ndim - 1)) if outputs_first else gain)
    name = f"{norm.output[0]}/folded_bias"
    kind = "Gemm" if layer.op_type == "MatMul" else layer.op_type
    label = layer.name or layer.output[0]
    node = helper.make_node(kind, [layer.input[0], stored[0], name], norm.output, label, **options)
    constants = {stored[0]: scaled, name: (bias - mean) * gain + shift}
    return Edit(
        {network.nodes.index(layer): [node], position: []},
        {key: value.astype(weight.dtype) for key, value in constants.items()},
    )


def _makes_matrix(network: Network, node: onnx.NodeProto) -> bool:
    """Say whether a MatMul's result has two axes, so that batch norm scales its columns."""
    graph = onnx.shape_inference.infer_shapes(network.to_model()).graph
    found = next((value for value in graph.value_info if value.name == node.output[0]), None)
    return found is not None and len(found.type.tensor_type.shape.dim) == 2
