"""The account of where a job's time went, on a made-up clock."""

import pytest

from ndspark.compress.execution import stage_timings


def test_the_estimate_shares_each_round_among_the_cores(monkeypatch):
    clock = iter([0, 1, 2, 3, 40, 50])  # a stage opens, one within it takes 1, and it waits 37
    monkeypatch.setattr(stage_timings.time, "perf_counter", lambda: next(clock))
    timings = stage_timings.StageTimings()
    with timings.stage("outer"):
        with timings.stage("inner"):
            pass
        with timings.waiting():
            timings.record_round([3.0] * 20, 2)
            timings.record_round([5.0, 1.0], 2)
    assert timings.seconds == {"outer": 49, "inner": 1}
    assert timings.facts()["outer"] == {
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
    timings = stage_timings.StageTimings()
    timings.task_spans += task_spans
    with timings.stage("only"), timings.waiting():
        timings.record_round([5.0] * 6, 3)
    assert timings.facts()["only"]["overhead_seconds"] == overhead
