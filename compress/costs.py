"""Count a network's multiply-accumulates, on inputs of a stated shape."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from compress import forms
from compress.forms import Choice, Extent
from compress.layers import RECURRENT, Layer
from compress.network import Network, Part, Tensors, attributes
from compress.rows import is_mask
from ml.graph import binding
from ml.graph.binding import Port
from spark_ext.errors import UserError, unknown

Shapes = Mapping[str, int | Sequence[int]] | Sequence[int] | None

_CONVOLUTIONS = ("Conv", "ConvInteger", "FusedConv")
_MATRICES = ("Gemm", "MatMul", "MatMulInteger", "FusedGemm", "FusedMatMul")
_PRODUCTS = (*_CONVOLUTIONS, *_MATRICES, *RECURRENT, "ConvTranspose", "Einsum", "Attention")


def example(
    ports: Sequence[Port], shape: Shapes, row: Tensors | None
) -> tuple[Tensors, int | None]:
    """Return one row for each input, and the batch size if `shape` or the export states one.

    `shape` gives whole shapes by input, or sizes by the name of an axis. It overrides `row`.
    """
    if shape is not None and not isinstance(shape, Mapping):
        if len(ports) != 1:
            raise UserError("the model has several inputs, so give shapes as NAME=SIZE,SIZE,...")
        shape = {ports[0].name: shape}
    given = dict(shape or {})
    axes = [dim for port in ports for dim in port.shape or () if isinstance(dim, str)]
    for name in given.keys() - {*axes, *(port.name for port in ports)}:
        raise unknown("input or axis", name, dict.fromkeys([port.name for port in ports] + axes))
    sizes = {name: np.atleast_1d(value).tolist() for name, value in given.items()}
    if not all(isinstance(size, int) and size > 0 for value in sizes.values() for size in value):
        raise UserError(f"shape is {given}, expected whole sizes of 1 or more.")
    for port in (port for port in ports if port.name in given):
        if not port.takes(sizes[port.name]):
            raise UserError(f"the shape of {port.name!r} is {sizes[port.name]}, expected {port}.")
        named = zip(port.shape or (), sizes[port.name], strict=False)
        sizes.update({dim: [size] for dim, size in named if isinstance(dim, str)})
    feeds, batch = {}, None
    for port in ports:
        seen = (None, *row[port.name].shape[1:]) if row else None
        declared = port.shape if port.shape is not None else seen
        if port.name in given:
            dims = sizes[port.name]
        else:
            dims = [
                sizes.get(dim, [None])[0] if isinstance(dim, str) else dim for dim in declared or ()
            ]
            dims = [dim or other for dim, other in zip(dims, seen or dims, strict=True)]
        if port.dtype is None or None in dims[1:] or (declared is None and not dims):
            return {}, None
        batch = batch or (dims[0] if dims else None)
        if row and seen and tuple(dims[1:]) == seen[1:]:
            feeds[port.name] = row[port.name]
        else:
            feeds[port.name] = _made_up(port, [port.fixed_batch or 1, *dims[1:]] if dims else [])
    return feeds, batch


def _made_up(port: Port, shape: Sequence[int]) -> np.ndarray:
    if port.dtype is not None and port.dtype.kind == "f" and not is_mask(port):
        return np.asarray(np.random.default_rng(0).standard_normal(shape), port.dtype)
    return np.full(shape, "" if port.dtype == object else is_mask(port), port.dtype)


def repeated(feeds: Tensors, ports: Sequence[Port], rows: int) -> Tensors:
    """Repeat a row to fill a batch, unless the export fixed its size."""
    if binding.fixed_batch(ports):
        return feeds
    return {name: np.repeat(a, rows, axis=0) if a.ndim else a for name, a in feeds.items()}


def _macs(node: onnx.NodeProto, shapes: Mapping[str, tuple[int, ...]]) -> int:
    op, options = node.op_type, attributes(node)
    source, weight, *more = (shapes.get(name, ()) for name in node.input[:3])
    results = math.prod(shapes.get(node.output[0], ()))
    if op in _CONVOLUTIONS:
        return results * math.prod(weight[1:])
    if op in _MATRICES:
        return results * source[-2 if options.get("transA") else -1]
    if op in RECURRENT:
        return math.prod(source[:2]) * (math.prod(weight) + math.prod(more[0]))
    if op == "ConvTranspose":
        return math.prod(source) * math.prod(weight[1:])
    if op == "Attention":  # onnxruntime's operator of this name takes other inputs
        return 0 if node.domain else (math.prod(source) + results) * weight[-2]
    sizes: dict[str | int, int] = {}  # of an Einsum's letters, and of the axes of its "..."
    terms = options["equation"].decode().replace(" ", "").partition("->")[0].split(",")
    for term, shape in zip(terms, (source, weight, *more), strict=False):
        before, _, after = term.partition("...")
        axes: list[str | int] = [*before, *range(len(before + after) - len(shape), 0), *after]
        sizes.update({a: max(size, sizes.get(a, 0)) for a, size in zip(axes, shape, strict=True)})
    return math.prod(sizes.values())


@dataclass(frozen=True)
class Costs:
    """`total` and `of` are for one row. `extents` holds each use of each layer."""

    total: int
    rows: int
    extents: Mapping[str, Sequence[Extent]]

    @classmethod
    def measure(cls, network: Network, layers: Sequence[Layer], feeds: Tensors) -> "Costs":
        moving = (n for n in network.nodes if not network.born.keys().isdisjoint(n.output))
        nodes = [node for node in moving if node.op_type in _PRODUCTS and len(node.input) > 1]
        names = [name for node in nodes for name in (*node.input[:3], node.output[0]) if name]
        names += [use.result for layer in layers if not layer.reason for use in layer.uses]
        found = Part(network, [name for name in names if name not in network.constants])(feeds)
        shapes = {name: tuple(tensor.dims) for name, tensor in network.constants.items()}
        shapes.update((name, array.shape) for name, array in found.items())
        total = sum(_macs(node, shapes) for node in nodes)
        extents: dict[str, list[Extent]] = {}
        for layer in (layer for layer in layers if not layer.reason):
            for use in layer.uses:
                result = shapes[use.result]
                before = after = (math.prod(result[:-1]),)
                if layer.kind == "conv":
                    before, after = ((result[0], *s[2:]) for s in (shapes[use.source], result))
                extents.setdefault(layer.name, []).append((before, after))
        rows = binding.fixed_batch(binding.model_inputs(network.shell)) or 1
        return cls(total // rows, rows, extents)

    def of(self, layer: Layer, choice: Choice | None) -> int:
        return -(-forms.macs(layer, choice, self.extents[layer.name]) // self.rows)

    def positions(self, layer: Layer) -> int:
        """How many patches one row gives the layer."""
        return max(sum(math.prod(after) for _, after in self.extents[layer.name]) // self.rows, 1)
