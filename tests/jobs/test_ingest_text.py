"""How text files are read. Their batches are converted in this process, with no Spark."""

import bz2
import csv
import datetime
import gzip
import io
import json
import random
import tracemalloc

import pandas as pd
import pyarrow as pa
import pytest

from ndspark.jobs.sources.detect import SourceFlags, open_source
from ndspark.jobs.sources.images.source import ImageSource
from ndspark.jobs.sources.source import ROW_NUMBER
from ndspark.jobs.sources.spill import SpillFile
from ndspark.jobs.sources.text.reading import BLOCK_LENGTH, MAX_LINE_LENGTH
from ndspark.spark_ext import Image, UserError
from tests import outside
from tests.spark_ext.media import noise


@pytest.fixture
def read(tmp_path, monkeypatch):
    def map_without_spark(self, spark, transform, schema):
        reader = pa.ipc.open_file(self._file.name)
        batches = transform(map(reader.get_batch, range(self.batch_count)))
        return pa.Table.from_batches(batches).drop_columns(ROW_NUMBER).to_pydict()

    def run(name, content, names="", **flags):
        """Read one file, or a folder if `content` maps the files' paths to their contents."""
        for path, text in (content if isinstance(content, dict) else {"": content}).items():
            (file := tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text if isinstance(text, bytes) else text.encode())
        flags = SourceFlags(names=tuple(names.split()), **flags)
        rows = open_source(str(tmp_path / name), None, flags, None, numbered=False).read(None, None)
        run.notes = "\n".join(rows.notes)
        return rows.df

    monkeypatch.setattr(SpillFile, "map", map_without_spark)
    return run


def sentences(seed, alphabet):
    rng = random.Random(seed)
    pieces = [*alphabet, '"', '"', "'", "\\", ",", ";", " ", "é", "😀", "\u2028", "\x85", "NA", "x"]
    return ["".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(12)]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
def test_whatever_pandas_writes_comes_back(read, name, quoting):
    for seed in range(25):
        columns = {"a": sentences(seed, ["\n", "\r\n", "\t", "|"]), "n": list(range(12))}
        columns["b"] = sentences(-seed - 1, ["\n", "\t"])
        delimiter = "\t" if name == "a.tsv" else ",;\t|"[seed % 4]
        content = pd.DataFrame(columns).to_csv(index=False, sep=delimiter, quoting=quoting)
        assert read(name, content) == columns, content


def test_a_tsv_without_quoting_keeps_every_quote(read):
    cases = [sentences(seed, "|") for seed in range(50)]
    cases += [
        ['"open', "between", 'shut"'],
        ['"Whole"', "b"],
        ['"Yes, it is"', "no, not"],
        ['"', '"'],
    ]
    for texts in cases:
        content = "text\tn\n" + "".join(f"{line}\t{n}\n" for n, line in enumerate(texts))
        assert read("a.tsv", content) == {"text": texts, "n": list(range(len(texts)))}, content


