"""The editor keeps a model valid, and its inputs and outputs as they were."""

import numpy as np
import onnx
import onnx_ir as ir

from ndspark.ml.graph.editing.editor import GraphEditor
from tests.ml.graph.models import model, run

X = np.float32([[1, -2, 3]])


def editor_of(*arguments, **options):
    return GraphEditor(ir.from_proto(model(*arguments, **options)))


def finished(editor):
    editor.finish()
    result = ir.to_proto(editor.model)
    onnx.checker.check_model(result, full_check=True)
    return result


def test_a_replaced_output_keeps_its_name_and_what_it_needed_is_removed():
    editor = editor_of("a = Mul(x, w) y = Relu(a)", w=[2, 2, 2])
    editor.move_before("y")
    constant = editor.add_constant("w", np.float32([1, 1, 1]))
    editor.replace_value("y", editor.add_node("Add", ["x", constant], "a"))
    result = finished(editor)
    np.testing.assert_array_equal(run(result, x=X)["y"], X + 1)
    assert [node.op_type for node in result.graph.node] == ["Add"]
    assert [tensor.name for tensor in result.graph.initializer] == [constant] != ["w"]


def test_nodes_are_inserted_for_some_readers_or_for_all():
    editor = editor_of("a = Abs(x) b = Mul(a, a) y = Add(a, b)")
    editor.insert_after("a", lambda name: editor.add_node("Neg", [name]), readers=["y"])
    editor.insert_after("y", lambda name: editor.add_node("Neg", [name]))
    np.testing.assert_array_equal(run(finished(editor), x=X)["y"], abs(X) - X * X)


def test_what_only_a_removed_branch_read_is_removed_too():
    branch = "g () => (float[N,3] r) { r = Add(a, w) }"
    body = f"a = Abs(x) b = If(c) <then_branch = {branch}, else_branch = {branch}> y = Relu(b)"
    editor = editor_of(body, "float[N,3] x, bool c", w=[1, 2, 3])
    editor.replace_operation("y", "Neg", ["x"])
    result = finished(editor)
    assert [node.op_type for node in result.graph.node] == ["Neg"]
    assert not result.graph.initializer


def test_setting_a_constant_keeps_its_type_and_leaves_a_clone_alone():
    editor = editor_of("y = Mul(x, w)", w=[2, 2, 2])
    clone = editor.model.clone()
    editor.set_constant("w", np.array(5))
    np.testing.assert_array_equal(run(finished(editor), x=X)["y"], X * 5)
    np.testing.assert_array_equal(run(ir.to_proto(clone), x=X)["y"], X * 2)
