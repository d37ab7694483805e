"""Undo the NCHWc layout in which onnxruntime saves convolutions at its highest optimisation level.

There, channels are padded to a multiple of the CPU's vector width, and each such *block* of them is
stored innermost, in activations and in weights. The rewritten network keeps the padding channels.
"""

import numpy as np
import onnx

from ndspark.compress.graph import unfusing
from ndspark.compress.graph.editor import NetworkEditor
from ndspark.compress.graph.network import Network, NetworkNode
from ndspark.ml.graph.running import runtime
from ndspark.spark_ext.errors import UserError

_DOMAIN = "com.microsoft.nchwc"
_LEAST_OPSET = 11  # Pad, Slice and Resize then take their arguments as inputs.
_PROBE = f"""<ir_version: 7, opset_import: ["": 13, "{_DOMAIN}": 1]>
    probe (float[1, 64, 1, 2] x) => (float[1, 64, 1, 2] y) {{ y = {_DOMAIN}.ReorderInput(x) }}"""


def least_opset(model: onnx.ModelProto) -> int:
    """Return the oldest opset in which `unblock` can rewrite a model."""
    return _LEAST_OPSET if any(node.domain == _DOMAIN for node in model.graph.node) else 0


def unblock(network: Network) -> Network:
    """Return an equivalent network in ONNX's own layout."""
    if not any(node.domain == _DOMAIN for node in network.nodes):
        return network
    editor = NetworkEditor(network)
    block = _block_size()
    entering = [node.input[0] for node in network.nodes if node.op_type == "ReorderInput"]
    shapes = unfusing.inferred_shapes(network, entering)
    blocked: set[str] = set()
    for node in network.nodes:
        reads_blocks = bool(node.input) and node.input[0] in blocked
        if node.domain != _DOMAIN and not reads_blocks:
            continue
        if node.op_type != "ReorderOutput":
            blocked.add(node.output[0])
        editor.move_before(node.output[0])
        if node.op_type == "Reshape":  # It only showed the blocks to an operator that broadcasts.
            result = node.input[0]
        elif node.domain != _DOMAIN:  # Elementwise operators and Concat work in either layout.
            continue
        elif node.op_type == "Conv":
            _restore_weight(editor, node, block, reads_blocks=reads_blocks)
            result = unfusing.add_convolution(editor, node, shapes)
        else:
            result = _add_standard_form(editor, node, shapes, block)
        if result == node.input[0] and node.output[0] in network.outputs:
            result = editor.add_node("Identity", [result])
        if result == node.input[0]:
            editor.bypass(node.output[0])
        else:
            editor.replace_value(node.output[0], result)
    return editor.to_network()


def _block_size() -> int:
    """Ask onnxruntime for this CPU's. The file does not say, and is only right where they agree."""
    session = runtime.make_session(onnx.parser.parse_model(_PROBE), threads=1)
    pixels = np.broadcast_to(np.array([0, 1], np.float32), (1, 64, 1, 2))
    (reordered,) = session.run(None, {"x": np.ascontiguousarray(pixels)})
    return int(np.argmax(reordered))  # All of a block's first pixels come before its second ones.


def _restore_weight(
    editor: NetworkEditor, conv: NetworkNode, block: int, *, reads_blocks: bool
) -> None:
    """Store a weight as `(outputs, inputs, height, width)` again."""
    weight = editor.network.array(conv.input[1])
    outputs, inputs, *kernel = weight.shape
    input_block = block if reads_blocks and inputs > 1 else 1
    stored = weight.reshape(outputs // block, inputs // input_block, *kernel, input_block, block)
    editor.set_constant(conv.input[1], stored.transpose(0, 5, 1, 4, 2, 3).reshape(weight.shape))


def _add_standard_form(
    editor: NetworkEditor, node: NetworkNode, shapes: unfusing.Shapes, block: int
) -> str:
    """Add what stands for a node other than a convolution. Return its input if that needs none."""
    source, attributes = node.input[0], node.attributes
    if node.op_type == "ReorderInput":
        channel_axis = -1 if attributes.get("channels_last") else 1
        padding = -_channels(shapes, source, channel_axis) % block
        if channel_axis == -1:
            source = editor.add_node("Transpose", [source], perm=[0, 3, 1, 2])
        if padding:
            pads = editor.add_integers([0, 0, 0, 0, 0, padding, 0, 0])
            source = editor.add_node("Pad", [source, pads])
        return source
    if node.op_type == "ReorderOutput":
        if attributes["channels"] % block:
            bounds = [editor.add_integers([value]) for value in (0, attributes["channels"], 1)]
            source = editor.add_node("Slice", [source, *bounds])
        if attributes.get("channels_last"):
            source = editor.add_node("Transpose", [source], perm=[0, 2, 3, 1])
        return source
    if node.op_type == "Upsample":
        no_region = editor.add_constant("roi", np.zeros(0, np.float32))
        scales = editor.add_constant("scales", np.array(attributes["scales"], np.float32))
        return editor.add_node(
            "Resize",
            [source, no_region, scales],
            mode=attributes.get("mode", "nearest"),
            coordinate_transformation_mode=attributes.get(
                "coordinate_transformation_mode", "asymmetric"
            ),
            nearest_mode="floor",
        )
    return editor.add_node(node.op_type, [source], **attributes)  # It is a pooling.


def _channels(shapes: unfusing.Shapes, tensor: str, axis: int) -> int:
    if not shapes.get(tensor) or not shapes[tensor][axis]:
        raise UserError(
            "the model was saved in onnxruntime's NCHWc layout, without the number of channels of "
            f"{tensor!r}. Compress the model that it was optimised from."
        )
    return shapes[tensor][axis]