CLEAN = {"text": ["good, very", "café"], "score": [1200.5, 2.0]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufefftext,score\r\n"good, very",1200.5\r\ncafé,2\r\n,\r\n\r\n'),
        ("a.csv", "text;score;;\rgood, very;1200,5;;\rcafé;2;;"),
        ("a.csv", "sep=;\ntext;score\ngood, very;1.200,5\ncafé;2\n"),
        ("a.csv", 'Reviews,\n,\ntext,score\n"good, very","1,200.5"\ncafé,2\n'),
        ("a.csv", "My reviews\n\ntext;score\ngood, very;1\xa0200,5\ncafé;2\n"),
        ("a.csv", 'text, score \n"good, very", 1200.5 \ncafé, 2\n'),
        ("a.tsv", 'text\tscore\r\n"good, very"\t1200.5\r\ncafé\t2\r\n'),
        ("a.csv", 'text,score\r\n"good, very",1200.5,\n  \ncafé,2\r\n'),
        ("a.csv", 'Our reviews\ntext,score\n"good, very",1200.5\ncafé,2\n'),
        ("a.csv", "Reviews\ntext|score\ngood, very|1200.5\ncafé|2\n"),
        ("a.tsv", 'Ours\n\n"text"\t"score"\n"good, very"\t1200.5\n"café"\t2\n'),
        ("a.CSV.GZ", gzip.compress("text|score\ngood, very|1200.5\ncafé|2".encode(), mtime=0)),
        ("a.tsv.bz2", bz2.compress("text\tscore\rgood, very\t1200.5\rcafé\t2".encode())),
        ("[a]*'.csv", 'text,score\n"good, very",1200.5\ncafé,2\n'),
        ("a.tsv", 'text,score\n"good, very",1200.5\ncafé,2\n'),
        (
            "a.json",
            '\ufeff{"text": "good, very", "score": 1200.5}\r\n\r\n{"score": 2, "text": "café"}',
        ),
    ],
)
def test_a_file_as_users_save_it_reads_like_a_clean_one(read, name, content):
    assert read(name, content) == CLEAN


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-20", "+1", "", "NA"], [1, -20, 1, None, None]),
        ([str(2**63 - 1), "0"], [2**63 - 1, 0]),
        (["1", "2.5", "1e-3", "-inf", ".5"], [1.0, 2.5, 0.001, -float("inf"), 0.5]),
        (["TRUE", "false", ""], [True, False, None]),
        (["2024-02-29"], [datetime.date(2024, 2, 29)]),
        (["2024-02-29 10:30"], [datetime.datetime(2024, 2, 29, 10, 30)]),
        (
            ["2024-02-29T10:30:00+01:00"],
            [datetime.datetime(2024, 2, 29, 9, 30, tzinfo=datetime.UTC)],
        ),
        (["NA", "null", "None", "nan", " a "], None),
        (["NA", "null"], None),
        (["007", "12"], None),
        ([str(2**63), "1"], None),
        ([str(2**53 + 1), "0.5"], None),
        (["+4930123456", "1"], None),
        (["1e999", "1"], None),
        (["2023-02-29"], None),
        (["1,2", "3"], None),
        (["1e-999", "1"], None),
        (["1e-300", "0e5", "0.000"], [1e-300, 0.0, 0.0]),
    ],
)
def test_a_column_gets_a_type_that_loses_nothing(read, cells, expected):
    found = read("a.csv", "a,b\n" + "".join(f'"{cell}",x\n' for cell in cells))["a"]
    assert found == (expected or cells)
    assert type(found[0]) is type((expected or cells)[0])


@pytest.mark.parametrize(("last", "first"), [("0.5", 1.0), ("x", "1"), ("2", 1)])
def test_the_last_row_has_a_say_in_the_type(read, last, first):
    found = read("a.csv", "a,b\n" + f"1,{'x' * 999}\n" * 3000 + last + ",y")["a"]
    assert (len(found), found[0], type(found[0])) == (3001, first, type(first))


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ('a,b\n"1,5",x\n3,y\n', "If '1,5' is a number, pass --decimal"),
        ("a,b\n1,x\n2,x\n#DIV/0!,y\n", "'a' stays text, as it holds '#DIV/0!'"),
        ("a,b\n1,x\nNA,y\n", "1 values such as NA"),
        ("a,b\nx,1\nTotal,1\n", "If it is a footer"),
        ("photo,kind\na.png,cat\n", "pass --path-column"),
        ("Our data\n\na,b\nx,1\n", "title above line 3: 'Our data'"),
    ],
)
def test_what_is_in_doubt_is_said(read, content, note):
    read("a.csv", content)
    assert note in read.notes


def test_one_column_is_not_split_at_its_punctuation(read):
    texts = ["one; two", "three; four | five"]
    assert read("a.csv", "\n".join(["text", *texts])) == {"text": texts}
    assert read("a.csv", "\n".join(texts), "text") == {"text": texts}
    assert read("a.tsv", "text\na, b\nc, d") == {"text": ["a, b", "c, d"]}


def test_lines_lose_only_their_ending(read):
    texts = [" a ", "", '"b', "c\rd\x0c\u2028", "NA", "007", "\0"]
    for ending in ("\n", "\r\n"):
        assert read("a.txt", "\ufeff" + ending.join(texts) + ending) == {"text": texts}
    assert read("a.txt", "a\rb", "line") == {"line": ["a", "b"]}


