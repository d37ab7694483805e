"""Loaders against a real S3 server, with and without faults."""

import contextlib
import json
import os
import pickle
import threading

import deltalake
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from torch.utils.data import DataLoader

from ndspark.ml.data import Reader
from ndspark.ml.data.parquet import scan, sources
from ndspark.ml.torch import Dataset
from ndspark.spark_ext import UserError, files
from tests.ml.data.tables import ids_of, numbered, pictures, write
from tests.s3_server import KEYS, s3_proxy

SETTINGS = {"shuffle": True, "batch_size": 16, "memory_mb": 0.2}
SECRETS = [KEYS["AWS_ACCESS_KEY_ID"], KEYS["AWS_SECRET_ACCESS_KEY"]]


def build(location):
    return numbered(location, [70, 50, 80], (20, 20), row_group_size=10)


@pytest.fixture(scope="module")
def table(s3):
    return build(s3.uri())


@pytest.mark.parametrize("streamed", [False, True])
def test_s3_gives_the_order_of_a_copy_on_disk(table, tmp_path, monkeypatch, streamed):
    settings = SETTINGS | {"filter": pc.field("label") != 3}
    local = Reader(build(tmp_path), **settings)
    if streamed:
        monkeypatch.setattr(scan, "STREAMING_THRESHOLD", 0)
        monkeypatch.setattr(scan, "_STREAMING_STEP_BYTES", 5000)
    remote = Reader(table.replace("s3://", "s3a://"), **settings)
    remote.load_state_dict(local.state_dict())
    assert ids_of(remote) == ids_of(local)


@pytest.mark.parametrize("fault", ["503", "drop"])
def test_faults_in_the_middle_of_an_epoch_change_nothing(s3, table, fault):
    expected, armed = ids_of(Reader(table, **SETTINGS)), threading.Event()
    with s3_proxy(
        s3, fault=lambda n, *_: fault if armed.is_set() and n % 9 == 0 else None
    ) as proxy:
        reader = Reader(table, **SETTINGS)
        armed.set()
        assert ids_of(reader) == expected
    assert len(proxy.faults) >= 2


def test_row_groups_are_fetched_together_with_one_request_each(s3, table):
    requests, together = [], None

    def watch(number, method, path):
        if together:
            requests.append(method)
            with contextlib.suppress(threading.BrokenBarrierError):
                together.wait(30)  # breaks if requests come one by one

    with s3_proxy(s3, fault=watch):
        reader = Reader(table, shuffle=True)
        expected = ids_of(reader)
        together = threading.Barrier(10)
        assert ids_of(reader) == expected
    assert requests == ["GET"] * 20 and not together.broken


def test_later_epochs_and_loaders_fetch_nothing_from_a_cached_table(s3, table, tmp_path):
    requests = []
    with s3_proxy(s3, fault=lambda _, method, path: requests.append(method)):
        dataset = Dataset(table, cache=tmp_path, **SETTINGS)
        loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork")
        assert sorted(ids_of(loader)) == list(range(200))
        expected = ids_of(Reader(table, seed=1, **SETTINGS))
        reader = Reader(table, cache=tmp_path, seed=1, **SETTINGS)
        requests.clear()
        dataset.set_epoch(1)
        assert sorted(ids_of(loader)) == list(range(200)) and ids_of(reader) == expected
    assert requests == []


def test_a_rewritten_object_is_not_taken_from_the_cache(s3, tmp_path):
    uri = f"{s3.uri()}/t.parquet"
    for ids in ([1, 2, 3], [2, 1, 3]):
        assert ids_of(Reader(write(uri, {"id": ids}), cache=tmp_path)) == ids


def test_a_page_that_was_damaged_on_its_way_does_not_stay_in_the_cache(s3, tmp_path, monkeypatch):
    uri = numbered(s3.uri(), [12], (130, 130), write_page_checksum=True, write_statistics=False)
    fetch, marker = sources.RemoteSource._fetch, pictures([7], (130, 130)).tobytes()[:64]
    with monkeypatch.context() as patch:
        patch.setattr(
            sources.RemoteSource,
            "_fetch",
            lambda *asked: pa.py_buffer(bytes(fetch(*asked)).replace(marker, bytes(64))),
        )
        reader = Reader(uri, cache=tmp_path)
        with pytest.raises(UserError, match="checksum"):
            list(reader)
    assert ids_of(reader) == list(range(12))


def test_forked_workers_make_their_own_clients(table):
    dataset = Dataset(table, **SETTINGS)
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork")
    assert sorted(ids_of(dataset)) == sorted(ids_of(loader)) == list(range(200))


def test_delta_on_s3(s3, tmp_path):
    rows = pa.table({"id": range(6), "part": ["a b", "c%d"] * 3})
    deltalake.write_deltalake(tmp_path, rows, partition_by=["part"])
    deltalake.DeltaTable(tmp_path).delete("id = 2")
    uri = s3.uri()
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        files.write_bytes(f"{uri}/{path.relative_to(tmp_path)}", path.read_bytes())
    assert sorted(ids_of(Reader(uri, filter=pc.field("part") == "a b"))) == [0, 4]
    assert sorted(ids_of(Reader(uri, version=0))) == list(range(6))


@pytest.mark.parametrize(
    ("damage", "message"),
    [(files.delete, "is missing"), (lambda uri: files.write_bytes(uri, b"PAR1"), "has 4 bytes")],
)
def test_a_lost_object_is_named(s3, damage, message):
    uri = numbered(s3.uri(), [5, 5])
    reader = Reader(uri)
    damage(f"{uri}/part-0001.parquet")
    with pytest.raises(UserError, match=f"{uri}/part-0001.parquet {message}"):
        list(reader)


def test_keys_are_in_no_pickle_state_or_error(table, monkeypatch):
    dataset, reader = Dataset(table), Reader(table)
    next(iter(dataset)), next(iter(reader))
    texts = [str(pickle.dumps(dataset)), str(pickle.dumps(reader)), json.dumps(reader.state_dict())]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRETS[1] + "-wrong")
    for attempt in (lambda: list(reader), lambda: Reader(table)):
        with pytest.raises(UserError, match=table) as error:
            attempt()
        texts.append(str(error.value))
    assert not any(secret in text for secret in SECRETS for text in texts)
