"""What needs no JVM, on emulators of Google's and Azure's stores, against the same on disk."""

import os
import pickle
import random
import urllib.parse
import uuid
from concurrent.futures import ThreadPoolExecutor

import deltalake
import numpy as np
import psutil
import pyarrow as pa
import pytest
from torch.utils.data import DataLoader

from ndspark.jobs.sources.images.folder import walk_visible_files
from ndspark.ml.data import Reader
from ndspark.ml.torch import Dataset
from ndspark.spark_ext import Image, UserError, Video, files
from ndspark.spark_ext.storage import commit, leases, write_locks
from ndspark.spark_ext.storage.catalog import open_table
from ndspark.spark_ext.storage.targets import check_target
from tests.emulators import ACCOUNT, KEY
from tests.ml.data.tables import ids_of, numbered
from tests.spark_ext.media import write_video
from tests.spark_ext.storage.test_commit import ids, put
from tests.spark_ext.storage.test_overlap import read, write


@pytest.fixture(params=["gcs", "azure"])
def bucket(request):
    return request.getfixturevalue(request.param)


def copy(folder, uri):
    for path in filter(os.path.isfile, folder.rglob("*")):
        files.write_bytes(f"{uri}/{path.relative_to(folder)}", path.read_bytes())
    return uri


def shape(found):
    return {name: item.size if item.is_file else "folder" for name, item in found.items()}


def test_a_tree_looks_as_it_does_on_disk(bucket, tmp_path):
    """Beside `t` lie names that a listing gives before and after it."""
    rng, uri = random.Random(0), bucket.uri()
    names = ["t", "t-old", "t.bak", "t0", "a b", "é%20+#?=&"]
    for _ in range(14):
        folder = tmp_path.joinpath(*rng.choices(names, k=rng.randint(1, 2)))
        files.write_bytes(folder / f"{rng.choice(names)}.bin", rng.randbytes(rng.choice([0, 9])))
    files.write_bytes(tmp_path / "t" / "large", rng.randbytes(600_000))
    copy(tmp_path, uri)
    on_disk = files.walk(tmp_path)
    assert shape(files.walk(uri)) == shape(on_disk)
    assert list(walk_visible_files(uri)) == list(walk_visible_files(str(tmp_path)))
    for name, item in on_disk.items():
        there, here = f"{uri}/{name}", tmp_path / name
        assert files.info(there).type == item.type
        assert not files.exists(there + "-")
        if item.is_file:
            assert files.read_bytes(there) == here.read_bytes()
        else:
            assert shape(files.children(there)) == shape(files.children(here))
            assert shape(files.files_in(there)) == shape(files.files_in(here))
    for top in (uri, tmp_path):
        files.move(f"{top}/t/large", f"{top}/new/deep/moved")
        files.delete(f"{top}/t")
    assert shape(files.walk(uri)) == shape(files.walk(tmp_path))
    with pytest.raises(UserError, match="t/large does not exist"):
        files.read_bytes(f"{uri}/t/large")


def test_a_file_is_read_as_on_disk(bucket, tmp_path):
    rng, uri = random.Random(0), bucket.uri()
    for location in (uri, tmp_path / "a"):
        files.write_bytes(location, bytes(range(100)))
    with files.open_file(uri) as there, open(tmp_path / "a", "rb") as here:
        for offset, whence in [(0, 2), (-22, 2), (0, 1), *((rng.randrange(99), 0) for _ in "abc")]:
            assert there.seek(offset, whence) == here.seek(offset, whence)
            assert there.read(size := rng.randrange(40)) == here.read(size)
        assert (there.size(), there.read_at(5, 98), there.read_at(0, 100)) == (100, b"bc", b"")


def test_a_table_is_not_taken_for_nothing_beside_a_like_name(bucket):
    top = bucket.uri()
    put(f"{top}/t", 1)
    put(f"{top}/t-old", 2)
    with pytest.raises(UserError, match="already exists"):
        check_target(f"{top}/t", None, "error")


def test_hadoops_marker_on_azure_is_a_folder(azure):
    """It is an empty blob with the folder's own name."""
    top = azure.uri()
    for name in ("t", "t/k=a"):
        files.write_bytes(f"{top}/{name}", b"")
    put(f"{top}/t/k=a", 1)
    with commit.appending(f"{top}/t") as folder:
        put(f"{folder}/k=a", 2)
    assert ids(f"{top}/t") == [1, 2] and shape(files.children(top)) == {"t": "folder"}
    files.delete(f"{top}/t")
    assert not files.walk(top)


def test_a_rewritten_file_is_never_seen_empty(bucket):
    files.write_bytes(uri := f"{bucket.uri()}/a", b"old")
    with ThreadPoolExecutor(1) as pool:
        writing, sizes = pool.submit(lambda: [files.write_bytes(uri, b"new") for _ in "123"]), set()
        while not writing.done():
            sizes.add(files.info(uri).size)
    assert (sizes, files.read_bytes(uri), len(writing.result())) == ({3}, b"new", 3)
    assert list(files.children(uri[:-2])) == ["a"]


