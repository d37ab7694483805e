"""A buffered model runs as the model that protobuf parses, and refuses what that refuses."""

import pickle

import numpy as np
import onnx
import pytest

from ndspark.ml.graph.model import loading
from ndspark.ml.graph.model.buffered import BufferedModel
from ndspark.ml.graph.running import runtime
from ndspark.spark_ext.errors import UserError
from tests.ml.feeding.models import parsed

TABLE = np.random.default_rng(0).normal(size=(40, 20)).astype("f4")
FEEDS = {"ids": np.array([3, 39])}


def lookup():
    """Return a model with a large initialiser, a small one, and a large constant in a subgraph."""
    model = parsed(
        """(int64[N] ids) => (float[N,20] y) {
        rows = Gather(table, ids)
        more = If(yes) <then_branch = a () => (float[N,20] t) { t = Gather(inner, ids) },
                        else_branch = b () => (float[N,20] e) { e = Neg(rows) }>
        y = Add(rows, more) }""",
        table=TABLE,
        yes=True,
    )
    branch = model.graph.node[1].attribute[0].g
    branch.initializer.append(onnx.numpy_helper.from_array(2 * TABLE, "inner"))
    return model


def assert_looks_up(session):
    np.testing.assert_allclose(session.run(None, FEEDS)[0], 3 * TABLE[FEEDS["ids"]], rtol=1e-6)


@pytest.mark.parametrize("form", ["model", "bytes", "file", "data file", "data files"])
def test_every_form_of_a_model_runs_and_is_pickled(form, tmp_path):
    path = tmp_path / "m.onnx"
    storage = {"save_as_external_data": "data" in form, "size_threshold": 0}
    onnx.save(lookup(), path, all_tensors_to_one_file=form != "data files", **storage)
    source = {"model": lookup(), "bytes": lookup().SerializeToString()}.get(form, path)
    model = BufferedModel.read(source)
    assert model.outline.ByteSize() < 2 * TABLE.nbytes
    session, pickled = runtime.make_session(model), pickle.dumps(model)
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    assert_looks_up(session)
    assert_looks_up(runtime.make_session(pickle.loads(pickled)))


def test_only_writing_to_the_file_spoils_the_buffers(tmp_path):
    onnx.save(lookup(), tmp_path / "a.onnx")
    onnx.save(lookup(), tmp_path / "b.onnx")
    deleted, written = (BufferedModel.read(tmp_path / name) for name in ("a.onnx", "b.onnx"))
    (tmp_path / "a.onnx").unlink()
    (tmp_path / "b.onnx").rename(tmp_path / "c.onnx").write_bytes(b"new")
    assert_looks_up(runtime.make_session(pickle.loads(pickle.dumps(deleted))))
    with pytest.raises(UserError, match=r"b\.onnx has changed since it was loaded"):
        pickle.dumps(written)


def test_damaged_bytes_are_read_or_refused_as_by_the_ordinary_parser():
    def outcome(read, data):
        try:
            read(data)
        except UserError as error:
            return str(error)

    rng = np.random.default_rng(0)
    whole = parsed("(float[N] x) => (float[N] y) { y = Add(x, w) }", w=TABLE[0]).SerializeToString()
    for _ in range(400):
        data = bytearray(whole[: rng.choice([len(whole), rng.integers(1, len(whole))])])
        data[rng.integers(len(data))] = rng.integers(256)
        data = bytes(data)
        assert outcome(BufferedModel.read, data) == outcome(loading.load_model, data)
