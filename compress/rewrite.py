"""Turn a layer's factors into the ONNX nodes that replace it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from compress.forms import Choice, Factor, factors
from compress.layers import Layer, Use
from compress.network import Edit, Network, attributes


def rewrite(
    network: Network,
    layer: Layer,
    choice: Choice | None,
    weights: Sequence[np.ndarray],
    shift: np.ndarray | None = None,
) -> Edit:
    """Return the edit for `weights`, each `(groups, outputs, taps, inputs)`.

    `shift` is added to the layer's bias. With no choice, only the stored values change.
    """
    constants = {}
    if layer.bias and shift is not None:
        bias = network.array(layer.bias)
        constants[layer.bias] = (bias + shift.reshape(bias.shape)).astype(bias.dtype)
    if choice is None:
        return Edit({}, {**constants, layer.weight: layer.stored_as(weights[0], network)})
    dtype = helper.tensor_dtype_to_np_dtype(network.constants[layer.weight].data_type)
    chain = factors(layer, choice)
    names = [_unused(network, f"{layer.weight}/factor{index}") for index in range(len(chain))]
    for name, factor, weight in zip(names, chain, weights, strict=True):
        if layer.kind == "conv":
            shaped = weight.reshape(-1, *_kernel(layer, factor), factor.inputs)
            constants[name] = np.moveaxis(shaped, -1, 1).astype(dtype)
        else:
            constants[name] = weight[0, :, 0].T.astype(dtype)
    if layer.kind == "conv":
        nodes = {u.position: _convolutions(network, layer, u, chain, names) for u in layer.uses}
    else:
        nodes = {use.position: _products(network, use, names) for use in layer.uses}
    return Edit(nodes, constants)


def placeholder(network: Network, layer: Layer, choice: Choice) -> Edit:
    """Return an edit of the right shapes with random weights, which is enough for a timing."""
    random, weights = np.random.default_rng(0), []
    for factor in factors(layer, choice):
        shape = (layer.groups, factor.outputs, factor.taps(layer), factor.inputs)
        weights.append(random.standard_normal(shape, np.float32) / np.sqrt(shape[2] * shape[3]))
    return rewrite(network, layer, choice, weights)


def _unused(network: Network, name: str) -> str:
    while name in network.constants or name in network.producers or name in network.readers:
        name += "_"
    return name


def _kernel(layer: Layer, factor: Factor) -> list[int]:
    return [size if axis in factor.axes else 1 for axis, size in enumerate(layer.kernel)]


def _convolutions(
    network: Network, layer: Layer, use: Use, chain: Sequence[Factor], names: Sequence[str]
) -> list[onnx.NodeProto]:
    """Only the last factor has a bias, so zero padding means the same before any of them."""
    (old,) = network.slots[use.position]
    given, rank = attributes(old), len(layer.kernel)
    nodes, source = [], use.source
    for index, (factor, weight) in enumerate(zip(chain, names, strict=True)):
        options: dict[str, Any] = {
            "kernel_shape": _kernel(layer, factor),
            "group": layer.groups * (factor.outputs if factor.depthwise else 1),
        }
        for key, neutral in (("strides", 1), ("dilations", 1), ("pads", 0)):
            if key in given:
                values = enumerate(given[key])
                options[key] = [v if at % rank in factor.axes else neutral for at, v in values]
        if factor.axes and "auto_pad" in given:
            options["auto_pad"] = given["auto_pad"]
        last = index == len(chain) - 1
        step = _unused(network, f"{use.result}/factor{index}")
        inputs, source = [source, weight, *old.input[2:] * last], use.result if last else step
        nodes.append(helper.make_node("Conv", inputs, [source], step, **options))
    return nodes


def _products(network: Network, use: Use, names: Sequence[str]) -> list[onnx.NodeProto]:
    (old,) = network.slots[use.position]
    options, nodes = attributes(old), list[onnx.NodeProto]()

    def add(op: str, *inputs: str) -> str:
        result = _unused(network, f"{use.result}/factor{len(nodes)}")
        nodes.append(helper.make_node(op, inputs, [result], result))
        return result

    first, second = [add("Transpose", name) for name in names[::-1]] if use.flipped else names
    source = add("Transpose", use.source) if options.get("transA") else use.source
    hidden = add("Gather", first, source) if use.lookup else add("MatMul", source, first)
    add("MatMul" if use.lookup else old.op_type, hidden, second, *old.input[2:])
    nodes[-1].attribute.extend(a for a in old.attribute if a.name in ("alpha", "beta"))
    nodes[-1].output[0] = use.result
    return nodes
