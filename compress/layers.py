"""Find a network's layers, say which can be factorised, and read their weights in one layout.

Every weight is read as `(groups, outputs, taps, inputs)`. A matrix has one group and one tap. An
embedding table is a matrix whose inputs are its one-hot rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import TensorProto

from compress.network import Network, attributes
from ml.graph.describe import subgraphs

MIN_CHANNELS = 8
MAX_WIDTH = 5000  # the widest covariance that is accumulated: 100 MB
RECURRENT = ("LSTM", "GRU", "RNN")

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_KINDS = {"Conv": "conv", "Gemm": "matrix", "MatMul": "matrix", "Gather": "table"}
_NO_METHOD = {
    *("ConvTranspose", "DeformConv", "Einsum", *RECURRENT, "Attention", "FusedConv", "FusedMatMul"),
    *("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul", "MatMulNBits", "FusedGemm"),
}


@dataclass(frozen=True)
class Use:
    """A node that applies a layer's weight. `flipped` means that it applies the transpose."""

    position: int
    source: str
    result: str
    flipped: bool = False
    lookup: bool = False  # a Gather, which multiplies nothing


@dataclass(frozen=True)
class Layer:
    """One weight and the nodes that use it. `inputs` and `outputs` count channels in a group."""

    name: str
    op: str
    uses: tuple[Use, ...]
    weight: str = ""
    reason: str | None = None  # why it cannot be factorised
    kind: str = "matrix"
    groups: int = 1
    outputs: int = 0
    inputs: int = 0
    kernel: tuple[int, ...] = ()
    transposed: bool = False  # a matrix stored as (inputs, outputs)
    bias: str | None = None  # a constant, added to each output, that only this layer reads
    target: str | None = None  # the tensor whose error the layer should cancel
    stored: int = 0

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def width(self) -> int:
        """The length of a patch: all the inputs that one output is computed from."""
        return self.taps * self.inputs

    @property
    def wide(self) -> bool:
        """Whether statistics are taken of the layer's outputs, as its patches are too long."""
        return self.kind != "table" and self.width > MAX_WIDTH

    @property
    def position(self) -> int:
        return self.uses[0].position

    def read(self, network: Network) -> np.ndarray:
        weight = network.array(self.weight).astype(np.float32)
        weight = weight.T if self.transposed else weight
        shaped = weight.reshape(self.groups, self.outputs, self.inputs, self.taps)
        return np.ascontiguousarray(shaped.swapaxes(2, 3))

    def stored_as(self, weight: np.ndarray, network: Network) -> np.ndarray:
        """Undo `read`."""
        old = network.array(self.weight)
        weight = weight.swapaxes(2, 3).reshape(self.groups * self.outputs, -1)
        return (weight.T if self.transposed else weight).reshape(old.shape).astype(old.dtype)


def find_layers(network: Network) -> list[Layer]:
    """Return the layers in running order. A weight that several nodes share is one layer."""
    by_weight: dict[str, list[Layer]] = {}
    for position, node in enumerate(network.nodes):
        for layer in _layers_at(network, position, node):
            by_weight.setdefault(layer.weight or f"{position}/{layer.name}", []).append(layer)
    layers, taken = [], set()
    for first, *others in by_weight.values():
        layer = first if first.reason else _joined(network, first, others)
        name = layer.name if layer.name not in taken else f"{layer.name}#{layer.position}"
        taken.add(name)
        layers.append(replace(layer, name=name))
    return layers


