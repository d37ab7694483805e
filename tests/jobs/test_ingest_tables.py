"""Plain tables through Spark, ids, and ingests that overlap."""

import datetime
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ndspark.jobs.commands import ingest
from ndspark.jobs.sources import local_rows, spill
from ndspark.jobs.sources.text import json_schema
from ndspark.spark_ext import Image, read_table
from tests.conftest import DELTA_FORMAT
from tests.jobs.test_ingest_images import picture
from tests.spark_ext.media import noise


def rows(spark, table):
    return [tuple(row) for row in read_table(spark, table).orderBy("id").collect()]


@pytest.mark.parametrize("format", ["parquet", DELTA_FORMAT])
def test_an_append_goes_on_with_the_ids_and_types(spark, cli, tmp_path, format):
    (tmp_path / "a.csv").write_text(
        'a.b,code,x,at\n"two\nlines",007,0.5,2024-01-02 03:04\nNA,x,1,\n'
    )
    (tmp_path / "b.tsv").write_text('"open\t12\t3\t\n')
    (tmp_path / "c.jsonl").write_text('{"x": 4, "code": 13, "a.b": "", "at": null}')
    table, flags = tmp_path / "t", ["--id=id", "--mode=append", f"--format={format}", "--json"]
    assert cli("ingest", tmp_path / "a.csv", table, *flags).json["rows"] == 2
    assert cli("ingest", tmp_path / "b.tsv", table, "--names=a.b,code,x,at", *flags).json
    assert cli("ingest", tmp_path / "c.jsonl", table, *flags).json
    assert rows(spark, table) == [
        (0, "two\nlines", "007", 0.5, datetime.datetime(2024, 1, 2, 3, 4)),
        (1, "NA", "x", 1.0, None),
        (2, '"open', "12", 3.0, None),
        (3, "", "13", 4.0, None),
    ]


@pytest.mark.parametrize(
    ("format", "options"),
    [("csv", {}), ("csv", {"sep": "\t", "compression": "gzip"}), ("json", {})],
)
def test_a_folder_that_spark_wrote_comes_back(spark, cli, tmp_path, format, options):
    rng = random.Random(0)
    pieces = ['"', "\\", "\\", ",", ";", "\t", "\n", "#", "é", "x"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 5))).strip() or None for _ in range(400)]
    written = [(n, text, n / 4, ["a/b", "c=d", None][n % 3]) for n, text in enumerate(texts)]
    df = spark.createDataFrame(written, "id long, text string, x double, key string")
    df.write.partitionBy("key").save(str(tmp_path / "out"), format, header=True, **options)
    assert cli("ingest", tmp_path / "out", tmp_path / "t", "--columns=id,text,x,key").code == 0
    assert rows(spark, tmp_path / "t") == written


def test_each_flag_for_a_csv_has_its_effect(spark, cli, tmp_path):
    (tmp_path / "a.csv").write_text('a,b\nid\ttext\tx\n0\t"p\\\\q"\t1,5\n')
    flags = ["--skip-rows=1", "--delimiter=\\t", "--escape=\\", "--decimal=,"]
    assert cli("ingest", tmp_path / "a.csv", tmp_path / "t", *flags).code == 0
    assert rows(spark, tmp_path / "t") == [(0, "p\\q", 1.5)]


def test_ids_follow_the_lines_over_many_tasks(spark, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "_TASK_BYTES", 1000)
    monkeypatch.setattr(spill.sessions, "is_local", lambda spark: False)  # so the file is shipped
    monkeypatch.setattr(local_rows, "_ROW_GROUP_BYTES", 1000)
    (tmp_path / "a.txt").write_text("".join(f"{n}\n" for n in range(20_000)))
    arguments = ["ingest", tmp_path / "a.txt", tmp_path / "t", "--id=id", "--mode=append"]
    assert cli(*arguments).code == 0  # The driver writes a new table.
    parts = [pq.read_table(part) for part in sorted((tmp_path / "t").glob("*.parquet"))]
    assert (len(parts), pa.concat_tables(parts)["id"].to_pylist()) == (3, list(range(20_000)))
    assert cli(*arguments).code == 0  # Spark appends to it.
    assert rows(spark, tmp_path / "t") == [(n, str(n % 20_000)) for n in range(40_000)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.csv",
            "a.b,n,x,ok,day,at,zoned,none\n"
            "é,1,nan,true,1200-01-02,1200-01-02 03:04:05.000006,2024-01-02T03:04+01:00,\n"
            ",,-0.0,,,,1200-01-02T03:04Z,\n",
        ),
        ("a.jsonl", '{"v": [[1.5], [], null], "o": {"k": [{"j": true}]}, "e": {}, "l": []}\n{}'),
    ],
)
def test_a_table_written_with_no_jvm_is_the_one_that_spark_writes(
    spark, cli, tmp_path, monkeypatch, name, content
):
    (source := tmp_path / name).write_text(content)
    with monkeypatch.context() as patch:
        patch.setattr(ingest, "_is_local_folder", lambda table, master: False)
        assert cli("ingest", source, tmp_path / "spark", "--id=id").code == 0
    monkeypatch.setattr(ingest.options, "start_spark", lambda *_, **__: pytest.fail("a JVM"))
    for mode, code in [("error", 0), ("error", 2), ("overwrite", 0)]:
        assert cli("ingest", source, tmp_path / "t", "--id=id", f"--mode={mode}").code == code
    expected, found = (read_table(spark, tmp_path / table) for table in ("spark", "t"))
    assert found.schema == expected.schema
    as_text = "to_json(struct(*)) AS row"  # In Python, a NaN would not equal itself.
    assert found.selectExpr(as_text).collect() == expected.selectExpr(as_text).collect()


