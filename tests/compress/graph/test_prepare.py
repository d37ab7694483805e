"""Raising the opset for int8 does not change what a model computes."""

import numpy as np
import pytest

from ndspark.compress import compress
from ndspark.compress.graph.prepare import prepare
from ndspark.spark_ext.errors import UserError
from tests.compress import zoo

IMAGES = zoo.normal(140, 3, 10, 10)


def resizing_model(resize, opset=10, **constants):
    text = f"""g (float[N, 3, 10, 10] x) => (float[N, 8, H, W] y) {{
        a = Conv<pads=[1, 1, 1, 1]>(x, w) b = Relu(a) {resize} y = Conv(c, v) }}"""
    constants = {name: np.float32(values) for name, values in constants.items()}
    return zoo.build(text, opset, w=(16, 3, 3, 3), v=(8, 16, 1, 1), **constants)


@pytest.mark.parametrize(
    "model",
    [
        resizing_model("c = Resize(b, s)", s=[1, 1, 0.6, 0.6]),
        resizing_model("s = Concat<axis=0>(same, more) c = Resize(b, s)", same=[1, 1], more=[2, 2]),
    ],
    ids=["shrinks", "has computed scales"],
)
def test_int8_keeps_the_pixels_that_a_resize_of_opset_10_picks(model):
    feeds = {"x": IMAGES[120:]}
    (expected,) = zoo.run(model, feeds)
    np.testing.assert_array_equal(zoo.run(prepare(model, 14).to_model(), feeds)[0], expected)
    result = compress(model, data=IMAGES[:120], int8=True)
    assert zoo.relative_error(zoo.run(result.model, feeds)[0], expected) < 0.05


def test_an_operator_that_cannot_be_upgraded_is_refused_with_the_way_out():
    resize = 'c = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(b, roi, s)'
    model = resizing_model(resize, opset=11, roi=[], s=[1, 1, 2, 2])
    with pytest.raises(UserError, match=r"its Resize is at fault .* Export it again with opset 14"):
        compress(model, data=IMAGES, int8=True)


@pytest.mark.parametrize(("size", "gain", "norms"), [(1, 2, 0), (300, 1000, 1), (1e-3, 1e-4, 1)])
def test_a_batch_norm_is_folded_only_if_float16_holds_the_weights(size, gain, norms):
    ones = np.ones(8, np.float16)
    model = zoo.build(
        """g (float16[N, 3, 10, 10] x) => (float16[N, 8, 10, 10] y) {
            a = Conv(x, w) y = BatchNormalization(a, gain, zero, zero, one) }""",
        w=np.float16(zoo.normal(8, 3, 1, 1) * size),
        gain=ones * np.float16(gain),
        zero=ones * 0,
        one=ones,
    )
    network = prepare(model)
    assert [node.op_type for node in network.nodes].count("BatchNormalization") == norms
    assert all(np.isfinite(array).all() for array in zoo.stored(network.to_model()).values())