def test_json_lines_keep_their_values(read):
    rows = [
        {
            "id": 2**63 - 1,
            "big": 2**70,
            "mixed": 1,
            "box": {"x": 1},
            "v": [[1, 2.5], []],
            "t": "007",
        },
        {"id": None, "big": 1, "mixed": "a", "box": {"y": [True]}, "late": "\u2028\n"},
    ]
    assert read("a.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)) == {
        "id": [2**63 - 1, None],
        "big": [str(2**70), "1"],
        "mixed": ["1", "a"],
        "box": [{"x": 1, "y": None}, {"x": None, "y": [True]}],
        "v": [[[1, 2.5], []], None],
        "t": ["007", None],
        "late": [None, "\u2028\n"],
    }
    assert "'big' is text" in read.notes


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a,b\nx,1\né,2".encode("cp1252"), "not UTF-8, from line 3"),
        ("a.txt", "a".encode("utf-16"), "not UTF-8"),
        ("a.csv", "a,b".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", 'a,b\nx,1\n"open,2\ny,3\n', "line 3: a quoted value is not closed"),
        ("a.csv", 'a,b\n"Best" shot,1\n', "line 2: a quoted value"),
        ("a.csv", "a,b\nx,1\nx,y,2\n", "line 3: 3 values for 2 columns"),
        ("a.csv", "a,b\nx,1\ncut sho", "line 3: 1 values for 2 columns"),
        ("a.csv", "text\nhello, you\nbye, now\n", "line 2: 2 values for 1 columns"),
        ("a.csv", "the full text\nhello, you\nbye, now\n", "line 2: 2 values for 1 columns"),
        ("a.csv", "x,2024-01-02\ny,2024-01-03\n", "no header.*--names"),
        ("a.csv", "a,b\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.txt", "", "no rows"),
        ("a.csv", ",".join(f"c{n}" for n in range(10_001)), "the limit is 10,000"),
        ("a.jsonl", '{"a": 1}\n{"a": 2', "line 2: Expecting"),
        ("a.jsonl", '{"a": 1e999}', "past the range of a double"),
        ("a.jsonl", '{"a": [-0.1E-400]}', "past the range of a double"),
        ("a.csv.gz", gzip.compress(b"a,b\nx,1\n" * 99, mtime=0)[:-12], "cannot read"),
        ("a.jsonl", "[1]", "expected one object"),
        ("a.jsonl", '{"a": 1, "a": 2}', "'a' twice"),
        ("a.jsonl", '{"a": 1}\n{"A": 2}', "only in case"),
        ("a.jsonl", '{"a": "\\ud83d"}', "surrogate"),
        ("a.jsonl", '{"a": ' + "9" * 5000 + "}", "line 1"),
        ("a.jsonl", '{"a":' * 22 + "1" + "}" * 22, "limit of 20 levels"),
        ("a.jsonl", "[" * 100_000, "limit of 20 levels"),
        ("a.jsonl", json.dumps({f"k{n}": 1 for n in range(10_001)}), "10,000 different keys"),
        ("a.json", '[{"a": 1}]', "save it as JSON Lines"),
        ("a.xlsx", "", "Save a spreadsheet as CSV"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_a_malformed_file_is_refused_with_its_cause(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


def test_an_endless_line_is_refused(read):
    with pytest.raises(UserError, match="line 2: past the limit"):
        read("a.txt", "a\n" + "b" * (MAX_LINE_LENGTH + 1))


def test_the_advice_of_each_refusal_works(read):
    with pytest.raises(UserError, match=r"no header.*--names"):
        read("a.csv", "x,2019\ny,7\n")
    assert read("a.csv", "x,2019\ny,7\n", "a b") == {"a": ["x", "y"], "b": [2019, 7]}
    assert read("a.csv", "x,2019\ny,7\n", "x 2019") == {"x": ["y"], "2019": [7]}
    assert read("a.csv", ",0\n0,7\n", "index 0") == {"index": [0], "0": [7]}

    with pytest.raises(UserError, match="Leave --names out"):
        read("a.csv", "a,b\nx,1\ny,2\n", "c d")
    assert read("a.csv", "x,NaN\ny,1\nz,2\n", "c d")["c"] == ["x", "y", "z"]

    content = 'a\tb\n"two\nlines"\t1\n5" disk\t2\n'
    with pytest.raises(UserError, match="pass --escape '\"'"):
        read("a.tsv", content)
    assert read("a.tsv", content, escape='"')["a"] == ["two\nlines", '5" disk']


@pytest.mark.parametrize(
    ("name", "content", "flag", "readings"),
    [
        (
            "a.csv",
            "id,lat;lon\nx,4;2\n",
            "delimiter",
            {",": {"id": ["x"], "lat;lon": ["4;2"]}, ";": {"id,lat": ["x,4"], "lon": [2]}},
        ),
        (
            "a.csv",
            'a\n"x\\\\y, z"\n',
            "escape",
            {"\\": {"a": ["x\\y, z"]}, '"': {"a": ["x\\\\y, z"]}},
        ),
        ("a.csv", "Who,,Score\na,b,c\nx,y,1\nz,y,2\n", "skip_rows", {1: {"c": [1, 2]}}),
        ("a.csv", "Sales, final\n\na,b\nx,1\ny,2\n", "skip_rows", {2: {"b": [1, 2]}}),
        ("a.csv", "Sales, final\na,b\nx,1\ny,2\n", "skip_rows", {1: {"b": [1, 2]}}),
        ("a.csv", "Sales\n\nOurs\na;b\nx;y\nz;y\nw;y\n", "skip_rows", {3: {"a": ["x", "z", "w"]}}),
        ("a.csv", 'a\n"Best" shot\n', "escape", {"none": {"a": ['"Best" shot']}}),
        ("a.csv", "a;b\n1.200;x\n", "decimal", {",": {"a": [1200]}, ".": {"a": [1.2]}}),
        ("a.csv", 'a\n"1,200"\n3\n', "decimal", {",": {"a": [1.2, 3]}, ".": {"a": [1200, 3]}}),
        (
            "a.tsv",
            "a\tb\n4,5\t1.200\n1\t1500\n",
            "decimal",
            {",": {"a": [4.5, 1], "b": [1200, 1500]}, ".": {"a": ["4,5", "1"], "b": [1.2, 1500]}},
        ),
        ("a.csv", "full name\nDoe,Jo\nRoe,Al\n", "skip_rows", {1: {"Doe": ["Roe"], "Jo": ["Al"]}}),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_flag_that_settles_it(
    read, name, content, flag, readings
):
    with pytest.raises(UserError, match="--" + flag.replace("_", "-")):
        read(name, content)
    for value, expected in readings.items():
        found = read(name, content, **{flag: value})
        assert {column: found[column] for column in expected} == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('id,lat;lon\n"Rome, IT",4;2\n', {"id": ["Rome, IT"], "lat;lon": ["4;2"]}),
        ("a;price, EUR\nx;1,5\ny;2,5\n", {"a": ["x", "y"], "price, EUR": [1.5, 2.5]}),
        ("a;b\n4,5;1.200\n1,25;35\n", {"a": [4.5, 1.25], "b": [1200, 35]}),
        ('a,b\n4.5,"1,200"\n', {"a": [4.5], "b": [1200]}),
        ("# From: us\n# On: Monday\na,b\nx,y\n", {"a": ["x"], "b": ["y"]}),
        ("a,\nx,\ny,stray\n", {"a": ["x", "y"], "_c1": [None, "stray"]}),
        ("a,b\n1.200,x\n", {"a": [1.2], "b": ["x"]}),
        ("#a,b\n# one,1\n\ufefftwo,2\n", {"#a": ["# one", "\ufefftwo"], "b": [1, 2]}),
        ('"a\nb",c\n\ufeffx,C:\\d\\\n', {"a b": ["\ufeffx"], "c": ["C:\\d\\"]}),
        ('a,b\n"x \\"y\\\\",C:\\\\d\n', {"a": ['x "y\\'], "b": ["C:\\\\d"]}),
    ],
)
def test_the_rest_of_a_file_settles_what_one_value_cannot(read, content, expected):
    assert read("a.csv", content) == expected


def test_a_stray_carriage_return_in_a_tsv_is_text(read):
    assert read("a.tsv", "a\tb\r\r\nx\ry\t1\r\r\n") == {"a": ["x\ry"], "b": [1]}


def test_skip_rows_replaces_the_search_for_a_title(read):
    content = '"Sales" 2024,x\nby,us,all\na,b\nx,1\n'
    assert read("a.csv", content, skip_rows=2) == {"a": ["x"], "b": [1]}
    assert read("a.csv", "x,\n,\ny,1\n", "a b", skip_rows=0)["a"] == ["x", "y"]
    assert read("a.txt", "a:b\nx:1\n", delimiter=":") == {"a": ["x"], "b": [1]}


def test_an_ambiguous_column_that_is_left_out_is_no_obstacle(read):
    assert read("a.csv", "a;b\n1.200;x\n", columns=("b",))["b"] == ["x"]


def test_values_and_line_numbers_carry_over_from_block_to_block(read):
    texts = [f'{n} "said"\n' + "line, after line\n" * 500 for n in range(600)]
    content = pd.DataFrame({"text": texts, "n": range(600)}).to_csv(index=False)
    assert len(content) > 2 * BLOCK_LENGTH
    assert read("a.csv", content) == {"text": texts, "n": list(range(600))}
    for last_row in ('x,"open\ny,1\n', "x,1,2\n"):
        with pytest.raises(UserError, match=f"line {content.count(chr(10)) + 1}:"):
            read("a.csv", content + last_row)


def test_a_folder_of_parts_is_one_table(read):
    parts = {
        "_SUCCESS": "",
        "README.md": "Our data",
        "k=1/.part-0.csv.crc": b"\xff",
        "k=1/part-0.csv": "",
        "k=1/part-1.csv": "a;b\n",
        "k=1/part-2.csv": "a;b\n1;12\n;\n",
        "k=__HIVE_DEFAULT_PARTITION__/part-0.csv.gz": gzip.compress(b"a;b\n2,5;007\n", mtime=0),
    }
    assert read("out", parts) == {"a": [1, None, 2.5], "b": ["12", None, "007"], "k": [1, 1, None]}
    parts = {"k=a%2Fb/part-0.json": '{"a": 1}', "k=c/part-0.json": '{"a": 0.5, "b": true}'}
    assert read("json", parts) == {"a": [1, 0.5], "b": [None, True], "k": ["a/b", "c"]}
    assert read("text", {"part-0.txt": "a\n", "part-1.txt": "b"}) == {"text": ["a", "b"]}
    parts = {"part-0.csv": ",\nx,y\n", "part-1.csv": "p,q\n"}
    assert read("bare", parts, "a b") == {"a": [None, "x", "p"], "b": [None, "y", "q"]}


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"0.csv": "a,b\nx,1\n", "1.csv": "b,a\n1,x\n"}, "starts with b, a, but an earlier"),
        ({"0.csv": "a\nx\n", "1.csv.snappy": "?"}, "not parts of one table"),
        ({"0.csv": "a\nx\n", "k=1/1.csv": "a\ny\n"}, "not parts of one table"),
        ({"0.csv": "a\nx\n", "_temporary/1.csv": "a\ny\n"}, "has not finished"),
        ({"0.csv": "", "_SUCCESS": ""}, "no rows"),
    ],
)
def test_files_that_are_not_parts_of_one_table_are_refused(read, parts, message):
    with pytest.raises(UserError, match=message):
        read("out", parts)


