import datetime
import decimal

import numpy as np
import pyarrow.compute as pc
import pytest
from pyspark.sql import types as T

from ndspark.ml.data import Reader, loader
from ndspark.ml.data.batches import specs
from ndspark.ml.torch import Dataset
from ndspark.spark_ext import Box2d, Box2dType, Image, ImageType, NDArrayType, UserError, cells
from tests.ml.data.tables import ids_of, numbered, pictures, write


@pytest.fixture(scope="module")
def tf():
    """Import TensorFlow late, so that collecting other tests does not wait for it."""
    import tensorflow

    return tensorflow


@pytest.fixture(scope="module")
def from_table(tf):
    from ndspark.ml.tf import from_rikai, from_table

    assert from_rikai is from_table
    return from_table


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("t"), [41, 62], (3, 2, 1), row_group_size=20)


@pytest.fixture
def ragged(tmp_path):
    columns = {
        "id": range(3),
        "boxes": [[Box2d(0, 0, 1, 2)] * n for n in (0, 2, 1)],
        "x": [np.full(shape, 7, np.int8) for shape in [(1, 2, 3), (2, 1, 3), (1, 1, 3)]],
        "words": [["a"], [], ["b", "c"]],
    }
    return write(tmp_path / "t", columns, {"boxes": T.ArrayType(Box2dType()), "x": NDArrayType()})


@pytest.mark.parametrize("batch_size", [None, 10])
def test_shapes_cardinality_and_epochs(tf, from_table, table, batch_size, monkeypatch):
    monkeypatch.setattr(loader, "_BLOCK_BYTES", 3000)
    settings = {"shuffle": True, "seed": 4, "rank": 1, "world_size": 2}
    dataset = from_table(table, batch_size=batch_size, epoch=5, **settings)
    assert isinstance(dataset, tf.data.Dataset) and len(dataset) == (6 if batch_size else 51)
    leading = [None] if batch_size else []
    assert dataset.element_spec["x"] == tf.TensorSpec([*leading, 3, 2, 1], tf.int32)
    reader = Reader(table, **settings)
    for epoch in (5, 6):
        reader.set_epoch(epoch)
        assert ids_of(dataset) == ids_of(reader)


def test_a_pass_goes_on_after_another_has_started(from_table, table, monkeypatch):
    monkeypatch.setattr(loader, "_BLOCK_BYTES", 1000)
    dataset = from_table(table, batch_size=10, shuffle=True)
    first = iter(dataset)
    begun = [next(first)]
    next(iter(dataset))
    assert ids_of([*begun, *first]) == ids_of(Reader(table, shuffle=True))


def test_other_ranks_resume_at_every_step(from_table, table):
    settings = {"shuffle": True, "batch_size": 20, "memory_mb": 0.004}
    first = [from_table(table, rank=r, world_size=2, epoch=3, **settings) for r in range(2)]
    steps = list(zip(*(dataset.repeat(2) for dataset in first), strict=True))
    for step in range(4, 7):  # those of the second pass
        done = [n for batches in steps[3:step] for n in ids_of(batches)]
        state = first[0].state_dict(step)
        resumed = [
            from_table(table, state=state, rank=r, world_size=3, **settings) for r in range(3)
        ]
        shares = [list(dataset) for dataset in resumed]
        assert {len(share) for share in shares} == {len(resumed[0])} and state["epoch"] == 4
        rows = done + [n for share in shares for n in ids_of(share)]
        assert len(set(rows)) == len(rows) > 103 - 3


def test_a_resumed_dataset_is_one_pass_and_has_a_state(tf, from_table, table):
    reader = Reader(table, batch_size=10, shuffle=True)
    whole, state = ids_of(reader), from_table(table, batch_size=10, shuffle=True).state_dict(2)
    dataset = from_table(table, batch_size=5, shuffle=True, state=state)
    next(iter(dataset))  # as Keras may, to build its model
    assert ids_of(dataset.take(len(dataset))) == whole[20:]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"from_table\(..., epoch=1\)"):
        list(dataset)
    reader.load_state_dict(dataset.state_dict(3))
    assert ids_of(reader) == whole[35:]
    reader.set_epoch(1)
    assert ids_of(from_table(table, shuffle=True, state=state, epoch=1)) == ids_of(reader)
    with pytest.raises(UserError, match="this dataset has 17"):
        dataset.state_dict(18)


