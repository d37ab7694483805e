"""Merge the two branches of an `If` into the graph around it. `branching` says why."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Sequence

import onnx_ir as ir

from ndspark.ml.graph.editing.ir_nodes import producer_of, remove_node, subgraphs_of, values_read

_BRANCH_NAMES = ("then_branch", "else_branch")

ValuePair = tuple[ir.Value, ir.Value]  # a value of the then-branch, and one of the else-branch


class BranchMerger:
    """Merges values of the two branches, pair by pair, into single values of the outer graph.

    If the same operation computes both values of a pair, it is hoisted: one copy of it goes in the
    outer graph and reads the merged inputs. Otherwise a new, small `If` selects between the two.
    Either way a merged value equals that of the branch that is taken, so it can stand for both.
    """

    def __init__(self, graph: ir.Graph, if_node: ir.Node) -> None:
        self._graph = graph
        self._if_node = if_node
        self._branches = [if_node.attributes[name].as_graph() for name in _BRANCH_NAMES]
        self._moved: dict[ir.Value, ir.Value] = {}  # the outer value for a value of a branch
        self._selected: dict[ValuePair, ir.Value] = {}  # the results of the new `If` nodes
        self._constants: dict[Hashable, ir.Value] = {}  # the branches' initialisers, by content

    def merge(self) -> None:
        """Replace the `If` with merged nodes."""
        then_branch, else_branch = self._branches
        for branch in self._branches:
            for value in branch.initializers.values():
                self._moved[value] = self._outer_constant(value)
        # Layers are merged first, so that none is copied into one of the new `If` nodes.
        for pair in _shared_layer_results(then_branch, else_branch):
            self._merge_pair(pair)
        result_pairs = zip(then_branch.outputs, else_branch.outputs, strict=True)
        for output, pair in zip(self._if_node.outputs, result_pairs, strict=True):
            replace_output(self._if_node, output, self._merge_pair(pair))
        remove_node(self._if_node)

    def _outer_constant(self, value: ir.Value) -> ir.Value:
        """Return an outer initialiser equal to that of a branch. Equal ones become one."""
        original = value.const_value
        assert original is not None
        key = original.dtype, str(original.shape), hashlib.sha256(original.tobytes()).digest()
        if key not in self._constants:
            name = f"{self._if_node.name}/{len(self._constants)}/{value.name}"
            tensor = ir.Tensor(original.numpy(), original.dtype, name=name)
            self._constants[key] = ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)
            self._graph.register_initializer(self._constants[key])
        return self._constants[key]

    def _current(self, pair: ValuePair) -> ValuePair:
        """Return the pair, with outer values in place of those that have been moved out."""
        then_value, else_value = pair
        return self._moved.get(then_value, then_value), self._moved.get(else_value, else_value)

    def _is_in_branch(self, value: ir.Value) -> bool:
        return value not in self._moved and any(value.graph is branch for branch in self._branches)

    def _merged_value(self, pair: ValuePair) -> ir.Value | None:
        """Return the outer value that stands for both of a pair, if there is one yet."""
        then_value, else_value = self._current(pair)
        if then_value is else_value:
            return then_value
        return self._selected.get((then_value, else_value))

    def _merge_pair(self, root: ValuePair) -> ir.Value:
        """Merge a pair, after its inputs. Decoders are too deep to do this by recursion."""
        stack = [root]
        while stack:
            pair = stack[-1]
            if self._merged_value(pair):
                stack.pop()
                continue
            inputs = self._input_pairs(pair)
            if inputs is None:
                self._add_selecting_if(pair)
                continue
            unmerged = [input_pair for input_pair in inputs if not self._merged_value(input_pair)]
            if unmerged:
                stack.append(unmerged[0])
            else:
                self._hoist(pair, inputs)
        merged = self._merged_value(root)
        assert merged is not None
        return merged

    def _input_pairs(self, pair: ValuePair) -> list[ValuePair] | None:
        """Pair up the inputs of the nodes that compute a pair, or return None if they differ."""
        # A value's `index` says which of its node's outputs it is.
        if not all(map(self._is_in_branch, pair)) or pair[0].index() != pair[1].index():
            return None
        then_node, else_node = pair[0].producer(), pair[1].producer()
        if then_node is None or else_node is None or subgraphs_of(then_node):
            return None
        if _operation(then_node) != _operation(else_node):
            return None
        inputs = [
            (then_input, else_input)
            for then_input, else_input in zip(then_node.inputs, else_node.inputs, strict=True)
            if then_input is not None and else_input is not None
        ]
        # One `If` can only select between values of one type. The inputs of a product need no
        # check, since they have the type of its weight.
        is_product = outer_weight(then_node) is not None and then_node.op_type != "Gather"
        for input_pair in inputs:
            if self._merged_value(input_pair):
                continue
            first, second = self._current(input_pair)
            if first.const_value is not None and second.const_value is not None:
                return None  # The constants differ, and would be constants no more behind an `If`.
            if not is_product and not (first.dtype and first.dtype == second.dtype):
                return None
        return inputs

    def _hoist(self, pair: ValuePair, inputs: Sequence[ValuePair]) -> None:
        """Put one node in the outer graph for the two that compute a pair."""
        then_node, else_node = pair[0].producer(), pair[1].producer()
        assert then_node is not None and else_node is not None
        hoisted = copy_node(then_node, replacements={}, suffix="")
        slots = [slot for slot, value in enumerate(then_node.inputs) if value is not None]
        for slot, input_pair in zip(slots, inputs, strict=True):
            hoisted.replace_input_with(slot, self._merged_value(input_pair))
        self._graph.insert_before(self._if_node, hoisted)
        for node in (then_node, else_node):
            self._moved.update(zip(node.outputs, hoisted.outputs, strict=True))

    def _add_selecting_if(self, pair: ValuePair) -> None:
        """Add an `If` to the outer graph whose branches compute just this pair."""
        name = f"{self._if_node.name}/choice_{len(self._selected)}"
        branches = {
            branch_name: self._extract_branch(f"{name}/{branch_name}", branch, value)
            for branch_name, branch, value in zip(_BRANCH_NAMES, self._branches, pair, strict=True)
        }
        selected = ir.Value(name=name, type=pair[0].type)
        node = ir.node("If", self._if_node.inputs, branches, outputs=[selected], name=name)
        self._graph.insert_before(self._if_node, node)
        for value in pair:
            if self._is_in_branch(value):
                self._moved[value] = selected
        self._selected[self._current(pair)] = selected

    def _extract_branch(self, name: str, branch: ir.Graph, result: ir.Value) -> ir.Graph:
        """Return a graph of the nodes of a branch that `result` needs and that are still inside."""
        needed = {result} if self._is_in_branch(result) else set()
        nodes = []
        for node in reversed(branch):
            if not needed.isdisjoint(node.outputs):
                nodes.append(node)
                needed.update(filter(self._is_in_branch, values_read(node)))
        replacements = dict(self._moved)
        copies = [copy_node(node, replacements, f"/{name}") for node in reversed(nodes)]
        output = ir.Value(name=name, type=result.type)
        copies.append(ir.node("Identity", [replacements.get(result, result)], outputs=[output]))
        return ir.Graph([], [output], nodes=copies, name=name)


def outer_weight(node: ir.Node) -> ir.Value | None:
    """Return the weight of a layer, if it is stored outside the graph that holds the node."""
    if node.domain or node.op_type not in ("Conv", "Gemm", "MatMul", "Gather"):
        return None
    weight = node.inputs[0 if node.op_type == "Gather" else 1]
    producer = producer_of(weight)
    if producer is not None and producer.op_type == "Transpose":
        weight = producer.inputs[0]
    if weight is None or weight.const_value is None or weight.graph is node.graph:
        return None
    return weight if len(weight.const_value.shape) > 1 else None


def _shared_layer_results(then_branch: ir.Graph, else_branch: ir.Graph) -> list[ValuePair]:
    """Pair the results of the layers that apply the same weight in both branches, in order."""
    else_layers: dict[Hashable, list[ir.Node]] = defaultdict(list)
    for node in else_branch:
        if outer_weight(node) is not None:
            else_layers[node.op_type, outer_weight(node)].append(node)
    pairs = []
    for node in then_branch:
        if unpaired := else_layers.get((node.op_type, outer_weight(node))):
            pairs.append((node.outputs[0], unpaired.pop(0).outputs[0]))
    return pairs


def _operation(node: ir.Node) -> Hashable:
    """Return a key that is equal for two nodes if they do the same thing to their inputs."""
    attributes = sorted(
        ir.to_proto(attribute).SerializeToString() for attribute in node.attributes.values()
    )
    present_inputs = tuple(value is not None for value in node.inputs)
    return node.domain, node.op_type, present_inputs, len(node.outputs), *attributes


def copy_node(node: ir.Node, replacements: dict[ir.Value, ir.Value], suffix: str) -> ir.Node:
    """Return a copy of a node that reads the `replacements` of its inputs, where they have any.

    The names of the copy and its outputs end in `suffix`. The outputs are added to `replacements`.
    """

    def replaced(value: ir.Value | None) -> ir.Value | None:
        return None if value is None else replacements.get(value, value)

    attributes = dict(node.attributes)
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.GRAPH:
            subgraph = attribute.as_graph().clone(allow_outer_scope_values=True)
            for inner in subgraph.all_nodes():
                for slot, value in enumerate(inner.inputs):
                    inner.replace_input_with(slot, replaced(value))
            attributes[name] = ir.AttrGraph(name, subgraph)
    inputs = [replaced(value) for value in node.inputs]
    outputs = [
        ir.Value(name=f"{value.name}{suffix}" if value.name else value.name, type=value.type)
        for value in node.outputs
    ]
    replacements.update(zip(node.outputs, outputs, strict=True))
    name = f"{node.name}{suffix}"
    return ir.Node(
        node.domain, node.op_type, inputs, attributes.values(), outputs=outputs, name=name
    )


def replace_output(node: ir.Node, output: ir.Value, value: ir.Value) -> None:
    """Give the readers and the name of a node's output to a copy of `value`."""
    assert node.graph is not None
    copy = ir.Value(name=output.name, type=output.type)
    node.graph.insert_before(node, ir.node("Identity", [value], outputs=[copy]))
    output.replace_all_uses_with(copy, replace_graph_outputs=True)
