"""Get onnxruntime's nonstandard operators past ONNX's checker and version converter.

onnxruntime's optimiser writes some operators into ONNX's own domain, although the model's opset
does not define them. ONNX's tools refuse such nodes, but skip the nodes of any other domain. So
`hide` moves them to a private domain while those tools run, and `restore` moves them back.
"""

import onnx
from onnx import defs

from ndspark.ml.graph.editing.traversal import declared_opset, model_nodes

# The list is that of onnxruntime 1.32. The first three became standard in opsets 17, 9 and 10.
OPERATORS = frozenset(
    {
        "LayerNormalization",
        "MeanVarianceNormalization",
        "ThresholdedRelu",
        "SimplifiedLayerNormalization",
        "MemcpyFromHost",
        "MemcpyToHost",
        "DisentangledAttention_TRT",
        "EfficientNMS_TRT",
        "MultilevelCropAndResize_TRT",
        "PyramidROIAlign_TRT",
    }
)
_PRIVATE_DOMAIN = "ndspark.onnxruntime"


def hide(model: onnx.ModelProto) -> None:
    """Move the nodes that the model's opset does not define to the private domain, in place."""
    version = declared_opset(model)
    undefined = {name for name in OPERATORS if not defs.has(name, version, "")}
    nodes = [node for node in model_nodes(model) if not node.domain and node.op_type in undefined]
    if not nodes:
        return
    for node in nodes:
        node.domain = _PRIVATE_DOMAIN
    for owner in (model, *model.functions):
        owner.opset_import.add(domain=_PRIVATE_DOMAIN, version=1)


def restore(model: onnx.ModelProto) -> None:
    """Undo `hide`, in place."""
    for node in model_nodes(model):
        if node.domain == _PRIVATE_DOMAIN:
            node.domain = ""
    for owner in (model, *model.functions):
        for opset in list(owner.opset_import):
            if opset.domain == _PRIVATE_DOMAIN:
                owner.opset_import.remove(opset)
