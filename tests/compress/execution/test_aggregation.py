"""Tree aggregations give the same sums on any number of cores."""

import functools
import operator
import random
from collections import defaultdict

import pytest

from ndspark.compress import compress
from ndspark.compress.analysis import sensitivity
from ndspark.compress.execution import runner
from ndspark.compress.execution.aggregation import ROOT, PartialSums, ResultTask, TreeAggregation
from ndspark.compress.execution.runner import TaskRunner
from tests.compress import zoo


def shard_names(numbers):
    """The key "odd" skips the even shards, and "none" has no value."""
    for number in numbers:
        yield number, "all", f"{number}"
        yield number, "none", None
        if number % 2:
            yield number, "odd", f"{number}"


def bracketed(left, right):
    """A merge whose result shows the order of the additions."""
    return f"({left} {right})"


def aggregate(task_runner, shards):
    key_lists = [["all"], ["odd", "all", "none"], []]
    return task_runner.tree_aggregate(
        TreeAggregation(shards, shard_names, bracketed),
        [ResultTask(keys, dict) for keys in key_lists],
    )


@pytest.mark.parametrize("threads", [1, 2, 3, 64])
def test_the_order_of_a_sum_is_the_same_on_any_number_of_cores(threads):
    whole = "((0 1) (2 (3 4)))"
    expected = [{"all": whole}, {"all": whole, "odd": "(1 3)", "none": None}, {}]
    assert aggregate(TaskRunner(threads), 5) == expected
    for shards in (1, 2, 7, 12, 33):
        results = aggregate(TaskRunner(threads), shards)
        assert results == aggregate(TaskRunner(1), shards)
        assert results[0]["all"].replace("(", "").replace(")", "").split() == [
            *map(str, range(shards))
        ]


def test_subtrees_may_arrive_in_any_order():
    aggregation = TreeAggregation(21, shard_names, bracketed)
    parts = [
        (key, node, value)
        for node in range(8, 16)
        for key, value in aggregation.sum_subtree(node, defaultdict(float))
    ]
    for seed in range(5):
        sums = PartialSums(aggregation, ROOT)
        for part in random.Random(seed).sample(parts, len(parts)):
            sums.add(*part)
        assert sums.totals() == aggregate(TaskRunner(1), 21)[1]


def test_a_deferred_task_runs_once_with_an_aggregation_or_without():
    task_runner, calls = TaskRunner(2), []
    first = task_runner.defer(lambda: calls.append(1) or "first")
    assert aggregate(task_runner, 2)[0] == {"all": "(0 1)"}
    assert calls == [1]
    second = task_runner.defer(functools.partial(operator.add, 1, 1))
    assert (first(), second(), second(), calls) == ("first", 2, 2, [1])


@pytest.mark.parametrize("runs", [True, False])
def test_the_result_is_the_same_on_any_number_of_cores(monkeypatch, runs):
    monkeypatch.setattr(sensitivity, "can_afford_runs", lambda *_: runs)
    data, results = zoo.normal(1200, 3, 8, 8), []
    for cores in (1, 5):
        monkeypatch.setattr(runner.os, "cpu_count", lambda cores=cores: cores)
        results.append(compress(zoo.resnet(), keep=0.4, int8=True, data=data))
    assert results[0].model == results[1].model
    tasks = [
        {name: stage["tasks"] for name, stage in result.report["stages"].items()}
        for result in results
    ]
    assert tasks[0] == tasks[1]
    assert min(tasks[0][name] for name in ("influence", "sensitivity", "fit", "int8")) > 4
