"""A malformed model file gives a short message: no traceback, no crash, and no success."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from ndspark.jobs.inspect_model import inspect_model
from ndspark.ml import losses
from ndspark.ml.graph import check, merge, to_python, to_svg, to_text
from ndspark.ml.graph.model.loading import load_model
from ndspark.spark_ext.errors import UserError
from tests.ml.graph.models import model, run

FUNCTION = '<domain: "local", opset_import: ["": 17, "local": 1]> f{} (t) => (r) {{ {} }}'


def network():
    return model("t = MatMul(x, w) y = Softmax(t)", w=np.eye(3))


def with_weight(**fields):
    proto = network()
    proto.graph.initializer[0].CopyFrom(TensorProto(name="w", **{"data_type": 1} | fields))
    return proto


def external(location, **more):
    entries = [
        {"key": key, "value": value} for key, value in {"location": location, **more}.items()
    ]
    return with_weight(dims=[3, 3], data_location=TensorProto.EXTERNAL, external_data=entries)


def sparse(dims, index):
    proto = model("y = Add(x, w)")
    parts = (
        numpy_helper.from_array(np.ones(1, "f4"), "w"),
        numpy_helper.from_array(np.array([index])),
    )
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, dims))
    return proto


def calling(depth, body):
    functions = [FUNCTION.format(n, body.format(n + 1)) for n in range(depth)]
    return model(
        "y = local.f0(x)", more=" ".join([*functions, FUNCTION.format(depth, "r = Neg(t)")])
    )


def nesting(depth):
    proto = model("y = Neg(x)", "float[N,3] x, bool c")
    graph, leaf = proto.graph, helper.make_node("Neg", ["x"], ["e"])
    for level in range(depth):
        node = graph.node[0]
        node.CopyFrom(helper.make_node("If", ["c"], node.output))
        for name in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.name = leaf.output[0] = f"{name}{level}"
            graph.node.append(leaf)
            graph.output.append(helper.make_tensor_value_info(graph.name, 1, ["N", 3]))
    return proto


def retyped(code):
    proto = network()
    proto.graph.input[0].type.tensor_type.elem_type = code
    return proto


DAMAGED = {
    "holds 20 bytes, expected 36": with_weight(dims=[3, 3], raw_data=bytes(20)),
    "holds 40 bytes, expected 36": with_weight(dims=[3, 3], raw_data=bytes(40)),
    "holds 2 entries, expected 9": with_weight(dims=[3, 3], float_data=[1, 2]),
    "expected 824,633,720,832": with_weight(dims=[3, 2**36], raw_data=bytes(36)),
    "impossible shape [-3, -3]": with_weight(dims=[-3, -3], raw_data=bytes(36)),
    "impossible shape [0, ": with_weight(dims=[0, 2**62]),
    "unknown type 99": with_weight(dims=[3, 3], data_type=99, raw_data=bytes(36)),
    "unknown type 77": retyped(77),
    "outside its folder: '../data'": external("../data"),
    "outside its folder: 'link'": external("link"),
    "outside its folder: 'a\\x00'": external("a\0"),
    "gone does not exist": external("gone"),
    "#0 does not exist": external("#0"),
    "is cut short": external("data", offset="8"),
    "does not fit its 36 bytes": external("data", length="20"),
    "when dense": sparse([2**20, 2**20], 0),
    "indices of the sparse tensor": sparse([3], 3),
    "limit of 30.": nesting(31),
    "limit of 30": nesting(40),
    "limit of 30 deep": calling(31, "r = local.f{0}(t)"),
    "calls itself": calling(1, "r = local.f0(t)"),
    "more than 1,000,000 nodes": calling(28, "u = local.f{0}(t) r = local.f{0}(u)"),
    "MatMul has 1 inputs": model("y = MatMul(x)"),
    "attribute 'to'": model("y = Cast(x)"),
    "attribute 'axis' of the type INT": model("y = Softmax<axis = 1.5>(x)"),
    "not UTF-8": network().SerializeToString().replace(b"Softmax", b"Soft\xffax"),
}
MISWIRED = {
    "nothing gives a value to 'z'": model("y = Add(x, z)"),
    "cycle": model("t = Add(x, y) y = Neg(t)"),
    "Nope": model("y = Nope(x)"),
    "not a valid model": model("y = Neg(x) y = Abs(x)"),
}


@pytest.mark.parametrize("message", DAMAGED | MISWIRED)
def test_every_job_refuses_a_malformed_file(message, cli, tmp_path):
    (folder := tmp_path / "model").mkdir()
    for place in (tmp_path, folder):
        (place / "data").write_bytes(bytes(36))
    (folder / "link").symlink_to(tmp_path / "data")
    content, path, out = (DAMAGED | MISWIRED)[message], folder / "m.onnx", tmp_path / "out.onnx"
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    for job in (
        ["inspect", path],
        ["merge", path, path, "--out", out],
        ["loss", "squared", "--model", path, "--out", out],
    ):
        outcome = cli(*job)
        assert outcome.code == 2 and message in outcome.err, job
    assert not out.exists()
    if message in DAMAGED:
        with pytest.raises(UserError, match=r"model/"):
            load_model(path)


def test_models_at_the_limits_and_tensors_of_every_type_pass():
    x = np.ones((1, 3), np.float32)
    np.testing.assert_array_equal(
        run(merge(network(), nesting(30)), x=x, c=np.array(False))["y"], -x / 3
    )
    check(calling(29, "r = local.f{0}(t)"))
    proto = network()
    for code in set(TensorProto.DataType.values()) - {TensorProto.UNDEFINED, TensorProto.STRING}:
        array = np.ones(5).astype(helper.tensor_dtype_to_np_dtype(code))
        proto.graph.initializer.append(numpy_helper.from_array(array, f"raw{code}"))
        proto.graph.initializer.append(helper.make_tensor(f"typed{code}", code, [5], array))
    load_model(proto.SerializeToString())


def test_a_loss_refuses_an_output_too_large_to_trace():
    ends = (f"float[N,{2**36}] {name}" for name in "xy")
    with pytest.raises(UserError, match="past the limit"):
        losses.attach(model("y = Neg(x)", *ends), "squared")


def test_a_broken_graph_is_shown_before_it_is_refused(cli, tmp_path):
    onnx.save(model("y = Add(x, z)"), tmp_path / "m.onnx")
    outcome = cli("inspect", tmp_path / "m.onnx", "--view", "text")
    assert outcome.code == 2 and "Add(x, z)" in outcome.out


def test_flipped_bytes_give_a_result_or_a_message(tmp_path, capsys):
    body = """t = MatMul(x, w) k = Constant<value = int64[2] {-1, 3}>() s = Reshape(t, k)
        y = If(c) <then_branch = a () => (float[N,3] u) { u = Softmax<axis = 1>(s) },
                   else_branch = b () => (float[N,3] v) { v = local.f0(s) }>"""
    more = FUNCTION.format(0, "r = LeakyRelu<alpha = 0.5>(t)").replace("17", "12")
    whole = model(
        body, "float[N,3] x, bool c", opset=12, more=more, w=np.eye(3)
    ).SerializeToString()
    rng, path, newer = np.random.default_rng(0), tmp_path / "m.onnx", model("y = Neg(x)", opset=21)
    uses = [check, inspect_model, to_text, to_svg, to_python, lambda m: merge(m, newer)]
    refused = 0
    for _ in range(200):
        data = bytearray(whole)
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        path.write_bytes(data)
        for use in (*uses, lambda m: losses.attach(m, "squared")):
            try:
                use(str(path))
            except UserError:
                refused += 1
    assert 0 < refused < 7 * 200