def test_json_at_the_limit_of_nesting_is_stored(spark, cli, tmp_path):
    lists, objects = 1, 1
    for _ in range(json_schema.MAX_DEPTH - 1):
        lists, objects = [lists], {"k": objects}
    (tmp_path / "a.jsonl").write_text(json.dumps({"lists": lists, "objects": objects, "other": 1}))
    assert cli("ingest", tmp_path / "a.jsonl", tmp_path / "t", "--columns=objects,lists").code == 0
    [row] = read_table(spark, tmp_path / "t").collect()
    assert row.asDict(recursive=True) == {"objects": objects, "lists": lists}


def test_parquet_with_hugging_face_images_and_arrow_tensors(spark, cli, tmp_path):
    import datasets

    pictures, tensors = noise(6, 4, 5, 3), noise(6, 2, 3).astype("f4")
    images = [{"bytes": Image.from_array(p).data, "path": "a.png"} for p in pictures]
    data = datasets.Dataset.from_dict({"image": images}).cast_column("image", datasets.Image())
    data.to_parquet(tmp_path / "hf.parquet")
    table = pq.read_table(tmp_path / "hf.parquet")
    table = table.append_column("x", pa.FixedShapeTensorArray.from_numpy_ndarray(tensors))
    (source := tmp_path / "data").mkdir()
    pq.write_table(table[:3], source / "train-00000.parquet")
    pq.write_table(table[3:], source / "train-00001.parquet")

    assert cli("ingest", source, tmp_path / "t", "--id=id", "--json").json["rows"] == 6
    ids, found, x = zip(*rows(spark, tmp_path / "t"), strict=True)
    order = [0, 1, 2, 3, 4, 5] if (x[0] == tensors[0]).all() else [3, 4, 5, 0, 1, 2]
    assert ids == tuple(range(6))
    np.testing.assert_array_equal([image.to_numpy() for image in found], pictures[order])
    np.testing.assert_array_equal(x, tensors[order], strict=True)


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.csv", "ID,b\nx,1\n", ["--id=id"], "already has a column 'id'"),
        ("a.csv", "a,A\nx,1\n", [], "two columns are named 'a'"),
        ("a.csv", "a,b\nx,1\n", ["--columns=c"], "There are: a, b."),
        ("a.csv", "a,b\nx,1\n", ["--as=tabel"], "Did you mean 'table'"),
        ("a.csv", "a,b\nx,1\n", ["--as=table", "--embed"], "--embed does not apply"),
        ("a.jsonl", '{"a": 1}', ["--names=b"], "--names does not apply"),
        ("a.jsonl", '{"a": 1}', ["--skip-rows=0"], "--skip-rows does not apply"),
        ("a.jsonl", '{"a": 1}', ["--delimiter=tab"], "--delimiter does not apply"),
        ("a.txt", "a", ["--escape=none"], "--escape does not apply"),
        ("a.csv", "path,label\na.png,1", ["--decimal=,"], "--decimal does not apply"),
        ("a.csv", "a,b\nx,1\n", ["--delimiter=::"], "one ASCII character"),
        ("a.csv", "a,b\nx,1\n", ["--decimal=;"], "--decimal"),
        ("a.txt", "a", ["--as=images"], "--as images does not apply"),
        ("a.parquet", "PAR1 cut", [], "a.parquet"),
    ],
)
def test_mistakes_write_nothing(spark, cli, tmp_path, name, content, flags, message):
    (tmp_path / name).write_text(content)
    outcome = cli("ingest", tmp_path / name, tmp_path / "t", *flags)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_overlapping_ingests_share_no_class_number_and_no_id(spark, tmp_path, monkeypatch, caplog):
    """The second starts when the first has numbered its rows and is about to write them."""
    for name in ("cat", "dog"):
        picture(tmp_path / name / "train" / name / "1.png")
    write, main, second_ingest = ingest.write_table, threading.current_thread(), []

    def run(name):
        ingest.command(str(tmp_path / name), str(tmp_path / "t"), mode="append", id_column="id")

    def overtaken(*arguments, **options):
        if threading.current_thread() is main:
            second_ingest.append(pool.submit(run, "dog"))
            while "waiting for another" not in caplog.text and not second_ingest[0].done():
                wait(second_ingest, timeout=0.02)
        write(*arguments, **options)

    monkeypatch.setattr(ingest, "write_table", overtaken)
    with ThreadPoolExecutor(1) as pool:
        run("cat")
    second_ingest[0].result()
    found = read_table(spark, tmp_path / "t").select("id", "label", "category", "split").collect()
    assert sorted(map(tuple, found)) == [(0, 0, "cat", "train"), (1, 1, "dog", "train")]
