"""Sums in a tree, and the account of where the time went."""

import functools
import operator
import pickle
import random
from collections import Counter

import numpy as np
import pytest

from ndspark.compress import compress
from ndspark.compress.analysis import sensitivity
from ndspark.compress.analysis.moments import Moments, merge_moments
from ndspark.compress.execution import runner, stage_timings
from ndspark.compress.execution.aggregation import ROOT, PartialSums, ResultTask, TreeAggregation
from ndspark.compress.execution.runner import TaskRunner
from tests.compress import zoo


def named(numbers):
    """The key "odd" skips the even shards, and "none" has no value."""
    for number in numbers:
        yield from ((number, "all", f"{number}"), (number, "none", None))
        yield from [(number, "odd", f"{number}")] * (number % 2)


def bracketed(left, right):
    return f"({left} {right})"


def folded(one, shards):
    keys = [["all"], ["odd", "all", "none"], []]
    return one.tree_aggregate(
        TreeAggregation(shards, named, bracketed), [ResultTask(needs, dict) for needs in keys]
    )


@pytest.mark.parametrize("width", [1, 2, 3, 64])
def test_the_order_of_a_sum_is_the_same_on_any_number_of_cores(width):
    whole = "((0 1) (2 (3 4)))"
    expected = [{"all": whole}, {"all": whole, "odd": "(1 3)", "none": None}, {}]
    assert folded(TaskRunner(width), 5) == expected
    for shards in (1, 2, 7, 12, 33):
        found = folded(TaskRunner(width), shards)
        assert found == folded(TaskRunner(1), shards)
        assert found[0]["all"].replace("(", "").replace(")", "").split() == [
            *map(str, range(shards))
        ]


def test_branches_may_arrive_in_any_order():
    tree = TreeAggregation(21, named, bracketed)
    parts = [
        (key, node, value) for node in range(8, 16) for key, value in tree.climb(node, Counter())
    ]
    for seed in range(5):
        sums = PartialSums(tree, ROOT)
        for part in random.Random(seed).sample(parts, len(parts)):
            sums.add(*part)
        assert sums.totals() == folded(TaskRunner(1), 21)[1]


def test_a_task_for_later_runs_once_with_a_fold_or_without():
    one, calls = TaskRunner(2), []
    first = one.defer(lambda: calls.append(1) or "first")
    assert folded(one, 2)[0] == {"all": "(0 1)"}
    assert calls == [1]
    second = one.defer(functools.partial(operator.add, 1, 1))
    assert (first(), second(), second(), calls) == ("first", 2, 2, [1])


@pytest.mark.parametrize("runs", [True, False])
def test_the_result_is_the_same_on_any_number_of_cores(monkeypatch, runs):
    monkeypatch.setattr(sensitivity, "can_afford_runs", lambda *_: runs)
    data, found = zoo.normal(1200, 3, 8, 8), []
    for cores in (1, 5):
        monkeypatch.setattr(runner.os, "cpu_count", lambda cores=cores: cores)
        found.append(compress(zoo.resnet(), keep=0.4, int8=True, data=data))
    assert found[0].model == found[1].model
    tasks = [{name: s["tasks"] for name, s in one.report["stages"].items()} for one in found]
    assert tasks[0] == tasks[1]
    assert min(tasks[0][name] for name in ("influence", "sensitivity", "fit", "int8")) > 4


def test_the_estimate_shares_each_round_among_the_cores(monkeypatch):
    clock = iter([0, 1, 2, 3, 40, 50])  # a stage opens, one within it takes 1, and it waits 37
    monkeypatch.setattr(stage_timings.time, "perf_counter", lambda: next(clock))
    book = stage_timings.StageTimings()
    with book.stage("outer"):
        with book.stage("inner"):
            pass
        with book.waiting():
            book.record_round([3.0] * 20, 2)
            book.record_round([5.0, 1.0], 2)
    assert book.seconds == {"outer": 49, "inner": 1}
    assert book.facts()["outer"] == {
        "driver_seconds": 12,
        "overhead_seconds": 37 - 30 - 5,
        "task_seconds": 66,
        "tasks": 22,
        "longest_task": 5,
        "estimate": {"1": 14 + 66, "10": 14 + 6 + 5, "100": 14 + 3 + 5},
    }


@pytest.mark.parametrize(
    ("task_spans", "overhead"),
    [
        ([], 20),
        ([("a", 0, 1), ("a", 1, 2)], 0),
        ([("a", 0, 9), ("a", 1, 2), ("a", 3, 4)], 15),
        ([("a", 0, 1), ("b", 5, 6)], 15),
        ([("a", 0, 1)] * 5, 20),
    ],
)
def test_a_round_is_shared_among_no_more_cores_than_ran_together(monkeypatch, task_spans, overhead):
    clock = iter([0, 0, 30, 30])
    monkeypatch.setattr(stage_timings.time, "perf_counter", lambda: next(clock))
    book = stage_timings.StageTimings()
    book.task_spans += task_spans
    with book.stage("only"), book.waiting():
        book.record_round([5.0] * 6, 3)
    assert book.facts()["only"]["overhead_seconds"] == overhead


def test_moments_are_exact_after_merging_and_travelling():
    rows = zoo.normal(2, 90, 300) + np.arange(90, dtype="f4")[:, None] / 30
    parts = [
        Moments.from_patches(part.copy(), None, np.ones(30, "f4"))
        for part in np.split(rows, 3, axis=1)
    ]
    total = functools.reduce(merge_moments, parts)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(total)).scatter, total.scatter)
    assert len(pickle.dumps(total)) < 0.9 * total.scatter.nbytes
    for found, group in zip(total.scatter, rows, strict=True):
        np.testing.assert_allclose(found / 90, np.cov(group.T, bias=True), atol=1e-5)
