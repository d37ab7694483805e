"""The loaders' attribute `classes`."""

import json
import pickle

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from ndspark.ml.data import Reader
from ndspark.ml.torch import Dataset
from ndspark.spark_ext import UserError, read_table
from tests.ml.data.tables import write

NAMES = ["owl", "cat", "émeu"]  # As after an append, they are not in sorted order.
LABELS = [2, 0, 1, 1, None, 0]
COLUMNS = {"id": range(6), "label": LABELS, "category": ["émeu", "owl", "cat", "cat", None, "owl"]}


def test_all_loaders_give_the_whole_tables_classes(tmp_path):
    from ndspark.ml.tf import from_table

    for label, name in enumerate(NAMES):
        write(tmp_path / f"label={label}" / "a.parquet", {"id": [label], "category": [name]})
    few = {"columns": ["id"], "filter": pc.field("label") == 1}
    for loader in (Reader, Dataset, from_table):
        assert loader(tmp_path, **few).classes == NAMES
    reader = pickle.loads(pickle.dumps(Reader(tmp_path, part=(0, 0.01))))
    write(tmp_path / "label=3" / "a.parquet", {"id": [3], "category": ["came later"]})
    reader.classes.clear()
    assert reader.classes == NAMES


def test_a_delta_table_gives_the_classes_of_its_version(tmp_path):
    write_deltalake(tmp_path, pa.table(COLUMNS))
    DeltaTable(tmp_path).delete("label = 2")
    assert Reader(tmp_path).classes == NAMES[:2]
    assert Reader(tmp_path, version=0).classes == NAMES


def test_a_dataframe_gives_its_classes_with_any_columns(spark, tmp_path):
    objects = [[{"label": n, "category": name}] for n, name in enumerate(NAMES)]
    for name, columns in {"t": COLUMNS, "u": {"id": range(3), "annotations": objects}}.items():
        df = read_table(spark, write(tmp_path / name, columns))
        assert Reader(df, columns=["id"], cache=tmp_path).classes == NAMES
    assert Reader(df, cache=tmp_path).classes == NAMES


def test_a_class_label_column_declares_its_names(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": NAMES}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"id": [0, 1], "label": [0, -1]}, metadata=metadata), tmp_path / "t")
    assert Reader(tmp_path / "t", columns=["id"]).classes == NAMES


def test_annotations_may_skip_numbers_and_repeat_names(tmp_path):
    cat, other_cat = ({"label": label, "category": "cat"} for label in (1, 3))
    path = write(tmp_path / "t", {"annotations": [[cat, other_cat], [], None, [None, cat]]})
    assert Reader(path).classes == ["0", "cat", "2", "cat"]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"label": [1, 3], "category": ["01", "03"]}, ["0", "01", "2", "03"]),
        ({"label": [1, 2], "category": ["0", None]}, ["LABEL_0", "0", "2"]),
        ({"label": [0, -1], "category": ["cat", "unknown"]}, ["cat"]),
        ({"id": [0, 1]}, None),
        ({"label": [0, 1]}, None),
        ({"label": ["a", "b"], "category": ["cat", "dog"]}, None),
        ({"label": [0, 0], "category": ["books", "games"]}, None),
        ({"label": [0, 1], "category": ["books", "books"]}, None),
    ],
)
def test_each_name_is_at_its_number_or_there_are_none(tmp_path, columns, expected):
    assert Reader(write(tmp_path / "t", columns, row_group_size=1)).classes == expected


@pytest.mark.parametrize("label", [-5, 2**40])
def test_numbers_that_no_list_can_hold_are_refused(tmp_path, label):
    reader = Reader(write(tmp_path / "t", {"label": [label], "category": ["cat"]}))
    with pytest.raises(UserError, match="Number the classes from 0"):
        _ = reader.classes
