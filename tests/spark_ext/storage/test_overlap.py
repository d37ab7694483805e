"""Processes append, overwrite, read and are killed in seeded orders, against a model of the table.

Each write has a number, and adds three files with that number in them. A history is right if one
order of the writes, which respects which ended before which began, explains every read.
"""

import json
import multiprocessing
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pyarrow as pa
import pytest
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.ml.data import Reader
from ndspark.spark_ext import UserError, files, read_table, write_table
from ndspark.spark_ext.rikai.writer import RikaiWriter
from ndspark.spark_ext.storage import leases
from ndspark.spark_ext.storage.catalog import open_table
from ndspark.spark_ext.storage.write_locks import write_lock
from tests.conftest import DELTA_FORMAT

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["ndspark.ml.data", "ndspark.spark_ext", "pandas", "pytest"])


def write(uri, mode, column, number):
    """Do what Spark does for `format("rikai")`, which needs no JVM."""
    writer = RikaiWriter(uri, T.StructType().add(column, T.LongType()), mode == "overwrite", 2**20)
    writer.commit([writer.write(iter([pa.record_batch({column: [number]})])) for _ in range(3)])


def read(uri):
    batches = list(Reader(uri))
    (column,) = batches[0]
    return column, sorted(int(n) for batch in batches for n in batch[column])


def work(uri, log, seed, modes):
    rng = random.Random(seed)
    with open(log, "a", buffering=1) as file:
        for number in count(seed * 1000):
            mode, column = rng.choice(modes), rng.choice("aaab")
            print(json.dumps([number, time.monotonic(), mode, column]), file=file)
            try:
                outcome = read(uri) if mode == "read" else write(uri, mode, column, number)
            except Exception as error:
                outcome = f"{type(error).__name__}: {error}"
            print(json.dumps([number, time.monotonic(), outcome]), file=file)


def history(log):
    events = {}
    for number, at, *facts in map(json.loads, log.read_text().splitlines()):
        if number in events:
            events[number] |= {"end": at, "outcome": facts[0]}
        else:  # a write that was killed may or may not have landed
            started = {"start": at, "end": float("inf"), "outcome": None}
            events[number] = started | {"mode": facts[0], "column": facts[1]}
    return events


def check(events):
    failed = {n: e["outcome"] for n, e in events.items() if isinstance(e["outcome"], str)}
    for number, message in failed.items():
        excuse = {"append": "cannot append", "read": "is missing"}.get(events[number]["mode"], "?")
        assert message.startswith("UserError") and excuse in message, message
    writes = {n: e for n, e in events.items() if e["mode"] != "read" and n not in failed}
    reads = [
        e for n, e in events.items() if e["mode"] == "read" and e["outcome"] and n not in failed
    ]
    by_base = {}
    for seen in reads:
        column, numbers = seen["outcome"]
        held = set(numbers)
        assert numbers == sorted([*held] * 3), "part of a write"
        assert held <= writes.keys(), "a write that was refused"
        (base,) = [n for n in held if writes[n]["mode"] == "overwrite"]
        assert {writes[n]["column"] for n in held} == {column}
        assert all(writes[n]["end"] >= writes[base]["start"] for n in held), "an older append"
        between = [
            n
            for n, e in writes.items()
            if writes[base]["end"] < e["start"] and e["end"] < seen["start"]
        ]
        assert held >= set(between), "a write that had ended is lost"
        by_base.setdefault(base, []).append((held, seen))
    for states in by_base.values():
        for held, seen in states:
            for other, later in states:
                assert held <= other or (other <= held and later["start"] < seen["end"])
    return len(reads), len(writes)


def run(uri, log, seed, modes, rounds):
    rng, seeds = random.Random(seed), count(1 + 100 * seed)
    write(uri, "overwrite", "a", 0)
    log.write_text('[0, 0, "overwrite", "a"]\n[0, 0, null]\n')

    def started(modes):
        process = _PROCESSES.Process(target=work, args=(uri, log, next(seeds), modes), daemon=True)
        process.start()
        return process

    roles = [["read"], modes, modes]
    processes = [started(role) for role in roles]
    try:
        for _ in range(rounds):
            goal, deadline = log.read_bytes().count(b"\n") + rng.randrange(8, 40), time.time() + 60
            while log.read_bytes().count(b"\n") < goal:
                assert time.time() < deadline, "every process is stuck"
                time.sleep(0.01)
            processes[victim := rng.randrange(1, 3)].kill()
            processes[victim].join()
            processes[victim] = started(roles[victim])
    finally:
        for process in processes:
            process.kill()
            process.join()
    last = {"mode": "read", "start": time.monotonic(), "end": float("inf"), "outcome": read(uri)}
    return check(history(log) | {-1: last})


