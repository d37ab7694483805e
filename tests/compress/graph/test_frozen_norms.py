"""A batch norm that is written out is folded into its convolution, and nothing else is."""

import numpy as np
import pytest

from ndspark.compress.graph.prepare import prepare
from tests.compress import zoo
from tests.compress.zoo import build, normal


@pytest.mark.parametrize(
    ("after", "shape", "left"),
    [
        ("m = Mul(c, a) n = Add(m, b)", (1, 4, 1, 1), []),
        ("s = Sub(c, b) d = Div(s, a) m = Mul(b, d) n = Add(a, m)", (4, 1, 1), []),
        ("m = Mul(c, a) n = Sub(b, m)", (4, 1, 1), ["Sub"]),
        ("m = Mul(c, a) s = Add(m, b) n = Add(s, m)", (4, 1, 1), ["Add", "Add"]),
        ("m = Div(a, c) n = Add(m, b)", (4, 1, 1), ["Div", "Add"]),
        ("m = Mul(c, a) n = Add(m, b)", (4,), ["Mul", "Add"]),  # These lie along the width.
    ],
)
def test_only_factors_and_offsets_of_the_channels_are_folded(after, shape, left):
    model = build(
        f"""g (float[N, 3, 4, 4] x) => (float[N, 4, 4, 4] y) {{
            c = Conv(x, w, bias) {after} y = Relu(n) }}""",
        w=(4, 3, 1, 1),
        bias=(4,),
        a=2 + normal(*shape, seed=1),
        b=normal(*shape, seed=2),
    )
    folded = prepare(model).to_model()
    assert [node.op_type for node in folded.graph.node] == ["Conv", *left, "Relu"]
    feeds = {"x": normal(5, 3, 4, 4)}
    np.testing.assert_allclose(zoo.run(folded, feeds), zoo.run(model, feeds), rtol=1e-5, atol=1e-5)
