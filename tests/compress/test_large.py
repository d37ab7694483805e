"""Models past 2 GB, as small ones with the thresholds lowered."""

import gc
import pickle
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from ndspark.compress import compress
from ndspark.compress.graph import storage
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.graph.prepare import prepare
from ndspark.ml.graph.model import linked, loading, mapped, weights
from ndspark.ml.graph.running import runtime
from ndspark.spark_ext.errors import UserError
from tests.compress import zoo

IMAGES = zoo.normal(120, 3, 8, 8)


@pytest.fixture
def lower(monkeypatch, tmp_path):
    """Return what lowers the thresholds, and gives the folder of the temporary files."""
    (scratch := tmp_path / "scratch").mkdir()

    def lowered(limit=8000):
        monkeypatch.setattr(tempfile, "tempdir", str(scratch))
        monkeypatch.setattr(mapped, "LARGE_MODEL_BYTES", 2048)
        monkeypatch.setattr(storage, "gc", SimpleNamespace(collect=int))  # it would be called often
        monkeypatch.setattr(weights, "ONE_FILE_BYTES", limit)
        return scratch

    return lowered


def external(model, folder):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(
        copy, path := folder / "large.onnx", save_as_external_data=True, location="large.data"
    )
    return path


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (zoo.resnet, {"keep": 0.4, "data": IMAGES, "int8": True}),
        (zoo.transformer, {"keep": 0.7, "data": zoo.sentences(100)}),
        (zoo.mlp, {"keep": 0.5}),
    ],
)
def test_weights_in_files_give_the_result_of_weights_in_memory(make, options, lower, tmp_path):
    model = make()
    expected, scratch = compress(model, **options), lower()
    found = compress(external(model, tmp_path), **options)
    assert found.report["layers"] == expected.report["layers"]
    for name, array in zoo.stored(expected.model).items():
        np.testing.assert_array_equal(zoo.stored(found.model)[name], array)
    assert found.report["plain_int8"] is None
    onnx.checker.check_model(found.model, full_check=True)
    gc.collect()
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("limit", [3000, 10**6])
def test_a_budget_of_bytes_holds_for_the_files_that_are_saved(lower, tmp_path, limit):
    lower(limit)
    result = compress(zoo.mlp(), keep=0.9, budget="bytes", data=zoo.normal(100, 32))
    loading.save_model(result.model, tmp_path / "out.onnx")
    sizes = [file.stat().st_size for file in tmp_path.glob("out.onnx*")]
    assert len(sizes) == (2 if limit == 3000 else 1)
    assert sum(sizes) <= result.report["after"]["bytes"] <= 0.9 * result.report["before"]["bytes"]
    assert zoo.stored(onnx.load(tmp_path / "out.onnx")).keys() == zoo.stored(result.model).keys()
    assert loading.load_model(tmp_path / "out.onnx") == result.model


def test_executors_map_a_large_model_and_score_it_whole(spark, lower):
    def size(model):
        return float(sum(len(tensor.raw_data) for tensor in model.graph.initializer))

    options = {"keep": 0.8, "only": ["two"], "data": zoo.normal(100, 32), "eval_func": size}
    expected = compress(zoo.mlp(), **options)
    lower()
    found = compress(zoo.mlp(), spark=spark, **options)
    assert found.model == expected.model
    assert found.report["after"]["eval_func"] == size(found.model)


def test_a_part_refers_to_only_its_own_weights_and_holds_none(lower):
    lower()
    original = loading.load_linked(zoo.mlp())
    network, x = prepare(original.model), {"x": zoo.normal(3, 32)}
    first = network.nodes[0].output[0]
    stored = [t for t in network.extract(x, [first]).graph.initializer if len(t.dims) == 2]
    assert [(len(t.raw_data), t.data_location) for t in stored] == [(0, onnx.TensorProto.EXTERNAL)]
    (found,) = PartialSession(network, network.outputs)(x).values()
    np.testing.assert_allclose(found, zoo.run(zoo.mlp(), x)[0], rtol=1e-5, atol=1e-6)
    assert linked.load_weights(pickle.loads(pickle.dumps(original)).model) == zoo.mlp()


def test_mapped_pages_are_let_go(tmp_path, monkeypatch):
    def resident():
        entry = Path("/proc/self/smaps").read_text().partition(mapped.locate(arrays[0])[0])[2]
        return 1024 * int(entry.partition("Rss:")[2].split()[0])

    monkeypatch.setattr(mapped, "LARGE_MODEL_BYTES", 2**22)
    arrays = mapped.spill_arrays([np.full(2**21, n, np.uint8) for n in range(16)])
    for number, array in enumerate(arrays):
        mapped.record_read(array.nbytes)
        assert (array == number).all()
        assert 0 < resident() <= 2**23


def test_a_model_cannot_name_a_file_outside_its_folder_to_a_session(tmp_path):
    model = onnx.load(external(zoo.mlp(), tmp_path), load_external_data=False)
    for entry in (e for t in model.graph.initializer for e in t.external_data):
        if entry.key == "location":
            entry.value = str(tmp_path / "large.data").lstrip("/")
    with pytest.raises(UserError, match="cannot load"):
        runtime.make_session(model)