@pytest.mark.parametrize("seed", range(int(os.environ.get("NDSPARK_SEEDS", "2"))))
def test_on_disk(tmp_path, seed):
    modes = ["append"] * 4 + ["overwrite", "read"]
    reads, writes = run(str(tmp_path / "t"), tmp_path / "log", seed, modes, rounds=12)
    assert reads > 3 and writes > 3


def test_write_locks_on_s3(s3, monkeypatch):
    """Two first writes, then updates that each depend on the last, past a dead writer's lease."""
    monkeypatch.setattr(leases, "LEASE_SECONDS", 3.0)
    uri = s3.uri() + "/t"
    files.write_bytes(f"{uri[:-2]}/.t.turn-{'0' * 32}", b"")

    def extend(_):
        with write_lock(uri):
            write(uri, "append", "a", read(uri)[1][-1] + 1)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: write(uri, "append", "a", 0), range(2)))
        list(pool.map(extend, range(3)))
    assert read(uri) == ("a", [0] * 6 + sorted([1, 2, 3] * 3))
    assert list(files.children(uri[:-2])) == ["t"]


def test_a_listing_of_s3_that_an_append_overtakes(s3, monkeypatch):
    uri, walk, torn = s3.uri() + "/t", files.walk, []
    write(uri, "append", "a", 0)

    def slow_walk(folder):
        if torn:
            return walk(folder)
        torn.append(before := walk(folder))
        write(uri, "append", "a", 1)
        return before | dict([item for item in walk(folder).items() if item[0] not in before][:1])

    monkeypatch.setattr(files, "walk", slow_walk)
    assert open_table(uri).rows == 6


@pytest.mark.parametrize("format", ["parquet", DELTA_FORMAT])
def test_an_overwrite_waits_for_an_append_that_has_begun(spark, tmp_path, caplog, format):
    table, began, go = tmp_path / "t", tmp_path / "began", tmp_path / "go"
    write_table(spark.range(1), table, format=format)

    @F.udf("long")
    def held(n):
        began.touch()
        while not go.exists():
            time.sleep(0.02)
        return n

    with ThreadPoolExecutor(2) as pool:
        slow = spark.range(1, numPartitions=1).select(held("id").alias("id"))
        try:
            append = pool.submit(write_table, slow, table, mode="append")
            while not began.exists() and not append.done():
                time.sleep(0.02)
            other = spark.sql("SELECT 'new' k, 1 p")
            overwrite = pool.submit(write_table, other, table, mode="overwrite", partition_by=["p"])
            while "waiting for another" not in caplog.text and not overwrite.done():
                time.sleep(0.02)
            assert open_table(table).schema.names == ["id"]
        finally:
            go.touch()
        append.result(), overwrite.result()
    assert read_table(spark, table).collect() == [("new", 1)]


@pytest.mark.parametrize(("mode", "expected"), [("append", [0] * 3), ("overwrite", [1] * 3)])
def test_spark_reads_one_state_whatever_lands_after_the_listing(
    spark, tmp_path, monkeypatch, mode, expected
):
    from ndspark.spark_ext.spark import tables

    write(uri := str(tmp_path / "t"), "append", "a", 0)

    def overtaken(*arguments):
        monkeypatch.undo()
        table = open_table(*arguments)
        write(uri, mode, "a", 1)
        return table

    monkeypatch.setattr(tables, "open_table", overtaken)
    assert [row.a for row in read_table(spark, uri).collect()] == expected


def test_only_one_of_two_first_writes_creates_the_table(spark, tmp_path):
    def create(n):
        try:
            return write_table(spark.range(n, n + 1), tmp_path / "t") or n
        except UserError:
            return None

    with ThreadPoolExecutor(2) as pool:
        (winner,) = filter(None, pool.map(create, (1, 2)))
    assert read_table(spark, tmp_path / "t").collect() == [(winner,)]
