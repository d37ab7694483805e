"""Replacing the files of a Parquet table in a store."""

from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ndspark.spark_ext import files
from ndspark.spark_ext.storage import commit, replacing
from ndspark.spark_ext.storage.catalog import open_table


class Killed(BaseException):
    """Stands for the death of a writer, after which it changes nothing more."""


def write_files(folder, values):
    for value in values:
        system, path = files.filesystem(f"{folder}/{value}.parquet")
        pq.write_table(pa.table({"v": [value]}), path, filesystem=system)


@pytest.mark.parametrize("steps", range(9))
def test_a_killed_replacement_in_a_store_leaves_the_old_rows_or_the_new(s3, monkeypatch, steps):
    def mortal(operation):
        def run(*arguments):
            calls.append(operation)
            if len(calls) > steps:
                raise Killed
            operation(*arguments)

        return run

    uri, calls = s3.uri(), []
    write_files(uri, [1, 2])
    with monkeypatch.context() as patch:
        for name in ("write_bytes", "move", "delete"):
            patch.setattr(files, name, mortal(getattr(files, name)))
        with suppress(Killed), replacing.replacing_files(open_table(uri)) as folder:
            write_files(folder, [3, 4])
    # The fourth step, after the first list and two moves, is the commit.
    expected = ["3.parquet", "4.parquet"] if steps >= 4 else ["1.parquet", "2.parquet"]
    assert [Path(file.uri).name for file in open_table(uri).files] == expected
    replacing.finish_killed_writes(uri)
    assert list(files.files_in(uri)) == expected


def test_a_reader_that_meets_the_commit_does_not_hide_both_sets_of_files(s3, monkeypatch):
    uri, read_lists = s3.uri(), commit.uncommitted_files
    write_files(uri, [1, 3])
    files.write_bytes(f"{uri}/_pending-0", b'["3.parquet"]')

    def commit_after_reading(*arguments):
        hidden = read_lists(*arguments)
        files.write_bytes(f"{uri}/_pending-0", b'["1.parquet"]')
        return hidden

    monkeypatch.setattr(commit, "uncommitted_files", commit_after_reading)
    assert [Path(file.uri).name for file in open_table(uri).files] == ["3.parquet"]
