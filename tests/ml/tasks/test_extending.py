"""A new task is one module, `compass.py`, and one line that lists it."""

import numpy as np
import pytest
from pyspark import cloudpickle

import ndspark as nd
from ndspark.compress import compress
from ndspark.ml import tasks
from tests.compress import zoo
from tests.ml.tasks import compass

X = zoo.normal(1500, 32)


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    monkeypatch.setattr(tasks, "TASKS", [*tasks.TASKS, compass.Compass()])


@pytest.fixture(scope="module")
def df(spark):
    cloudpickle.register_pickle_by_value(compass)  # Executors get ndspark, but not its tests.
    truth = angles(network(), X) + 0.5 + 2 * np.pi
    rows = [(n, nd.view(X[n]), float(truth[n])) for n in range(200)]
    yield spark.createDataFrame(rows, ["id", "x", "truth"])
    cloudpickle.unregister_pickle_by_value(compass)


def network(offset=0.0):
    return zoo.build(
        """g (float[N, 32] x) => (float[N, 1] y) {
            up = MatMul(x, w1) a = Tanh(up) down = MatMul(a, w2) y = Add(down, offset) }""",
        w1=zoo.weight((32, 96), decay=0.6) / 2,
        w2=zoo.normal(96, 1),
        offset=np.float32([offset]),
    )


def exported(offset=0.0):
    return nd.export(network(offset), task="compass")


def angles(model, x):
    return zoo.run(model, {"x": x})[0][:, 0]


def test_predict_gives_its_answer(df):
    found = [row.angle for row in nd.predict(df, exported()).orderBy("id").collect()]
    raw = angles(network(), X[:200])
    assert raw.min() < 0
    np.testing.assert_allclose(found, raw % (2 * np.pi), atol=1e-5)


def test_evaluate_takes_its_metric(df):
    found = nd.evaluate(df, exported(), label="truth")
    assert found["circular_error"] == pytest.approx(1 - np.cos(0.5), abs=1e-5)


@pytest.mark.parametrize(("offset", "agreement"), [(2 * np.pi + 0.05, 1), (0.2, 0)])
def test_compare_takes_its_agreement(df, offset, agreement):
    result = nd.compare(df, exported(), exported(offset), max_drop=5)
    metrics = result.report["metrics"]
    assert list(metrics) == ["agreement", "divergence"]
    assert (metrics["agreement"]["candidate"], result.passed) == (agreement, bool(agreement))
    assert metrics["divergence"]["candidate"] == pytest.approx(1 - np.cos(offset), abs=1e-5)


def test_compress_plans_gates_and_distils_by_it():
    result = compress(exported(), max_drop=5, data=X, distill=500)
    report, fresh = result.report, zoo.normal(2000, 32, seed=1)
    assert (report["score"], report["output"]) == ("circular", "angle")
    assert report["after"]["parameters"] < 0.7 * report["before"]["parameters"]
    gaps = np.abs(angles(result.model, fresh) - angles(network(), fresh))
    assert np.mean(gaps > compass.TOLERANCE) < 0.05

    report = (result := compress(exported(), keep=0.12, data=X, held_out=1000)).report
    held_out = X[np.random.default_rng(0).permutation(len(X))[500:]]
    gaps = np.abs(angles(result.model, held_out) - angles(network(), held_out))
    assert 5 < report["after"]["agreement"] < 95
    assert report["after"]["agreement"] == pytest.approx(100 * np.mean(gaps < compass.TOLERANCE))
