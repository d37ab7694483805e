"""Bring the layers that both branches of an `If` apply out of it.

Optimum writes a decoder twice, with and without its cache, as two branches over one set of
weights. Here they become one graph, in which a small `If` stays wherever they differ.
"""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ndspark.compress.graph.network import Network
from ndspark.ml.graph.editing.ir_nodes import remove_node, subgraphs_of, values_read

_BRANCHES = ("then_branch", "else_branch")

Pair = tuple[ir.Value, ir.Value]


def hoist_shared_layers(model: ir.Model) -> None:
    """Rewrite, in place, each `If` whose branches share a layer. No output changes."""
    for node in [node for node in model.graph if node.op_type == "If" and not node.domain]:
        first, second = (node.attributes[name].as_graph() for name in _BRANCHES)
        if not {*map(_weight, first)} & {*map(_weight, second)} - {None}:
            continue
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)  # for the types
        _Zip(model.graph, node, first, second).run()
        common.RemoveUnusedNodesPass()(model)


def _weight(node: ir.Node) -> ir.Value | None:
    """Return the weight of a layer, if it is stored outside the node's own graph."""
    if node.domain or node.op_type not in ("Conv", "Gemm", "MatMul", "Gather"):
        return None
    value = node.inputs[node.op_type != "Gather"]
    if value is not None and (maker := value.producer()) and maker.op_type == "Transpose":
        value = maker.inputs[0]
    if value is None or value.const_value is None or value.graph is node.graph:
        return None
    return value if len(value.const_value.shape) > 1 else None


def _content(tensor: ir.TensorProtocol) -> Hashable:
    return tensor.dtype, str(tensor.shape), hashlib.sha256(tensor.tobytes()).digest()


def _copy(node: ir.Node, values: dict[ir.Value, ir.Value], suffix: str) -> ir.Node:
    """Return a node that reads what `values` maps its inputs to, and add its outputs there."""
    options = dict(node.attributes)
    for name in (name for name, one in options.items() if one.type == ir.AttributeType.GRAPH):
        body = options[name].as_graph().clone(allow_outer_scope_values=True)
        for inner in body.all_nodes():
            for slot, value in enumerate(inner.inputs):
                inner.replace_input_with(slot, value and values.get(value, value))
        options[name] = ir.AttrGraph(name, body)
    inputs = [value and values.get(value, value) for value in node.inputs]
    outputs = [ir.Value(name=v.name and f"{v.name}{suffix}", type=v.type) for v in node.outputs]
    values.update(zip(node.outputs, outputs, strict=True))
    name = f"{node.name}{suffix}"
    return ir.Node(node.domain, node.op_type, inputs, options.values(), outputs=outputs, name=name)


