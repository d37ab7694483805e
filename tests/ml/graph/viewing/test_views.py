"""to_text, to_svg, to_python and rename."""

import cProfile
import itertools
import json
import pstats
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from ndspark.jobs.inspect_model import inspect_model
from ndspark.ml.graph import rename, to_python, to_svg, to_text
from ndspark.ml.graph.model.describe import describe
from ndspark.spark_ext.errors import UserError
from tests import outside

ROOT = Path(__file__).parents[4]
REFERENCE = ROOT / "jobs/demo/fashion_resnet14.onnx"
HOSTILE = '</text><script>alert("x")</script>&\'\\\n\x00\x1b[2J"""); import os #日本'
SVG = "{http://www.w3.org/2000/svg}"


def branching():
    """Return a model with an If whose branches read an outer value, and a local function."""
    return onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17, "local": 1]>
        g (float[N,2] x, bool c) => (float[N,2] y) <float[2] w = {1.5, -2}> {
            [scale] t = Mul(x, w)
            k = Constant<value_floats = [1.0, 2.0]>()
            y = If(c) <
                then_branch = a () => (float[N,2] u) <float one = {1}> { u = Add(t, one) },
                else_branch = b () => (float[N,2] v) { v = local.leak<slope = 0.25>(t) }>
        }
        <domain: "local", opset_import: ["": 17]>
        leak <slope> (t) => (r) { r = LeakyRelu<alpha: float = @slope>(t) }
    """)


def hostile():
    """Return a model whose names and values would break a view that did not escape them."""
    model = rename(branching(), {"x": HOSTILE, "w": HOSTILE + "w", "scale": HOSTILE})
    model.graph.name = model.doc_string = HOSTILE
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = HOSTILE
    attributes = {HOSTILE: HOSTILE, "lambda": float("-inf")}
    model.graph.node.append(helper.make_node(HOSTILE, ["t"], ["z"], domain=HOSTILE, **attributes))
    odd = [np.array([np.nan, -0.0, np.inf], np.float16), np.array([HOSTILE]), np.zeros((0, 2))]
    model.graph.initializer.extend(numpy_helper.from_array(a, f"o{i}") for i, a in enumerate(odd))
    return model


@pytest.fixture(params=[REFERENCE, *outside.params("onnx/*.onnx"), branching, hostile])
def model(request):
    return request.param() if callable(request.param) else onnx.load(request.param)


def test_parameters_count_constants_and_subgraphs():
    assert describe(onnx.load(REFERENCE))["parameters"] == 694_922
    facts = describe(branching())
    assert facts["parameters"] == 2 + 2  # A single number, as in the branch, is no parameter.
    assert facts["operators"]["LeakyRelu"] == facts["operators"]["Add"] == 1


def test_text_lists_nodes_with_their_types():
    assert to_text(branching()).splitlines()[:9] == [
        "graph g (opset 17, local 1)",
        "  input x: float32 [N, 2]",
        "  input c: bool []",
        "  weight w: float32 [2] {1.5, -2.0}",
        "  t: float32 [N, 2] = Mul(x, w)",
        "  k: float32 [2] = Constant(value_floats=[1.0, 2.0])",
        "  y: float32 [N, 2] = If(c)",
        "    then_branch:",
        "      weight one: float32 [] {1.0}",
    ]
    assert "r = LeakyRelu(t, alpha=@slope)" in to_text(branching())
    assert "Mul(x, w)" in to_text(branching().graph)
    assert all(line.isprintable() for line in to_text(hostile()).split("\n"))


def test_python_rebuilds_the_same_bytes(model):
    namespace = {}
    exec(to_python(model), namespace)
    assert namespace["model"].SerializeToString() == model.SerializeToString()
    assert "os" not in namespace


def test_svg_has_a_box_for_each_node_and_none_overlap(model):
    root = ElementTree.fromstring(to_svg(model)._repr_svg_())
    tags = {element.tag.removeprefix(SVG) for element in root.iter()}
    assert tags == {"svg", "g", "title", "rect", "text", "path"}
    facts = describe(model)
    nodes = sum(node.op_type != "Constant" for node in model.graph.node)
    sides = ("x", "y", "width", "height")
    boxes = [[int(rect.get(side)) for side in sides] for rect in root.iter(SVG + "rect")]
    assert len(boxes) == nodes + len(facts["inputs"]) + len(facts["outputs"])
    for (x1, y1, w1, h1), (x2, y2, w2, h2) in itertools.combinations(boxes, 2):
        assert x1 + w1 < x2 or x2 + w2 < x1 or y1 + h1 < y2 or y2 + h2 < y1
    assert all(0 <= x <= int(root.get("width")) - w for x, _, w, _ in boxes)


def test_svg_keeps_hostile_names_as_text_and_draws_captured_edges():
    assert repr(HOSTILE) in "".join(ElementTree.fromstring(to_svg(hostile())).itertext())
    assert to_svg(branching()).count('fill="none"') == 4  # x to Mul; Mul and c to If; If to y


def chain_with_shortcuts(count):
    """A chain, each of whose values also feeds the last node."""
    nodes = [helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in range(count)]
    nodes.append(helper.make_node("Sum", [f"v{i}" for i in range(count + 1)], ["y"]))
    ends = ([helper.make_tensor_value_info(name, 1, [2])] for name in ("v0", "y"))
    return helper.make_graph(nodes, "g", *ends)


def test_svg_grows_in_step_with_the_nodes():
    def cost(count):
        with cProfile.Profile() as profile:
            drawing = to_svg(chain_with_shortcuts(count))
        assert drawing.count('fill="none"') == 2 * count + 2  # every edge is drawn
        return np.array([len(drawing), pstats.Stats(profile).total_calls])

    assert "dasharray" not in to_svg(chain_with_shortcuts(60))
    assert (cost(1200) / cost(300) < 4.4).all()


def test_rename_swaps_names_and_reaches_subgraphs():
    model, x = branching(), np.array([[1, 2]], np.float32)
    swapped, short = rename(model, {"x": "y", "y": "x", "t": "r"}), rename(model)
    for renamed, (name, out) in ((swapped, "yx"), (short, "xy")):
        session = ort.InferenceSession(renamed.SerializeToString())
        for flag, expected in ((True, [[2.5, -3]]), (False, [[1.5, -1]])):
            actual = session.run([out], {name: x, "c": np.array(flag)})[0]
            np.testing.assert_array_equal(actual, expected)
    assert (short.graph.node[0].name, short.graph.node[0].input) == ("Mul_1", ["x", "weight_1"])
    assert model == branching()
    with pytest.raises(UserError, match="would both be named 'u'"):
        rename(model, {"t": "u"})
    with pytest.raises(UserError, match="no value or node named 'tt'"):
        rename(model, {"tt": "u"})
    assert rename(model, [("t", "r")]) == rename(model, {"t": "r"})


def test_inspect_gives_facts_and_views(tmp_path, capsys):
    def printed(**options):
        inspect_model(str(REFERENCE), **options)
        return capsys.readouterr().out

    assert "694,922" in printed()
    facts = json.loads(printed(as_json=True))
    assert facts["inputs"] == [{"name": "image", "dtype": "float32", "shape": ["N", 1, 28, 28]}]
    assert printed(view="text") == to_text(REFERENCE) + "\n"
    printed(out=str(tmp_path / "a.svg"))
    assert (tmp_path / "a.svg").read_text() == to_svg(REFERENCE) + "\n"
    with pytest.raises(UserError, match="--overwrite"):
        printed(out=str(tmp_path / "a.svg"))
    with pytest.raises(UserError, match="no view named 'png'"):
        printed(view="png")