def test_writes_are_whole_or_not_at_all(bucket):
    uri = bucket.uri()
    files.write_bytes(f"{uri}/_temporary/0/part-9.parquet", b"of a killed Spark")
    with pytest.raises(UserError, match="never finished"):
        open_table(uri)
    with commit.creating(uri, replace=True) as folder:
        put(f"{folder}/k=a", 1)
    with commit.appending(uri) as folder:
        put(f"{folder}/k=b", 2)
        assert ids(uri) == [1]
    with pytest.raises(ZeroDivisionError), commit.appending(uri) as folder:
        put(f"{folder}/k=b", 3)
        raise ZeroDivisionError
    assert ids(uri) == [1, 2] and list(files.children(uri)) == ["k=a", "k=b"]
    with pytest.raises(UserError, match="Use the Delta format"):
        check_target(uri, None, "overwrite")


def test_a_failed_write_leaves_the_bucket(bucket):
    top = bucket.root.replace("ndspark", uuid.uuid4().hex)
    system, name = files.filesystem(top)
    system.create_dir(name)
    with (
        pytest.raises(ZeroDivisionError),
        write_locks.write_lock(top),
        commit.creating(top, replace=False),
    ):
        put(f"{top}/k=a", 1)
        raise ZeroDivisionError
    assert files.exists(top) and not files.walk(top)


def test_writers_take_turns(bucket, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 6.0)
    write(uri := bucket.uri() + "/t", "append", "a", 0)

    def extend(_):
        with write_locks.write_lock(uri):
            write(uri, "append", "a", read(uri)[1][-1] + 1)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(extend, range(2)))
    assert read(uri) == ("a", sorted([0, 1, 2] * 3))
    assert list(files.children(uri[:-2])) == ["t"]


def test_loaders(bucket, tmp_path):
    """Forked workers inherit the connections that the first epoch made."""
    uri = copy(numbered(tmp_path, [70, 50, 80], (20, 20), row_group_size=10), bucket.uri())
    settings = {"shuffle": True, "batch_size": 16, "memory_mb": 0.2, "verify": False}
    dataset = Dataset(uri, **settings)
    assert ids_of(Reader(uri, **settings)) == ids_of(Reader(tmp_path, **settings))
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert sorted(ids_of(loader)) == sorted(ids_of(dataset)) == list(range(200))
    assert KEY.encode() not in pickle.dumps(dataset)
    files.delete(f"{uri}/part-0001.parquet")
    with pytest.raises(UserError, match=r"part-0001\.parquet is missing"):
        list(dataset)


def connections(port):
    return {c.laddr.port for c in psutil.Process().net_connections() if c.raddr[1:] == (port,)}


def port_of(variable):
    return urllib.parse.urlsplit(os.environ[variable]).port


def test_a_forked_child_shares_no_connection_to_azure(azure):
    files.write_bytes(uri := azure.uri(), b"text")
    parents = connections(port := port_of("AZURE_STORAGE_SERVICE_ENDPOINT"))
    if not (child := os.fork()):
        try:
            os._exit(files.read_bytes(uri) != b"text" or bool(connections(port) & parents))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert files.read_bytes(uri) == b"text" and connections(port) & parents


def test_files_kept_open_on_gcs_hold_no_download(gcs):
    files.write_bytes(uri := gcs.uri(), data := random.Random(0).randbytes(2**21))
    before = connections(port := port_of("STORAGE_EMULATOR_HOST"))
    kept = [files.open_ranges(uri) for _ in range(4)]
    assert len(connections(port) - before) <= 1
    assert kept[0].get_stream(5, 9).read() == data[5:14]


def test_delta_pictures_and_video(bucket, tmp_path):
    rows = pa.table({"id": range(6), "part": ["a b", "c%d"] * 3})
    deltalake.write_deltalake(tmp_path / "t", rows, partition_by=["part"])
    deltalake.DeltaTable(tmp_path / "t").delete("id = 2")
    frames = write_video(tmp_path / "a b.mkv")
    uri = copy(tmp_path, bucket.uri())
    assert sorted(ids_of(Reader(f"{uri}/t"))) == [0, 1, 3, 4, 5]
    np.testing.assert_array_equal(list(Video(f"{uri}/a b.mkv").frames()), frames)
    Image.from_array(frames[0], f"{uri}/new/a.png")
    np.testing.assert_array_equal(Image(f"{uri}/new/a.png").to_numpy(), frames[0])


def test_a_wrong_azure_key_is_an_error_that_hides_it(azure, monkeypatch):
    uri = numbered(azure.uri(), [5])
    monkeypatch.setenv("AZURE_STORAGE_KEY", "AAAA" + KEY)
    with pytest.raises(UserError, match=f"cannot open .*{ACCOUNT}") as error:
        open_table(uri)
    assert KEY not in str(error.value)
    with pytest.raises(OSError) as error:
        files.write_bytes(f"{uri}/a", b"")
    assert files.store_of(uri).is_denial(error.value)