def _layers_at(network: Network, position: int, node: onnx.NodeProto) -> Iterator[Layer]:
    name, op = next(filter(None, [node.name, *node.output])), node.op_type
    for inner in (inner for body in subgraphs(node) for inner in body.node):
        if inner.op_type in ("Conv", "Gemm", "MatMul"):
            reason, uses = f"it is inside the body of {op}", (Use(position, "", ""),)
            yield Layer(inner.name or inner.output[0], inner.op_type, uses, reason=reason)
    known = op in _KINDS and node.domain in ("", "ai.onnx")
    if (not known and op not in _NO_METHOD) or len(node.input) < 2:
        return
    weight, source = node.input[:2] if op == "Gather" else (node.input[1], node.input[0])
    layer = Layer(name, op, (Use(position, source, node.output[0], lookup=op == "Gather"),))
    sizes = [math.prod(network.constants[n].dims) for n in node.input if n in network.constants]
    options, maker = attributes(node), network.producers.get(weight)
    transposed = op != "Conv" and not options.get("transB")
    if maker and maker.op_type == "Transpose" and attributes(maker).get("perm", [1, 0]) == [1, 0]:
        weight, transposed = maker.input[0], not transposed
    tensor = network.constants.get(weight)
    if op == "Gather" and (
        tensor is None or len(tensor.dims) != 2 or options.get("axis") or source not in network.born
    ):
        return
    if not known:
        if max(sizes, default=0) > 1:
            stored = sum(sizes[:2]) if op in RECURRENT else max(sizes)
            yield replace(layer, stored=stored, reason=f"there is no factorisation for {op}")
    elif tensor is None or source not in network.born:
        if op == "Conv" or weight not in network.born or source not in network.born:
            where = "is computed or quantised" if source in network.born else "is its first operand"
            yield replace(layer, stored=max(sizes, default=0), reason=f"its weight {where}")
    else:
        layer = replace(layer, weight=weight, kind=_KINDS[op], transposed=transposed)
        yield _shaped(network, layer, options.get("group", 1))


def _shaped(network: Network, layer: Layer, groups: int) -> Layer:
    tensor = network.constants[layer.weight]
    layer = replace(layer, stored=math.prod(tensor.dims))
    if tensor.data_type not in _FLOATS:
        dtype = TensorProto.DataType.Name(tensor.data_type).lower()
        return replace(layer, reason=f"its weight is {dtype}")
    if layer.kind != "conv" and len(tensor.dims) != 2:
        return replace(layer, reason=f"its weight has {len(tensor.dims)} axes, not two")
    outputs, inputs, *kernel = tensor.dims[::-1] if layer.transposed else tensor.dims
    outputs //= groups
    layer = replace(layer, groups=groups, outputs=outputs, inputs=inputs, kernel=tuple(kernel))
    if min(inputs, outputs) < MIN_CHANNELS:
        each = " in each group" if groups > 1 else ""
        found = f"{inputs} in, {outputs} out"
        return replace(layer, reason=f"it has fewer than {MIN_CHANNELS} channels{each} ({found})")
    if layer.wide and outputs > MAX_WIDTH:
        return replace(layer, reason=f"both its sides are wider than {MAX_WIDTH}")
    if not np.isfinite(network.array(layer.weight)).all():
        return replace(layer, reason="its weight holds NaN or infinity")
    return layer


def _joined(network: Network, first: Layer, others: list[Layer]) -> Layer:
    """Make one layer of all uses of a weight, provided that nothing else reads the weight."""
    uses = [*first.uses]
    uses += [replace(o.uses[0], flipped=o.transposed != first.transposed) for o in others]
    readers = set(network.readers[first.weight])
    for position in readers & set(range(len(network.slots))):
        if (node := network.nodes[position]).op_type == "Transpose":
            readers = readers - {position} | set(network.readers[node.output[0]])
    if readers != {use.position for use in uses} or any(o.groups != first.groups for o in others):
        return replace(first, reason="its weight is also read by another kind of node")
    return replace(first, uses=tuple(uses)) if others else _with_target(network, first)


def _with_target(network: Network, layer: Layer) -> Layer:
    """Find the layer's bias, and follow its result through that and a residual sum."""
    node, target = network.nodes[layer.position], layer.uses[0].result
    options = attributes(node)
    if layer.kind == "table" or options.get("alpha", 1.0) != 1.0:
        return layer
    bias = node.input[2] if len(node.input) > 2 and options.get("beta", 1.0) == 1.0 else None
    while len(readers := network.readers[target]) == 1 and readers[0] < len(network.slots):
        after = network.nodes[readers[0]]
        other = next((name for name in after.input if name != target), "")
        if after.op_type != "Add" or network.born.get(other, -1) > layer.position:
            break
        if bias is None and _is_bias(network, layer, other, own=False):
            bias = other
        target = after.output[0]
    own = bias in node.input
    return replace(layer, target=target, bias=bias if _is_bias(network, layer, bias, own) else None)


def _is_bias(network: Network, layer: Layer, name: str | None, own: bool) -> bool:
    if name is None or name not in network.constants or len(network.readers[name]) > 1:
        return False
    dims, channels = list(network.constants[name].dims), layer.groups * layer.outputs
    ending = [channels] + [1] * (0 if own else len(layer.kernel))
    return dims[-len(ending) :] == ending and math.prod(dims) == channels
