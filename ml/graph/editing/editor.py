"""Edit the main graph of an onnx-ir model in place."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ndspark.ml.graph.editing.ir_nodes import default_opset, is_used, name_of, remove_node

ValueRef = ir.Value | str  # a value of the graph, or its name
NodeRef = ir.Node | str  # a node of the graph, or the name of one of its outputs


class GraphEditor:
    """Adds constants and nodes under unused names, rewires values, and cleans up afterwards.

    New nodes go in at a cursor, which `move_before` and `move_after` set. Methods that add a value
    return its name. Call `finish` after the last edit.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = default_opset(model)
        self._values = ir.convenience.create_value_mapping(model.graph)
        self._names_in_use = {*self._values, *(node.name or "" for node in model.graph)}
        self._cursor: ir.Node | None = None  # None stands for the end of the graph
        model.ir_version = max(model.ir_version, 4)  # Before 4, initialisers had to be inputs.

    def value(self, value: ValueRef) -> ir.Value:
        """Return the value that a reference stands for."""
        return self._values[value] if isinstance(value, str) else value

    def node(self, node: NodeRef) -> ir.Node:
        """Return the node that a reference stands for."""
        if isinstance(node, ir.Node):
            return node
        producer = self._values[node].producer()
        assert producer is not None, f"no node computes {node!r}"
        return producer

    def move_before(self, node: NodeRef) -> None:
        """Put the next new nodes just before this node."""
        self._cursor = self.node(node)

    def move_after(self, value: ValueRef) -> None:
        """Put the next new nodes at the earliest place where they can read this value."""
        producer = self.value(value).producer()
        nodes = list(self.model.graph)
        position = 0 if producer is None else nodes.index(producer) + 1
        self._cursor = nodes[position] if position < len(nodes) else None

    def add_constant(self, name: str, array: Any) -> str:
        """Add an initialiser and return its name: `name`, with a number if that is taken."""
        value = self._new_value(name)
        self._store(value, np.asarray(array, order="C"))
        self.model.graph.register_initializer(value)
        return name_of(value)

    def add_integers(self, integers: Any) -> str:
        """Add an int64 initialiser, such as a list of sizes, named after the node at the cursor."""
        return self.add_constant(f"{self._cursor_name()}/sizes", np.array(integers, np.int64))

    def set_constant(self, constant: ValueRef, array: np.ndarray) -> None:
        """Give an initialiser new data, of any shape, converted to the type that it already has.

        The old array is left as it is, because clones of the model may share it.
        """
        value = self.value(constant)
        assert value.const_value is not None
        self._store(value, np.asarray(array, value.const_value.dtype.numpy(), order="C"))

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[ValueRef | None],
        output_name: str = "",
        *,
        node_name: str = "",
        domain: str = "",
        **attributes: Any,
    ) -> str:
        """Add a node with one output at the cursor, and return the name that the output got.

        An input that is None or the empty string is left out. The node is named after its output,
        unless `node_name` is given. With no `output_name`, both are named after the cursor's node.
        """
        if not output_name:
            node_name = self._unused_name(f"{self._cursor_name()}/{op_type}")
            output_name = f"{node_name}_output"
        output = self._new_value(output_name)
        node = ir.node(
            op_type,
            [self.value(source) if source else None for source in inputs],
            attributes,
            domain=domain,
            outputs=[output],
            name=node_name or output.name,
        )
        if domain:
            self.model.opset_imports.setdefault(domain, 1)  # This is the domain's version.
        if self._cursor is None:
            self.model.graph.append(node)
        else:
            self.model.graph.insert_before(self._cursor, node)
        return name_of(output)

    def add_output(self, node: NodeRef, name: str) -> str:
        """Give a node one more output, and return the name that it got."""
        node = self.node(node)
        node.resize_outputs(len(node.outputs) + 1)
        self._rename(node.outputs[-1], self._unused_name(name))
        return name_of(node.outputs[-1])

    def set_input(self, node: NodeRef, slot: int, value: ValueRef) -> None:
        """Make a node read `value` as its input at index `slot`, which may be past its last."""
        node = self.node(node)
        if slot >= len(node.inputs):
            node.resize_inputs(slot + 1)
        node.replace_input_with(slot, self.value(value))

    def replace_operation(self, node: NodeRef, op_type: str, inputs: Sequence[ValueRef]) -> None:
        """Turn a node into a standard operator with no attributes. Its outputs stay."""
        node = self.node(node)
        node.op_type = op_type
        node.domain = ""
        node.attributes.clear()
        node.resize_inputs(len(inputs))
        for slot, value in enumerate(inputs):
            self.set_input(node, slot, value)

    def replace_value(self, old: ValueRef, new: ValueRef) -> None:
        """Let `new` take over the readers and the name of `old`, even if that is a graph output."""
        old, new = self.value(old), self.value(new)
        name = name_of(old)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        _copy_type(old, new)
        del self._values[name_of(new)]
        self._rename(old, self._unused_name(f"{name}/replaced"))
        self._rename(new, name)

    def bypass(self, name: str) -> None:
        """Let the readers of a value, which is no graph output, read its node's first input."""
        source = self.node(name).inputs[0]
        assert source is not None
        self._values[name].replace_all_uses_with(source)
        self._values[name] = source

    def insert_after(
        self, name: str, build: Callable[[str], str], readers: Collection[str] | None = None
    ) -> str:
        """Pass a value through new nodes on the way to its readers, and return their result.

        `build` gets the value's name, adds the nodes and returns the name of their result.
        `readers` limits the change to the nodes with these first outputs. Without it, a graph
        output passes through the new nodes too, and keeps its name.
        """
        old = self._values[name]
        uses = [use for use in old.uses() if readers is None or use.node.outputs[0].name in readers]
        self.move_after(old)
        new = self._values[build(name)]
        for node, slot in uses:
            node.replace_input_with(slot, new)
        if readers is None and old.is_graph_output():
            outputs = self.model.graph.outputs
            outputs[list(outputs).index(old)] = new
            _copy_type(old, new)
            # The two values swap names, so that the graph's output keeps its own.
            self._rename(old, name_of(new))
            self._rename(new, name)
        return name_of(new)

    def finish(self) -> None:
        """Remove unused nodes and initialisers, and forget inner shapes, which may have changed."""
        graph = self.model.graph
        # Going backwards also removes the nodes that only unused nodes read.
        for node in reversed(graph):
            if not any(map(is_used, node.outputs)):
                remove_node(node)
            for value in node.outputs:
                if not value.is_graph_output():
                    value.shape = None
        for name, value in list(graph.initializers.items()):
            if not is_used(value) and not value.is_graph_input():
                del graph.initializers[name]

    def _store(self, value: ir.Value, array: np.ndarray) -> None:
        value.const_value = ir.tensor(array, name=value.name)
        value.shape = ir.Shape(array.shape)
        value.type = ir.TensorType(value.const_value.dtype)

    def _new_value(self, name: str) -> ir.Value:
        name = self._unused_name(name)
        self._values[name] = ir.Value(name=name)
        return self._values[name]

    def _rename(self, value: ir.Value, name: str) -> None:
        value.name = name
        self._values[name] = value

    def _unused_name(self, preferred: str) -> str:
        name = preferred
        number = 1
        while name in self._names_in_use:
            number += 1
            name = f"{preferred}_{number}"
        self._names_in_use.add(name)
        return name

    def _cursor_name(self) -> str:
        return "end" if self._cursor is None else f"{self._cursor.name}"


def _copy_type(source: ir.Value, target: ir.Value) -> None:
    """Copy what is known of a value's type and shape, which a graph output has to declare."""
    if source.type is not None:
        target.type = source.type
    if source.shape is not None:
        target.shape = source.shape
