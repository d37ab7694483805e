"""Back-propagate through an ONNX graph, in NumPy, from activations that onnxruntime computed.

The gradients only weight errors, so a rule may be approximate. An operator with no rule hides
everything before it.
"""

from collections.abc import Callable, Collection, Iterator

import numpy as np
import onnx
from onnx import helper

from compress.network import Network, Part, Tensors, attributes
from compress.patches import Window
from compress.prepare import opset
from ml.graph.describe import node_reads

Rule = Callable[["Step", int], np.ndarray]

_ELEMENTWISE = {
    *("Abs", "Celu", "Clip", "Cos", "Elu", "Erf", "Exp", "FastGelu", "Gelu", "HardSigmoid"),
    *("HardSwish", "LeakyRelu", "Mish", "Neg", "PRelu", "QuickGelu", "Selu", "Sigmoid", "Sin"),
    *("Softplus", "Softsign", "Swish", "Tanh", "BatchNormalization"),
}
_MOVES = {"Slice", "Gather", "Pad", "Expand", "Tile", "DepthToSpace", "SpaceToDepth", "Resize"}
_RESHAPES = ("Identity", "Dropout", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_FLAT = {  # their outputs do not move when their inputs move a little
    *("Shape", "Size", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN"),
    *("IsInf", "ArgMax", "ArgMin", "Sign", "Floor", "Ceil", "Round"),
}


class Step:
    """One node: its inputs `x`, its first output `y`, and the gradient `g` of that output."""

    def __init__(self, owner: "Backward", node: onnx.NodeProto, values: Tensors, slopes: Tensors):
        self.owner, self.node, self.options = owner, node, attributes(node)
        self.x = [owner.value(name, values) for name in node.input if name]
        self.y = owner.value(node.output[0], values)
        self.all = [
            slopes.pop(name) if name in slopes else np.zeros_like(values[name], np.float32)
            for name in node.output[: None if node.op_type == "Split" else 1]
        ]
        self.g, self._values = self.all[0], values

    def again(self, first: np.ndarray) -> np.ndarray:
        """Run the node with another first input."""
        others = {name: self.owner.value(name, self._values) for name in self.node.input if name}
        part = self.owner.alone(self.node)
        return part({**others, self.node.input[0]: first})[self.node.output[0]]

    def axes(self) -> tuple[int, ...]:
        if self.node.op_type.startswith("Global"):
            return tuple(range(2, self.x[0].ndim))
        given = self.x[1].tolist() if self.x[1:] else self.options.get("axes")
        return tuple(axis % self.x[0].ndim for axis in given or range(self.x[0].ndim))


def _unbroadcast(slope: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if slope.shape == shape:
        return slope
    slope = slope.sum(axis=tuple(range(slope.ndim - len(shape))))
    return slope.sum(axis=tuple(a for a, size in enumerate(shape) if size == 1), keepdims=True)


def _elementwise(s: Step, _: int) -> np.ndarray:
    step = np.float32(0.01)
    return s.g * (s.again(s.x[0] + step) - s.again(s.x[0] - step)) / (2 * step)


def _moved(s: Step, _: int) -> np.ndarray:
    """The node only copies values, so running it on their indices shows where each went."""
    size = s.x[0].size
    went = s.again(np.arange(1, size + 1, dtype=np.float32).reshape(s.x[0].shape))
    index = np.clip(went.ravel(), 0, size).astype(np.int64)
    return np.bincount(index, s.g.ravel(), size + 1)[1:].reshape(s.x[0].shape).astype(np.float32)


def _folded(s: Step, window: Window, slopes: Iterator[np.ndarray]) -> np.ndarray:
    """Add up the gradient that each tap of a window sends to the input. Channels come last."""
    rows, channels, *sizes = s.x[0].shape
    padded = [size + sum(pad) for size, pad in zip(sizes, window.pads, strict=True)]
    total = np.zeros((rows, *padded, channels), np.float32)
    for tap, slope in zip(window.taps(), slopes, strict=True):
        total[:, *tap] += slope
    inside = (slice(pad[0], pad[0] + size) for size, pad in zip(sizes, window.pads, strict=True))
    return np.ascontiguousarray(np.moveaxis(total[:, *inside], -1, 1))


def _conv(s: Step, _: int) -> np.ndarray:
    weight, groups = s.x[1], s.options.get("group", 1)
    window = Window.of(s.node, weight.shape[2:], s.x[0].shape[2:])
    taps = np.moveaxis(weight.reshape(groups, len(weight) // groups, weight.shape[1], -1), -1, 0)
    slope = np.ascontiguousarray(np.moveaxis(s.g, 1, -1))
    if taps.shape[2:] == (1, 1):
        return _folded(s, window, (slope * tap.ravel() for tap in taps))
    grouped = slope.reshape(-1, groups, taps.shape[2]).swapaxes(0, 1)
    sent = ((grouped @ np.ascontiguousarray(tap)).swapaxes(0, 1) for tap in taps)
    return _folded(s, window, (part.reshape(*slope.shape[:-1], -1) for part in sent))


def _pool(s: Step, _: int) -> np.ndarray:
    window = Window.of(s.node, s.options["kernel_shape"], s.x[0].shape[2:])
    x, y, slope = (np.moveaxis(array, 1, -1) for array in (s.x[0], s.y, s.g))
    window = Window(window.kernel, window.strides, window.dilations, window.pads, y.shape[1:-1])
    taps = window.taps()
    if s.node.op_type == "AveragePool":
        return _folded(s, window, iter([slope / len(taps)] * len(taps)))
    x = np.pad(x, [(0, 0), *window.pads, (0, 0)], constant_values=-np.inf)
    return _folded(s, window, (slope * (x[:, *tap] == y) for tap in taps))


def _reduce(s: Step, _: int) -> np.ndarray:
    x, axes = s.x[0], s.axes()
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    slope, y = s.g.reshape(kept), s.y.reshape(kept)
    if "Max" in s.node.op_type:
        return slope * (x == y)
    if s.node.op_type == "ReduceL2":
        return slope * x / (y + 1e-20)
    return np.broadcast_to(
        slope * (1 if s.node.op_type == "ReduceSum" else y.size / x.size), x.shape
    )


def _matmul(s: Step, index: int) -> np.ndarray:
    a, b = np.atleast_2d(s.x[0]), s.x[1].reshape(-1, 1) if s.x[1].ndim == 1 else s.x[1]
    slope = s.g.reshape(*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if index == 0 and b.ndim == 2:
        return (slope.reshape(-1, b.shape[1]) @ b.T).reshape(s.x[0].shape)
    return a.mT @ slope if index else slope @ b.mT


def _gemm(s: Step, index: int) -> np.ndarray:
    if index == 2:
        return s.g * s.options.get("beta", 1.0)
    flips = [s.options.get("transA"), s.options.get("transB")]
    a, b = (x.T if flip else x for x, flip in zip(s.x, flips, strict=False))
    slope = (a.T @ s.g if index else s.g @ b.T) * s.options.get("alpha", 1.0)
    return slope.T if flips[index] else slope


def _softmax(s: Step, _: int) -> np.ndarray:
    axis = s.options.get("axis", -1 if s.owner.opset >= 13 else 1) % s.y.ndim
    axes = (axis,) if s.owner.opset >= 13 else tuple(range(axis, s.y.ndim))
    if s.node.op_type == "LogSoftmax":
        return s.g - np.exp(s.y) * s.g.sum(axis=axes, keepdims=True)
    return s.y * (s.g - (s.g * s.y).sum(axis=axes, keepdims=True))


def _normalise(s: Step, _: int) -> np.ndarray:
    x, gain, first = s.x[0], s.x[1], s.options.get("axis", -1) % s.x[0].ndim
    if s.node.op_type == "InstanceNormalization":
        first, gain = 2, gain.reshape(-1, *[1] * (x.ndim - 2))

    def mean(array: np.ndarray) -> np.ndarray:
        return array.mean(axis=tuple(range(first, x.ndim)), keepdims=True)

    slope = s.g * gain
    if s.node.op_type != "RMSNormalization":
        x, slope = x - mean(x), slope - mean(slope)
    variance = mean(x * x) + s.options.get("epsilon", 1e-5)
    return (slope - x * mean(slope * x) / variance) / np.sqrt(variance)


def _concat(s: Step, index: int) -> np.ndarray:
    axis = s.options["axis"]
    return np.split(s.g, np.cumsum([x.shape[axis] for x in s.x]), axis)[index]


def _transpose(s: Step, _: int) -> np.ndarray:
    return s.g.transpose(np.argsort(s.options["perm"]) if "perm" in s.options else None)


_FIRST_INPUT: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_MOVES, _moved),
    **dict.fromkeys(_RESHAPES, lambda s, _: s.g.reshape(s.x[0].shape)),
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _reduce),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"), _reduce),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(
        ("LayerNormalization", "RMSNormalization", "InstanceNormalization"), _normalise
    ),
    "Conv": _conv,
    "Transpose": _transpose,
    "Relu": lambda s, _: s.g * (s.y > 0),
    "Sqrt": lambda s, _: s.g / (2 * s.y + 1e-20),
    "Log": lambda s, _: s.g / s.x[0],
    "Reciprocal": lambda s, _: -s.g * s.y**2,
    "Pow": lambda s, _: s.g * s.x[1] * s.x[0] ** (s.x[1] - 1).astype(np.float32),
    "Split": lambda s, _: np.concatenate(s.all, s.options.get("axis", 0)),
}
_ANY_INPUT: dict[str, Rule] = {
    **dict.fromkeys(("Add", "Sum"), lambda s, _: s.g),
    **dict.fromkeys(("Max", "Min"), lambda s, i: s.g * (s.x[i] == s.y)),
    "Sub": lambda s, i: -s.g if i else s.g,
    "Mul": lambda s, i: s.g * s.x[1 - i],
    "Div": lambda s, i: (-s.g * s.y if i else s.g) / s.x[1],
    "Where": lambda s, i: s.g * (s.x[0] == (i == 1)),
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Concat": _concat,
}
_ALL_RULES = {**_FIRST_INPUT, **_ANY_INPUT}


class Backward:
    """Gives the gradients of `wanted` tensors from those of the `ends`."""

    def __init__(self, network: Network, wanted: Collection[str], ends: Collection[str]) -> None:
        self._network, self.opset = network, opset(network.shell)
        self._carrying, self._nodes = set(wanted), []
        for node in network.between((), ends):
            if node.op_type not in _FLAT and not self._carrying.isdisjoint(node_reads(node)):
                self._carrying.update(node.output)
                self._nodes.append(node)
        blocked = [node for node in self._nodes if not self._has_rule(node)]
        behind = [name for node in blocked for name in node_reads(node)]
        hidden = {name for node in network.between((), behind) for name in node.output}
        self._nodes = [node for node in self._nodes if hidden.isdisjoint(node.output)]
        self._nodes = [node for node in self._nodes if self._has_rule(node)]
        self.wanted = set(wanted) - hidden
        touched = [name for node in self._nodes for name in (*node.input, *node.output) if name]
        self.needs = [name for name in (*touched, *ends) if name not in network.constants]
        self._constants: Tensors = {}
        self._parts: dict[str, Part] = {}

    def _has_rule(self, node: onnx.NodeProto) -> bool:
        alone = self._carrying.isdisjoint(node.input[1:])
        return node.op_type in _ANY_INPUT or (node.op_type in _FIRST_INPUT and alone)

    def value(self, name: str, values: Tensors) -> np.ndarray:
        if name not in values and name not in self._constants:
            self._constants[name] = self._network.array(name)
        array = values[name] if name in values else self._constants[name]
        return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array

    def alone(self, node: onnx.NodeProto) -> Part:
        if node.output[0] not in self._parts:
            nearest = {"mode": "nearest"} if node.op_type == "Resize" else {}
            options = {**attributes(node), **nearest}
            options.pop("antialias", None)
            copy = helper.make_node(
                node.op_type, node.input, node.output, domain=node.domain, **options
            )
            network = Network(self._network.shell, ([copy],), {})
            self._parts[node.output[0]] = Part(network, node.output[:1])
        return self._parts[node.output[0]]

    def __call__(self, values: Tensors, slopes: Tensors) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each wanted tensor that has a gradient, with it. `values` holds all of `needs`."""
        slopes = dict(slopes)
        for node in reversed(self._nodes):
            if slopes.keys().isdisjoint(node.output):
                continue
            yield from ((n, slopes[n]) for n in node.output if n in self.wanted and n in slopes)
            step = Step(self, node, values, slopes)
            for index, name in enumerate(node.input):
                if name in self._carrying and values[name].dtype.kind == "f":
                    slope = _ALL_RULES[node.op_type](step, index).astype(np.float32, copy=False)
                    slope = _unbroadcast(slope, values[name].shape)
                    slopes[name] = slopes[name] + slope if name in slopes else slope
        yield from ((name, slope) for name, slope in slopes.items() if name in self.wanted)
