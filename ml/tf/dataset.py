"""Build a `tf.data.Dataset` over a table."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from ndspark.ml.data.batches import padding
from ndspark.ml.data.dataframes import TableOrDataFrame
from ndspark.ml.data.loader import TableLoader
from ndspark.ml.data.options import LoaderOptions, whole_number
from ndspark.ml.data.sampling.state_format import SavedState
from ndspark.ml.tf import specs
from ndspark.ml.tf.blocks import dense_dataset, without_autograph
from ndspark.ml.tf.passes import PassSchedule
from ndspark.ml.tf.signature import build_signature, convert_batch, map_columns
from ndspark.spark_ext import columns, files
from ndspark.spark_ext.errors import UserError


def from_table(
    uri: TableOrDataFrame,
    *,
    output_signature: Any = None,
    batch_size: int | None = None,
    pad: padding.PadOption = None,
    epoch: int = 0,
    state: SavedState | None = None,
    verify: bool = True,
    part: tuple[float, float] | None = None,
    key: str | None = None,
    balance: str | None = None,
    image_size: tuple[int, int] | None = None,
    channels_first: bool = False,
    cache: files.Location | None = None,
    cache_mb: float | None = None,
    **settings: Any,
) -> tf.data.Dataset:
    """Return a table as a dataset of rows, or of batches if `batch_size` is set, which is faster.

    Elements are dicts with the table's dtypes and shapes, unless `output_signature` describes a
    row: as a dict of `tf.TensorSpec` by column, or a tuple in column order. Ragged columns are
    batched as `tf.RaggedTensor`, or padded if `pad` names them. The first pass is `epoch`, and
    each pass is the next, but among several processes a peek at the first batches does not count.
    The other settings are those of `ndspark.ml.data.Reader`.

    The dataset's `state_dict(steps)` gives the state after that many of its elements. With such a
    `state`, from any number of ranks, the dataset is the rest of that epoch, for one pass. A later
    `epoch` comes first. The dataset's `classes` are those of `Reader`.
    """
    arguments = dict(locals())
    if batch_size is not None:
        batch_size = whole_number("batch_size", batch_size, least=1)
    epoch = whole_number("epoch", epoch)
    implied = {}
    if isinstance(output_signature, Mapping) and settings.get("columns") is None:
        implied["columns"] = list(output_signature)
    loader = TableLoader(uri, LoaderOptions.from_arguments(arguments, **implied))
    schedule = PassSchedule(loader, batch_size, epoch, state)
    signature = build_signature(loader, output_signature, batch_size)
    fills = padding.fill_values(pad, signature)
    gives_tuples = isinstance(output_signature, tuple | list)
    if fills and (batch_size is None or gives_tuples):
        raise UserError("pad needs a batch_size, and elements that are dicts, to hold the lengths.")

    if not fills and not any(column.is_ragged for column in tf.nest.flatten(signature)):
        dataset = dense_dataset(schedule, signature, loader.block_rows(batch_size or 1), batch_size)
    elif batch_size is None:
        dataset = _ragged_rows(schedule, signature, loader.batch_size_for_rows())
    else:
        dataset = _ragged_batches(schedule, signature, batch_size, fills)

    names = loader.column_names
    if isinstance(output_signature, tf.TensorSpec):
        dataset = dataset.map(lambda element: element[names[0]])
    elif gives_tuples:
        dataset = dataset.map(lambda element: tuple(element[name] for name in names))
    if schedule.is_resumed:
        dataset = _report_last_element(dataset, schedule)
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(schedule.steps))
    dataset = dataset.with_options(_sharding_options(loader.options.world_size))
    dataset.state_dict = schedule.state_dict
    dataset.__class__ = _with_classes(type(dataset))  # type: ignore[arg-type]
    dataset._table_classes = loader.classes
    return dataset


@functools.cache
def _with_classes(base: type) -> type:
    """Return a subclass with the property `classes`. An attribute would have to read them now."""
    classes = property(lambda dataset: dataset._table_classes.names())
    return type(base.__name__, (base,), {"classes": classes})


def _sharding_options(world_size: int) -> tf.data.Options:
    """Let tf.distribute share out a whole table by batch, but not a rank's share once more."""
    options = tf.data.Options()
    policy = tf.data.experimental.AutoShardPolicy
    options.experimental_distribute.auto_shard_policy = (
        policy.DATA if world_size == 1 else policy.OFF
    )
    return options


def _ragged_rows(schedule: PassSchedule, signature: dict, batch_size: int) -> tf.data.Dataset:
    """Return a dataset of single rows, whose shapes may vary. They are loaded in batches."""

    def rows() -> Iterator[dict[str, Any]]:
        begun = schedule.begin_pass()
        positions, _ = schedule.positions(begun)
        batches = schedule.batches(begun, positions, batch_size)
        all_rows = (row for b in batches for row in columns.rows(convert_batch(signature, b)))
        for index, row in enumerate(all_rows):
            schedule.note_progress(begun, index)
            yield row

    row_specs = tf.nest.map_structure(specs.row_spec, signature)
    return tf.data.Dataset.from_generator(rows, output_signature=row_specs)


def _ragged_batches(
    schedule: PassSchedule, signature: dict, batch_size: int, fills: dict
) -> tf.data.Dataset:
    """Return a dataset of batches in which each ragged column is padded, or is a ragged tensor."""
    for column in tf.nest.flatten(signature):
        if column.shape is None:
            raise UserError(
                f"to batch column {column.name!r}, output_signature must give its rank."
            )
    unpadded = {name: child for name, child in signature.items() if name not in fills}

    def to_element(batch: dict[str, Any]) -> dict[str, Any]:
        padded = padding.pad_batch(convert_batch(signature, batch), fills)
        return padded | map_columns(specs.to_ragged_if_needed, unpadded, padded)

    def elements() -> Iterator[dict[str, Any]]:
        begun = schedule.begin_pass()
        positions, last_batch = schedule.positions(begun)
        for step, batch in enumerate(schedule.batches(begun, positions, batch_size)):
            schedule.note_progress(begun, step * batch_size)
            yield to_element(batch)
        yield from map(to_element, schedule.batches(begun, last_batch, len(last_batch)))

    element_specs = tf.nest.map_structure(specs.batch_spec, unpadded)
    for name in fills:
        element_specs |= specs.padded_batch_specs(name, signature[name])
    return tf.data.Dataset.from_generator(elements, output_signature=element_specs)


def _report_last_element(dataset: tf.data.Dataset, schedule: PassSchedule) -> tf.data.Dataset:
    """Tell the schedule when the last element is taken.

    Waiting for the iterator to end would not do: Keras stops at the cardinality, and never asks for
    more. So the dataset is zipped with one of equal length, whose last element makes the call.
    """

    def mark_exhausted() -> np.int64:
        schedule.mark_exhausted()
        return np.int64(0)

    call = without_autograph(lambda _: tf.numpy_function(mark_exhausted, [], tf.int64))
    last = tf.data.Dataset.range(1).map(call)
    companion = tf.data.Dataset.range(max(schedule.steps - 1, 0)).concatenate(last)
    pairs = tf.data.Dataset.zip(dataset, companion)
    return pairs.map(without_autograph(lambda element, _: element))
