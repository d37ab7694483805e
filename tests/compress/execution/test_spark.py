"""The compressor on real Spark, through a table on disk."""

import operator
import os
from contextlib import closing

import numpy as np
import pytest
from pyspark import SparkFiles

from ndspark.compress import compress
from ndspark.compress.execution import shuffle
from ndspark.compress.execution.aggregation import ResultTask, TreeAggregation
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.execution.spark import SparkRunner
from ndspark.compress.execution.spark_broadcast import SparkBroadcast
from ndspark.compress.execution.spill_file import ActivationSpillFile
from ndspark.compress.execution.table import UserTable
from ndspark.spark_ext import read_table, view, write_table
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import ship
from tests.compress import zoo
from tests.compress.recover.test_crops import pictures
from tests.compress.recover.test_fewer_positions import classifier, encoder, texts

MODEL = zoo.mlp()
DATA = zoo.labelled(MODEL)


@pytest.fixture(scope="module")
def table(spark, tmp_path_factory):
    """Sorted by label, with a null row, an empty one and a repeated one."""
    order = np.argsort(DATA["y"])
    rows = [(view(DATA["x"][index]), int(DATA["y"][index])) for index in order]
    path = str(tmp_path_factory.mktemp("compress") / "table")
    rows += [rows[0], (None, 3), (view(DATA["x"][0, :0]), 3)]
    write_table(spark.createDataFrame(rows, ["a.b", "y"]), path)
    return path


def test_the_sample_spans_a_sorted_table_whatever_its_partitions(spark, table):
    def sample(frame, limit, seed=0):
        source = UserTable(frame).scan(spark)
        count, rows = source.sample(["a.b"], "y", limit, seed)
        found = [(row["a.b"].tobytes(), row["y"]) for row in rows]
        assert len(found) == count
        return found

    first = sample(table, 100)
    assert first == sample(read_table(spark, table).repartition(3), 100)
    labels = np.array([label for _, label in first])
    assert abs(labels.mean() - DATA["y"].mean()) < 3 * DATA["y"].std() / 10
    everything = sample(table, 10_000, seed=1)
    assert sorted(everything) == sorted(
        zip(map(np.ndarray.tobytes, DATA["x"]), DATA["y"], strict=True)
    )
    assert everything[:100] != first


def test_executors_give_what_this_process_does(spark):
    here, there = (compress(MODEL, keep=0.3, data=DATA, label="y", spark=s) for s in (None, spark))
    assert there.model == here.model
    assert there.report["layers"] == here.report["layers"]
    assert there.report["after"]["accuracy"] == here.report["after"]["accuracy"]


def error_of(model):
    return zoo.relative_error(*(zoo.run(one, {"x": DATA["x"]}) for one in (model, MODEL)))


def test_eval_func_runs_on_executors_with_its_module(spark):
    driver = os.getpid()

    def score(model):
        assert os.getpid() != driver
        return -error_of(model)

    result = compress(MODEL, keep=0.7, only=["two"], eval_func=score, spark=spark)
    assert result.report["after"]["eval_func"] == pytest.approx(-error_of(result.model))


def test_a_mistake_found_on_an_executor_is_a_short_message(spark):
    with pytest.raises(UserError, match=r"^eval_func returned 'high', expected a number\.$"):
        compress(MODEL, keep=0.5, eval_func=lambda model: "high", spark=spark)


def test_nan_in_a_plain_column_is_not_taken_for_null(spark):
    frame = spark.createDataFrame([(x.tolist(), np.nan) for x in DATA["x"][:9]], ["x", "y"])
    with pytest.raises(UserError, match="column 'y' holds NaN"):
        compress(MODEL, keep=0.5, data=frame, label="y")


def test_ragged_list_columns(spark):
    rows = [(ids.tolist(), [1] * len(ids)) for ids in zoo.sentences(150)["ids"]]
    frame = spark.createDataFrame([*rows, ([], [])], "ids array<int>, attention_mask array<int>")
    report = compress(zoo.transformer(), keep=0.8, data=frame, only=["tokens"]).report
    assert report["rows"] == {"fit": 100, "held_out": 50}
    assert report["after"]["cosine"] > 0.999


def test_a_tree_of_several_shuffles_adds_as_this_process_does(spark, monkeypatch):
    """Each level has a shuffle of its own, and each value several pieces."""
    monkeypatch.setattr(SparkRunner, "parallelism", 4)
    monkeypatch.setattr(shuffle, "_LEVELS_PER_SHUFFLE", 1)
    rows = np.random.default_rng(0).normal(size=(3, 2, 530_000))

    def tree_aggregate(runner):
        sent = runner.broadcast(rows)

        def compute(numbers):
            return ((n, key, sent.open()[n, key]) for n in numbers for key in (0, 1))

        result_tasks = [ResultTask(keys, dict) for keys in ([1], [], [0, 1])]
        return runner.tree_aggregate(
            TreeAggregation(len(rows), compute, operator.add), result_tasks
        )

    with closing(SparkRunner(spark)) as there:
        found = tree_aggregate(there)
    assert len(there.timings.task_spans) >= 4 + 4 + 3  # the tasks that sum, merge and finish
    assert there.timings.peak_concurrency <= 2  # the session's cores, not the four that it names
    np.testing.assert_equal(found, tree_aggregate(TaskRunner(1)))
    np.testing.assert_allclose(found[0][1], rows[:, 1].sum(axis=0), atol=1e-14)


def test_what_was_broadcast_is_released_on_both_sides(spark):
    def held(broadcast, asking=None):
        """Say whether the executor has a copy of the file, and whether the driver has."""
        name = broadcast.shipped_file.name
        there = (asking or runner).run(lambda: os.path.exists(SparkFiles.get(name)))
        return there, os.path.getsize(os.path.join(ship._outbox().name, name)) > 0

    def write_spill():
        with (spill := ActivationSpillFile("kept")).writing() as add:
            add(1)
        return spill._path

    runner = SparkRunner(spark)
    kept = runner.broadcast(np.arange(5))
    with runner.broadcast_scope():
        scoped = runner.broadcast(np.arange(4))
        assert runner.run(lambda: scoped.open().sum()) == 6
        assert held(scoped) == (True, True)
    assert (held(scoped), held(kept)) == ((False, False), (True, True))
    spill = runner.run(write_spill)
    assert spill.exists()
    runner.close()
    with closing(SparkRunner(spark)) as other:
        assert held(kept, other) == (False, False)
    assert not spill.parent.exists()


def test_only_tasks_open_broadcast_values(spark, monkeypatch):
    """Over Spark Connect the driver cannot read them. The workers do not see this patch."""
    monkeypatch.setattr(SparkBroadcast, "open", lambda _: pytest.fail("the driver opened a value"))
    options = {"keep": 0.5, "budget": "macs", "rows": 16, "held_out": 32, "spark": spark}
    for model, data in ((encoder(), texts(48)), (classifier(), pictures(48, side=32))):
        report = zoo.even_if_failed(model, data=data, **options).report
        assert report["after"]["macs"] <= 0.5 * report["before"]["macs"]