def test_parts_balance_and_image_sizes_are_those_of_reader(from_table, tmp_path):
    photos = [Image.from_array(np.full((n + 1, 4, 3), n, np.uint8)) for n in range(30)]
    columns = {"n": range(30), "label": [n % 7 == 0 for n in range(30)], "image": photos}
    path = write(tmp_path / "t", columns, {"image": ImageType()})
    settings = {"part": (0, 0.7), "key": "n", "balance": "label", "batch_size": 30}
    settings |= {"image_size": (2, 5), "channels_first": True}
    (expected,), dataset = Reader(path, **settings), from_table(path, **settings)
    assert dataset.element_spec["image"].shape == (None, 3, 2, 5)
    for (batch,) in (dataset, Dataset(path, **settings)):
        for name, values in expected.items():
            np.testing.assert_array_equal(batch[name].numpy(), values, strict=True)


def test_every_type(tf, from_table, tmp_path):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    columns = {name: np.ones((2, 3), name) for name in cells.DTYPES} | {
        "image": [Image.from_array(p, format="png") for p in pixels],
        "text": ["é", "b"],
        "blob": [b"a\0", b""],
        "price": [decimal.Decimal("1.5")] * 2,
        "day": [datetime.date(1970, 1, 3)] * 2,
        "struct": [{"n": 1}, {"n": 2}],
    }
    (batch,) = from_table(write(tmp_path / "t", columns, {"image": ImageType()}), batch_size=2)
    assert all(batch[name].dtype.name == name for name in cells.DTYPES)
    np.testing.assert_array_equal(batch["image"].numpy(), pixels, strict=True)
    found = {name: batch[name].numpy().tolist() for name in ("text", "blob", "price", "day")}
    assert found == {
        "text": ["é".encode(), b"b"], "blob": [b"a\0", b""], "price": [1.5, 1.5], "day": [2, 2]
    }  # fmt: skip
    assert batch["struct"]["n"].numpy().tolist() == [1, 2]


def test_a_tuple_casts_and_drops_the_channel(tf, from_table, table):
    signature = (tf.TensorSpec((None, None), tf.float32), tf.TensorSpec((), tf.uint8))
    dataset = from_table(table, columns=["x", "id"], output_signature=signature)
    assert dataset.element_spec == signature
    dataset = dataset.map(lambda x, n: (x + 1, n)).batch(1).prefetch(tf.data.AUTOTUNE)
    x, n = list(dataset)[7]
    np.testing.assert_array_equal(x.numpy(), pictures([7]).astype(np.float32) + 1, strict=True)
    assert n.dtype == tf.uint8 and len(dataset) == 103


@pytest.mark.parametrize("shape", [(3, 2), (None, 3, 2)], ids=["of a row", "of a batch"])
def test_a_dict_chooses_the_columns(tf, from_table, tmp_path, shape):
    signature = {"x": tf.TensorSpec(shape, tf.int64)}
    (batch,) = from_table(numbered(tmp_path, [4]), output_signature=signature, batch_size=4)
    assert list(batch) == ["x"]
    np.testing.assert_array_equal(batch["x"].numpy(), pictures(range(4)).astype(int), strict=True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (256, "uint8"),
        (-1, "uint64"),
        (0.5, "int32"),
        (np.nan, "int64"),
        (2, "bool"),
        (1e9, "float16"),
    ],
)
def test_a_cast_never_changes_a_value_silently(tf, from_table, tmp_path, value, dtype):
    dataset = from_table(
        write(tmp_path / "t", {"n": [value]}), output_signature={"n": tf.TensorSpec((), dtype)}
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"which {dtype} cannot hold"):
        list(dataset)


def test_a_signature_that_cannot_fit_is_refused_at_once(tf, from_table, table):
    for signature, message in [
        ({"x": tf.TensorSpec((2, 3), tf.int32)}, r"found shape \(3, 2, 1\), but .* \(2, 3\)"),
        ({"id": tf.TensorSpec((), tf.string)}, "found int64, but output_signature has text"),
        ({"lable": tf.TensorSpec((), tf.int64)}, "Did you mean 'label'"),
        ({"id": tf.int64}, "expected a TensorSpec"),
        ((tf.TensorSpec((), tf.int64),), "1 entries, but there are 3 columns"),
    ]:
        with pytest.raises(UserError, match=message):
            from_table(table, output_signature=signature)


def test_ragged_rows_batches_and_padding(tf, from_table, ragged):
    rows = from_table(ragged)
    assert rows.element_spec["x"].shape == (None, None, 3)
    assert [row["boxes"].shape for row in rows] == [(0, 4), (2, 4), (1, 4)]
    (batch,) = from_table(ragged, batch_size=3)
    assert batch["boxes"].to_list() == [[[0, 0, 1, 2]] * n for n in (0, 2, 1)]
    assert batch["x"].to_list() == [row["x"].numpy().tolist() for row in rows]
    assert batch["words"].to_list() == [[b"a"], [], [b"b", b"c"]]
    (padded,) = from_table(ragged, batch_size=3, pad=["boxes", "x", "words"])
    for name in ("boxes", "x", "words"):
        np.testing.assert_array_equal(padded[name], batch[name].to_tensor())
        np.testing.assert_array_equal(padded[f"{name}_length"], batch[name].row_lengths())


