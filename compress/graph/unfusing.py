"""Write the fused operators that onnxruntime's optimiser saves as the standard ones they stand for.

No technique knows the fused ones. Nothing is lost, since onnxruntime fuses them again on loading.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from ndspark.compress.graph.editor import NetworkEditor
from ndspark.compress.graph.network import Network, NetworkNode
from ndspark.ml.graph.running import runtime

# The sizes of tensors, with 0 for one that is not fixed. A tensor of unknown rank has none.
Shapes = Mapping[str, list[int]]

# The standard activations that a fused layer may name, each with the attributes that it takes.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
_CLIP_TAKES_INPUTS_SINCE = 11
_HARD_SWISH_SINCE = 14
_LAYER_NORM_SINCE = 17


def unfuse(network: Network) -> Network:
    """Return an equivalent network. A node that has no standard form stays as it is."""
    fused = [node for node in network.nodes if node.domain == "com.microsoft"]
    fused = [node for node in fused if node.op_type in _REWRITES and _has_standard_activation(node)]
    if not fused:
        return network
    editor = NetworkEditor(network)
    shapes = inferred_shapes(
        network, [name for node in fused for name in node.input if "MatMul" in node.op_type]
    )
    for node in fused:
        editor.move_before(node.output[0])
        if result := _REWRITES[node.op_type](editor, node, shapes):
            editor.replace_value(node.output[0], result)
    return editor.to_network()


def inferred_shapes(network: Network, names: Collection[str]) -> Shapes:
    """Ask onnxruntime for these tensors' shapes, since ONNX cannot infer through its operators."""
    shapes = {
        name: list(network.constants[name].shape) for name in names if name in network.constants
    }
    if unknown := set(names) - set(shapes):
        model = network.to_linked_model().model
        for name in sorted(unknown.difference(network.outputs)):
            model.graph.output.add(name=name)
        for port in runtime.make_session(model, threads=1).get_outputs():
            shapes[port.name] = [size if isinstance(size, int) else 0 for size in port.shape]
    return shapes


def _has_standard_activation(node: NetworkNode) -> bool:
    """Say whether a node applies no activation, or one that ONNX has an operator for."""
    return node.attributes.get("activation", "Relu") in _ACTIVATIONS


def add_convolution(editor: NetworkEditor, node: NetworkNode, _: Shapes) -> str:
    """Add a fused convolution's Conv, its residual sum if it has one, and its activation."""
    result = _add_layer(editor, node, "Conv")
    if any(node.input[3:]):
        result = editor.add_node("Add", [result, node.input[3]])
    names = _ACTIVATIONS.get(node.attributes.get("activation", ""), ())
    values = node.attributes.get("activation_params", ())
    return _add_activation(editor, node, result, dict(zip(names, values, strict=False)))


def _add_gemm(editor: NetworkEditor, node: NetworkNode, _: Shapes) -> str:
    given = {
        name.removeprefix("activation_"): value
        for name, value in node.attributes.items()
        if name.startswith("activation_")
    }
    return _add_activation(editor, node, _add_layer(editor, node, "Gemm"), given)


def _add_layer(editor: NetworkEditor, node: NetworkNode, op_type: str) -> str:
    own = {name: value for name, value in node.attributes.items() if "activation" not in name}
    inputs = [name for name in node.input[:3] if name]
    return editor.add_node(op_type, inputs, f"{node.output[0]}/layer", node_name=node.name, **own)


def _add_activation(
    editor: NetworkEditor, node: NetworkNode, source: str, attributes: Mapping[str, Any]
) -> str:
    activation = node.attributes.get("activation")
    if activation is None:
        return source
    if activation == "Clip" and editor.opset >= _CLIP_TAKES_INPUTS_SINCE:
        limits = [_add_scalar(editor, attributes[end], node.input[1]) for end in ("min", "max")]
        return editor.add_node("Clip", [source, *limits])
    if activation == "HardSwish" and editor.opset < _HARD_SWISH_SINCE:
        gate = editor.add_node("HardSigmoid", [source], alpha=1 / 6)
        return editor.add_node("Mul", [source, gate])
    return editor.add_node(activation, [source], **attributes)


def _add_scalar(editor: NetworkEditor, value: float, like: str) -> str:
    """Add a constant of the type of the tensor `like`. Fused kernels default to float32."""
    dtype = editor.value(like).dtype
    return editor.add_constant("scalar", np.array(value, dtype.numpy() if dtype else np.float32))


def _add_matmul(editor: NetworkEditor, node: NetworkNode, shapes: Shapes) -> str | None:
    """Add a product, with its transposes and its factor. A transpose needs the number of axes."""
    operands = []
    for name, side in zip(node.input, "AB", strict=True):
        axes = list(range(len(shapes[name])))
        order = axes
        moves_batch, swaps = (
            node.attributes.get(f"{flag}{side}") for flag in ("transBatch", "trans")
        )
        if (moves_batch or swaps) and not axes:
            return None
        if moves_batch:  # The first axis moves behind the other leading ones.
            order = [*order[1:-1], order[0], order[-1]]
        if swaps:
            order = [*order[:-2], *order[-2:][::-1]]
        operands.append(name if order == axes else editor.add_node("Transpose", [name], perm=order))
    result = editor.add_node("MatMul", operands, f"{node.output[0]}/layer", node_name=node.name)
    return _add_scaling(editor, result, node.attributes.get("alpha", 1.0), node.input[1])


def _add_scaling(editor: NetworkEditor, source: str, factor: float, like: str) -> str:
    if factor == 1:
        return source
    return editor.add_node("Mul", [source, _add_scalar(editor, factor, like)])


def _add_quick_gelu(editor: NetworkEditor, node: NetworkNode, _: Shapes) -> str:
    """With a factor of 1, this is SiLU."""
    (source,) = node.input
    scaled = _add_scaling(editor, source, node.attributes.get("alpha", 1.702), source)
    return editor.add_node("Mul", [source, editor.add_node("Sigmoid", [scaled])])


def _add_bias_gelu(editor: NetworkEditor, node: NetworkNode, _: Shapes) -> str:
    return editor.add_node("Gelu", [editor.add_node("Add", node.input)], domain=node.domain)


def _add_skip_layer_norm(editor: NetworkEditor, node: NetworkNode, _: Shapes) -> str | None:
    """Add the bias, the residual sum and the norm. The sum may be a fourth output."""
    if editor.opset < _LAYER_NORM_SINCE or any(node.output[1:3]):
        return None
    total, skip, gain, offset, bias = [*node.input, "", ""][:5]
    for addend in filter(None, (bias, skip)):
        total = editor.add_node("Add", [total, addend])
    epsilon = node.attributes.get("epsilon", 1e-12)
    result = editor.add_node("LayerNormalization", [total, gain, offset], epsilon=epsilon)
    if any(node.output[3:]):
        editor.replace_value(node.output[3], total)
    return result


# Each adds the nodes that stand for one node, and returns their result, or None if it cannot.
_REWRITES: dict[str, Callable[[NetworkEditor, NetworkNode, Shapes], str | None]] = {
    "FusedConv": add_convolution,
    "FusedGemm": _add_gemm,
    "FusedMatMul": _add_matmul,
    "TransposeMatMul": _add_matmul,
    "QuickGelu": _add_quick_gelu,
    "BiasGelu": _add_bias_gelu,
    "SkipLayerNormalization": _add_skip_layer_norm,
}