@pytest.mark.parametrize(
    ("content", "is_images"),
    [
        ("path,label\nabsent.png,1", True),
        ("absent.png,1", True),
        ("file,label\nno-ending,1", True),
        ("file,label\nlist.csv,1", False),
        ("uri,text\nhttp://localhost/a.png,hello", False),
        ("text,label\nsee a.png,1", False),
    ],
)
def test_a_list_of_images_is_told_from_a_table(tmp_path, content, is_images):
    (tmp_path / "no-ending").write_bytes(Image.from_array(noise(2, 2)).data)
    (path := tmp_path / "list.csv").write_text(content)
    assert (
        isinstance(open_source(str(path), None, SourceFlags(), None, numbered=False), ImageSource)
        == is_images
    )


def test_a_folder_of_images_takes_the_flags_for_labels(tmp_path):
    (tmp_path / "a.png").write_bytes(Image.from_array(noise(2, 2)).data)
    (tmp_path / "metadata.csv").write_text("file_name,kind\na.png,7\n")
    flags = SourceFlags(label_column="kind", label_names=True)
    source = open_source(str(tmp_path), None, flags, None, numbered=False)
    assert source._lister.listing({}, {}).facts["classes"] == {"7": 0}


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(rows):
        (path := tmp_path / "a.tsv").write_text("a\tb\n" + f'"{"word " * 200}""x"\t1\n' * rows)
        tracemalloc.start()
        open_source(str(path), None, SourceFlags(), None, numbered=False)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(20_000) < 1.2 * peak(5000)


def test_public_corpora(read):
    content = outside.path("data/stsb/train.csv").read_bytes()
    expected = pd.read_csv(io.BytesIO(content), names=list("abc"), keep_default_na=False)
    assert read("a.csv", content, "a b c") == expected.to_dict("list")
    content = outside.path("data/sst2/dev.tsv").read_bytes()
    expected = pd.read_csv(io.BytesIO(content), sep="\t", quoting=csv.QUOTE_NONE)
    assert read("a.tsv", content) == expected.to_dict("list")
    content = outside.path("data/wikitext2/test.txt").read_bytes()
    assert "\n".join([*read("a.txt", content)["text"], ""]).encode() == content
