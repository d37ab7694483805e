"""Preventing one of onnxruntime's fusions changes no output."""

import numpy as np
import onnx
import onnxruntime as ort

from ndspark.compress.graph import fusions
from ndspark.compress.graph.prepare import prepare
from tests.compress import zoo


def test_a_prevented_fusion_is_not_made_and_the_outputs_stay(tmp_path):
    model = zoo.build(
        """g (float[N, T, 8] x) => (float[N, T, 8] y) { h = MatMul(x, w) b = Add(h, bias)
            g = Gelu(b) s = Add(g, x) y = LayerNormalization(s, bias, bias) }""",
        opset=20,
        w=(8, 8),
        bias=(8,),
    )
    options, feeds = ort.SessionOptions(), {"x": zoo.normal(2, 3, 8)}
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.onnx"), 4
    for names in ([], ["BiasGelu"], list(fusions.FUSIONS)):
        changed = fusions.prevent_fusions(prepare(model), names).to_model().SerializeToString()
        (found,) = ort.InferenceSession(changed, options).run(None, feeds)
        made = {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}
        assert made & {*fusions.FUSIONS} == {*fusions.FUSIONS} - {*names}
        np.testing.assert_allclose(found, zoo.run(model, feeds)[0], atol=1e-6)


def test_a_sum_of_integers_stays_an_add():
    model = zoo.build(
        """g (float[N, 8] x) => (float[N, 8] y) <int64[1] one = {1}> { rows = Shape<end=1>(x)
            power = Add(rows, one) h = MatMul(x, w) s = Add(h, x) y = Pow(s, power) }""",
        w=(8, 8),
    )
    changed, feeds = (
        fusions.prevent_fusions(prepare(model), fusions.FUSIONS),
        {"x": zoo.normal(2, 8)},
    )
    assert [changed.producers[name].op_type for name in ("power", "s")] == ["Add", "Sum"]
    np.testing.assert_allclose(zoo.run(changed.to_model(), feeds), zoo.run(model, feeds), atol=1e-5)
