"""An upgraded model gives what onnxruntime gives for the original, or the upgrade is refused."""

import numpy as np
import onnx
import pytest

from ndspark.ml.graph.editing.upgrade import upgrade_opset
from ndspark.spark_ext.errors import UserError
from tests.ml.graph.models import model, run

IMAGE = "float[N,4,10,10] x"
RESULT = "float[?,?,?,?] y"
X = np.random.default_rng(0).normal(size=(2, 4, 10, 10)).astype(np.float32)
SHRINKS, GROWS, MIXED = [1, 1, 0.6, 0.35], [1, 1, 1.7, 2], [1, 1, 0.6, 1.7]


def assert_upgrades_exactly(original, opset, **feeds):
    before = original.SerializeToString()
    upgraded = upgrade_opset(original, opset)
    assert original.SerializeToString() == before
    assert upgraded.opset_import[0].version == opset
    onnx.checker.check_model(upgraded, full_check=True)
    np.testing.assert_array_equal(run(upgraded, **feeds)["y"], run(original, **feeds)["y"])
    return upgraded


@pytest.mark.parametrize("opset", [11, 14, 19])
@pytest.mark.parametrize(("scales", "resizes"), [(SHRINKS, 1), (GROWS, 1), (MIXED, 2)])
def test_a_nearest_resize_of_opset_10_picks_the_same_pixels(scales, resizes, opset):
    original = model("y = Resize(x, s)", IMAGE, RESULT, opset=10, ir=5, s=scales)
    upgraded = assert_upgrades_exactly(original, opset, x=X)
    assert [node.op_type for node in upgraded.graph.node].count("Resize") == resizes


@pytest.mark.parametrize("scales", [SHRINKS, GROWS, MIXED])
def test_scales_need_not_be_known_in_advance(scales):
    original = model("y = Resize(x, s)", f"{IMAGE}, float[4] s", RESULT, opset=10)
    assert_upgrades_exactly(original, 14, x=X, s=np.float32(scales))


@pytest.mark.parametrize("condition", [True, False])
def test_resizes_in_branches_are_told_apart_though_they_share_names(condition):
    def branch(scales):
        constant = f"s = Constant<value = float[4] {{{str(scales)[1:-1]}}}>()"
        return f"g () => (float[?,?,?,?] r) {{ {constant} r = Resize(x, s) }}"

    body = f"y = If(c) <then_branch = {branch(SHRINKS)}, else_branch = {branch(GROWS)}>"
    original = model(body, "float[N,C,H,W] x, bool c", RESULT, opset=10)
    assert_upgrades_exactly(original, 14, x=X, c=np.array(condition))


def test_operators_in_local_functions_are_converted():
    function = """<domain: "local", opset_import: ["": 10]>
        Shrink (a, b) => (c) { c = Resize(a, b) }"""
    original = model("y = local.Shrink(x, s)", IMAGE, RESULT, opset=10, more=function, s=SHRINKS)
    assert_upgrades_exactly(original, 14, x=X)


def test_the_ir_version_rises_with_the_opset():
    original = model("y = Relu(x)", IMAGE, RESULT, opset=7, ir=3)
    assert assert_upgrades_exactly(original, 19, x=X).ir_version == 9


def test_a_model_that_is_new_enough_is_returned_as_it_is():
    original = model("y = Relu(x)", opset=17)
    assert upgrade_opset(original, 14) is original


def test_a_refusal_names_the_operator_and_the_way_out():
    body = 'y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, roi, s)'
    original = model(body, IMAGE, RESULT, opset=11, roi=[], s=GROWS)
    message = "from opset 11 to 14: its Resize is at fault .* Export it again with opset 14"
    with pytest.raises(UserError, match=message):
        upgrade_opset(original, 14)


@pytest.mark.parametrize(
    ("old", "body"),
    [
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis=2>(x)"),
        (11, "y = Hardmax<axis=-2>(x)"),
        (9, 'y = Upsample<mode="linear">(x, s)'),
        (9, "y = Upsample(x, s)"),
        (10, 'y = Resize<mode="linear">(x, s)'),
        (10, "y = MaxPool<kernel_shape=[3, 3], strides=[4, 4], ceil_mode=1>(x)"),
        (11, "a, y = Split<axis=1>(x)"),
        (7, "y = Clip<min=0.0>(x)"),
        (7, "y = Pad<pads=[0, 0, 1, 2, 0, 0, 1, -1], value=1.5>(x)"),
    ],
)
def test_operators_whose_definitions_changed_keep_their_meaning(old, body):
    assert_upgrades_exactly(model(body, IMAGE, RESULT, opset=old, s=GROWS), 19, x=X)


def test_a_dropout_whose_mask_is_read_is_refused():
    original = model("z, mask = Dropout(x) y = Cast<to=1>(mask)", opset=10)
    with pytest.raises(UserError, match="Dropout gives a mask"):
        upgrade_opset(original, 14)
