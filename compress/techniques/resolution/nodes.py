"""Write the nodes that shrink the picture, and correct the sizes that later nodes state.

The new nodes leave a picture as it is if it has the smaller size already. That lets `predict`
decode a photo straight to that size, and `ml.hub.shrinking` defines the note that tells it so.
"""

import functools

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.editor import NetworkEditor
from ndspark.compress.techniques.resolution.maps import is_global_window
from ndspark.compress.techniques.resolution.sizes import Size
from ndspark.compress.techniques.resolution.trunk import Trunk, varies
from ndspark.ml.graph.image import PILLOW_CUBIC_COEFFICIENT
from ndspark.ml.hub.shrinking import Shrinking

_SIDES = [2, 3]  # the axes of the height and the width


def shrink_picture(trunk: Trunk, size: Size, crop: Size, editor: NetworkEditor) -> None:
    """Make the network work on the centre `crop` of its picture, resized to `size`."""
    _restate_sizes(trunk, size, editor)
    old_nodes = set(editor.model.graph)
    editor.insert_after(trunk.picture.name, functools.partial(_shrunk, trunk, size, crop, editor))
    for node in set(editor.model.graph) - old_nodes:
        node.doc_string = Shrinking(trunk.size, crop, size).note


def _shrunk(trunk: Trunk, size: Size, crop: Size, editor: NetworkEditor, picture: str) -> str:
    """Add the nodes, which work on float32 with the channels first, and return their result."""
    order = list(trunk.picture.order)
    is_transposed, is_cast = order != sorted(order), trunk.dtype != np.float32
    if is_transposed:
        picture = editor.add_node("Transpose", [picture], "picture/channels_first", perm=order)
    if is_cast:
        picture = editor.add_node("Cast", [picture], "picture/float32", to=ir.DataType.FLOAT)
    if crop != trunk.size:
        # A start that counts from the far end, like an end, is clipped for a smaller picture.
        ends = np.add(trunk.size, crop) // 2
        bounds = [editor.add_integers(values) for values in (-ends, ends, _SIDES)]
        picture = editor.add_node("Slice", [picture, *bounds], "picture/cropped")
    sides = (
        _free_sides(trunk, size, editor, picture) if trunk.is_free else editor.add_integers(size)
    )
    picture = editor.add_node(
        "Resize",
        [picture, None, None, sides],
        "picture/resized",
        axes=_SIDES,
        mode="cubic",
        antialias=1,
        exclude_outside=1,
        cubic_coeff_a=PILLOW_CUBIC_COEFFICIENT,
    )
    if is_cast:
        own_type = ir.DataType.from_numpy(trunk.dtype)
        picture = editor.add_node("Cast", [picture], "picture/own_type", to=own_type)
    if is_transposed:
        own_order = np.argsort(order).tolist()
        picture = editor.add_node("Transpose", [picture], "picture/own_order", perm=own_order)
    return picture


def _free_sides(trunk: Trunk, size: Size, editor: NetworkEditor, picture: str) -> str:
    """Compute the new height and width of a picture of any size, in multiples of the step.

    It shrinks by the same factor as a typical one, but its shorter side never falls below that
    one's new length.
    """

    def add(op_type: str, *inputs: str | float, **attributes: int) -> str:
        names = [
            one if isinstance(one, str) else editor.add_constant("picture/number", np.float32(one))
            for one in inputs
        ]
        return editor.add_node(op_type, names, f"picture/{op_type}", **attributes)  # type: ignore[arg-type]

    sides = add("Cast", add("Shape", picture, start=2), to=ir.DataType.FLOAT)
    least_factor = add("Div", min(size), add("ReduceMin", sides))
    factor = add("Max", least_factor, min(size) / min(trunk.size))
    steps = add("Round", add("Div", add("Mul", sides, factor), trunk.step))
    return add("Cast", add("Min", add("Mul", steps, trunk.step), sides), to=ir.DataType.INT64)


def _restate_sizes(trunk: Trunk, size: Size, editor: NetworkEditor) -> None:
    """Rewrite the pools and the reshapes that hold a map's height and width as constants."""
    if varies(trunk.picture.name, trunk.probes):
        return
    maps = trunk.maps[size].lengths
    for node in editor.network.nodes:
        if not node.input or node.input[0] not in maps:
            continue
        result = node.output[0]
        if is_global_window(node, trunk.probes[0][node.input[0]]):
            editor.replace_operation(result, f"Global{node.op_type}", node.input)
        elif node.op_type == "Reshape" and result in maps:
            lengths = zip(*(probe[result] for probe in trunk.probes), strict=True)
            shape = [
                maps[result].get(axis, seen[0] if len(set(seen)) == 1 else -1)
                for axis, seen in enumerate(lengths)
            ]
            editor.move_before(result)
            editor.set_input(result, 1, editor.add_integers(shape))