class _Zip:
    """Joins values of the two branches, pair by pair, into one value outside them.

    Nodes that are alike come out as one, on their joined inputs. Where the two differ, an `If`
    chooses. A joined value always equals that of the branch that is taken, so it stands for both.
    """

    def __init__(self, graph: ir.Graph, node: ir.Node, *branches: ir.Graph) -> None:
        self._graph, self._node, self._branches = graph, node, branches
        self._outside: dict[ir.Value, ir.Value] = {}  # what now stands for a branch's value
        self._chosen: dict[Pair, ir.Value] = {}
        self._constants: dict[Hashable, ir.Value] = {}

    def run(self) -> None:
        first, second = self._branches
        for branch in self._branches:
            for value in branch.initializers.values():
                self._outside[value] = self._constant(value)
        twins: dict[Hashable, list[ir.Node]] = {}
        for node in filter(_weight, second):
            twins.setdefault((node.op_type, _weight(node)), []).append(node)
        for node in first:
            if waiting := twins.get((node.op_type, _weight(node))):
                self._join((node.outputs[0], waiting.pop(0).outputs[0]))
        for old, one, other in zip(self._node.outputs, first.outputs, second.outputs, strict=True):
            _stand_in(self._node, old, self._join((one, other)))
        remove_node(self._node)

    def _constant(self, value: ir.Value) -> ir.Value:
        assert value.const_value is not None
        if (key := _content(value.const_value)) not in self._constants:
            name = f"{self._node.name}/{len(self._constants)}/{value.name}"
            tensor = ir.Tensor(value.const_value.numpy(), value.const_value.dtype, name=name)
            self._constants[key] = ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)
            self._graph.register_initializer(self._constants[key])
        return self._constants[key]

    def _now(self, pair: Pair) -> Pair:
        return self._outside.get(pair[0], pair[0]), self._outside.get(pair[1], pair[1])

    def _is_inside(self, value: ir.Value) -> bool:
        return value not in self._outside and any(value.graph is one for one in self._branches)

    def _joined(self, pair: Pair) -> ir.Value | None:
        one, other = self._now(pair)
        return one if one is other else self._chosen.get((one, other))

    def _join(self, root: Pair) -> ir.Value:
        pending = [root]
        while pending:
            if self._joined(pair := pending[-1]):
                pending.pop()
            elif (inputs := self._inputs(pair)) is None:
                self._choose(pair)
            elif waiting := [one for one in inputs if not self._joined(one)]:
                pending.append(waiting[0])
            else:
                self._bring_out(pair, inputs)
        return self._joined(root) or root[0]

    def _inputs(self, pair: Pair) -> list[Pair] | None:
        """Pair the inputs of the two values' makers, if those are alike."""
        one, other = (value.producer() if self._is_inside(value) else None for value in pair)
        if not one or not other or subgraphs_of(one) or pair[0].index() != pair[1].index():
            return None
        if _form(one) != _form(other):
            return None
        found = [(a, b) for a, b in zip(one.inputs, other.inputs, strict=True) if a and b]
        differing = [self._now(own) for own in found if not self._joined(own)]
        if any(a.const_value is not None and b.const_value is not None for a, b in differing):
            return None
        layer = _weight(one) and one.op_type != "Gather"  # its inputs have its weight's type
        return found if layer or all(a.dtype and a.dtype == b.dtype for a, b in differing) else None

    def _bring_out(self, pair: Pair, inputs: Sequence[Pair]) -> None:
        one, other = (value.producer() for value in pair)
        assert one and other
        joined = iter(map(self._joined, inputs))
        copy = _copy(one, {}, "")
        for slot, value in enumerate(one.inputs):
            copy.replace_input_with(slot, value and next(joined))
        self._graph.insert_before(self._node, copy)
        for node in (one, other):
            self._outside.update(zip(node.outputs, copy.outputs, strict=True))

    def _choose(self, pair: Pair) -> None:
        name = f"{self._node.name}/choice_{len(self._chosen)}"
        options = {
            label: self._body(f"{name}/{label}", branch, value)
            for label, branch, value in zip(_BRANCHES, self._branches, pair, strict=True)
        }
        chosen = ir.Value(name=name, type=pair[0].type)
        node = ir.node("If", self._node.inputs, options, outputs=[chosen], name=name)
        self._graph.insert_before(self._node, node)
        self._outside.update((value, chosen) for value in pair if self._is_inside(value))
        self._chosen[self._now(pair)] = chosen

    def _body(self, name: str, branch: ir.Graph, result: ir.Value) -> ir.Graph:
        wanted, nodes = set(filter(self._is_inside, [result])), []
        for node in reversed(branch):
            if not wanted.isdisjoint(node.outputs):
                nodes.append(node)
                wanted.update(filter(self._is_inside, values_read(node)))
        values, output = dict(self._outside), ir.Value(name=name, type=result.type)
        copies = [_copy(node, values, f"/{name}") for node in reversed(nodes)]
        copies.append(ir.node("Identity", [values.get(result, result)], outputs=[output]))
        return ir.Graph([], [output], nodes=copies, name=name)


def _form(node: ir.Node) -> Hashable:
    options = sorted(ir.to_proto(one).SerializeToString() for one in node.attributes.values())
    given = tuple(value is not None for value in node.inputs)
    return node.domain, node.op_type, given, len(node.outputs), *options


def _stand_in(node: ir.Node, old: ir.Value, value: ir.Value) -> None:
    """Let a value take the place and the name of one of a node's outputs."""
    assert node.graph is not None
    new = ir.Value(name=old.name, type=old.type)
    node.graph.insert_before(node, ir.node("Identity", [value], outputs=[new]))
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def inline_taken_branches(network: Network, feeds: Mapping[str, np.ndarray]) -> Network:
    """Return the network with the branches that these inputs choose in place of their `If`s."""
    if not any(node.op_type == "If" and node.input[0] in feeds for node in network.nodes):
        return network
    model = network.model.clone()
    for node in list(model.graph):
        switch = node.inputs[0].name if node.op_type == "If" and node.inputs[0] else None
        if switch in feeds:
            body = node.attributes[_BRANCHES[not feeds[str(switch)].all()]].as_graph()
            values = dict[ir.Value, ir.Value]()
            for value in body.initializers.values():
                name = f"{value.name}/{node.name}"
                values[value] = ir.Value(name=name, const_value=value.const_value)
                model.graph.register_initializer(values[value])
            model.graph.insert_before(node, [_copy(one, values, f"/{node.name}") for one in body])
            for old, result in zip(node.outputs, body.outputs, strict=True):
                _stand_in(node, old, values.get(result, result))
            model.graph.remove(node, safe=True)
    return replace(network, model=model)