def test_a_null_is_an_error_with_a_way_out(tf, from_table, tmp_path):
    path = write(tmp_path / "t", {"id": [1, None]})
    with pytest.raises(tf.errors.InvalidArgumentError, match="column 'id' has a null"):
        list(from_table(path))
    assert ids_of(from_table(path, filter=pc.field("id").is_valid())) == [1]


def test_a_shape_that_the_sample_missed_is_an_error(tf, from_table, tmp_path, monkeypatch):
    monkeypatch.setattr(specs, "_SAMPLE_ROWS", 0)
    path = write(tmp_path / "t", {"tokens": [[1], [2], [3, 4]]})
    with pytest.raises(tf.errors.InvalidArgumentError, match="None for each axis that varies"):
        list(from_table(path))
    dataset = from_table(path, output_signature=tf.TensorSpec([None], tf.int64))
    assert [row.numpy().tolist() for row in dataset] == [[1], [2], [3, 4]]


def test_torch_and_tensorflow_in_one_process(from_table, table):
    for ours, theirs in zip(
        from_table(table, batch_size=50), Dataset(table, batch_size=50), strict=True
    ):
        np.testing.assert_array_equal((ours["x"] * 2).numpy(), (theirs["x"] * 2).numpy())


@pytest.fixture(scope="module")
def with_tokens(tmp_path_factory):
    columns = {"id": range(103), "tokens": [[7] * (n % 3) for n in range(103)]}
    return write(tmp_path_factory.mktemp("t") / "t", columns)


@pytest.mark.parametrize("columns", [["id"], ["id", "tokens"]], ids=["dense", "ragged"])
@pytest.mark.parametrize("batch_size", [None, 2, 8])
def test_a_peek_keeps_a_rank_in_step(from_table, with_tokens, columns, batch_size):
    settings = {"shuffle": True, "batch_size": batch_size, "columns": columns, "world_size": 2}
    first, second = (from_table(with_tokens, rank=rank, **settings) for rank in range(2))
    reader = Reader(with_tokens, shuffle=True)
    for epoch in range(2):
        reader.set_epoch(epoch)
        assert ids_of(first.take(2)) == ids_of(first.take(2))
        assert ids_of(first.take(len(first))) + ids_of(second) == ids_of(reader)[:102]


def test_ranks_train_on_parts_of_epochs_but_not_on_peeks_alone(tf, from_table, table):
    long, short = (from_table(table, batch_size=1, shuffle=True, world_size=2) for _ in range(2))
    assert ids_of(long.take(32)) != ids_of(long.take(32))
    with pytest.raises(tf.errors.InvalidArgumentError, match="Keep one iterator"):
        for _ in range(12):
            list(short.take(3))


def test_a_state_knows_of_the_epoch_that_a_peek_used_up(from_table, table):
    dataset = from_table(table, batch_size=10, shuffle=True)
    next(iter(dataset))  # as Keras does, to build its model
    for passes in range(2):
        whole, state = ids_of(dataset), dataset.state_dict(11 * passes + 3)
        assert ids_of(from_table(table, batch_size=10, shuffle=True, state=state)) == whole[30:]


@pytest.mark.parametrize("columns", [["id"], ["id", "tokens"]], ids=["dense", "ragged"])
def test_keras_predicts_and_evaluates_every_row_across_ranks(tf, from_table, with_tokens, columns):
    def share(rank, **settings):
        dataset = from_table(with_tokens, columns=columns, rank=rank, world_size=2, **settings)
        return dataset.map(lambda row: (tf.cast(row["id"], tf.float32), row["id"] * 0))

    model = tf.keras.Sequential([tf.keras.layers.Identity()])
    model.compile(loss=lambda _, ids: tf.reduce_max(ids), run_eagerly=True)
    for size in (17, 40):  # 51 rows are three whole batches of 17
        shares = [share(rank, batch_size=size).prefetch(1) for rank in range(2)]
        assert [n for s in shares for n in model.predict(s, verbose=0)] == list(range(103))
        assert [sum(len(ids) for ids, _ in s) for s in shares] == [51, 51]  # as in training
    assert model.evaluate(share(1, batch_size=60), verbose=0) == 102
    with pytest.raises(tf.errors.InvalidArgumentError, match="Pass remainder='uneven'"):
        model.predict(share(0).batch(8), verbose=0)
    assert len(model.predict(share(0, remainder="uneven").batch(8), verbose=0)) == 52
