"""Train TensorFlow and Keras straight from a Parquet or Delta table."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from pyspark.sql import types as T

from ml.data import padding
from ml.data.feed import Feed
from ml.data.forms import Form
from ml.data.settings import Settings, whole_number
from ml.data.signature import Promise
from spark_ext import columns, files
from spark_ext.errors import UserError, require, unknown

if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = require("tensorflow", "tf")

__all__ = ["from_rikai", "from_table"]

_EFFORT = 8  # a static shape is a promise, so take a larger sample than other loaders do


def from_table(
    uri: files.Location,
    *,
    output_signature: Any = None,
    batch_size: int | None = None,
    pad: padding.Pad = None,
    epoch: int = 0,
    **settings: Any,
) -> "tf.data.Dataset":
    """Return a table as a dataset of rows, or of batches if `batch_size` is set, which is faster.

    Elements are dicts with the table's dtypes and shapes, unless `output_signature` describes a
    row: as a dict of `tf.TensorSpec` by column, or a tuple in column order. Ragged columns are
    batched as `tf.RaggedTensor`, or padded if `pad` names them. The first pass is `epoch`, and
    each pass is the next. The other settings are those of `ml.data.Reader`.
    """
    size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
    epochs = itertools.count(whole_number("epoch", epoch))
    if isinstance(output_signature, Mapping) and settings.get("columns") is None:
        settings["columns"] = list(output_signature)
    feed = Feed(uri, Settings.of(settings, "output_signature", "epoch"))
    promises = _promises(feed, output_signature, size)
    fills = padding.fills(pad, promises)
    as_tuple = isinstance(output_signature, tuple | list)
    if fills and (size is None or as_tuple):
        raise UserError("pad needs a batch_size, and elements that are dicts, to hold the lengths.")

    def batches(rows: int) -> Iterator[dict[str, Any]]:
        return feed.batches(next(epochs), feed.span(), rows)

    if not fills and not any(map(_is_ragged, tf.nest.flatten(promises))):
        dataset = _in_blocks(feed, epochs, promises, block := feed.block(size or 1))
        if block != size:
            dataset = dataset.rebatch(size) if size else dataset.unbatch()
    elif size:
        dataset = _in_ragged_batches(lambda: batches(size), promises, fills)
    else:
        dataset = _in_rows(lambda: batches(min(feed.block(1), 256)), promises)
    if isinstance(output_signature, tf.TensorSpec):
        dataset = dataset.map(lambda row: row[feed.names[0]])
    elif as_tuple:
        dataset = dataset.map(lambda row: tuple(row[name] for name in feed.names))
    return dataset.apply(tf.data.experimental.assert_cardinality(len(feed.span()[:: size or 1])))


from_rikai = from_table


def _promises(feed: Feed, signature: Any, size: int | None) -> dict[str, Any]:
    if isinstance(signature, tuple | list | tf.TensorSpec):
        specs = [signature] if isinstance(signature, tf.TensorSpec) else signature
        if len(specs) != len(feed.names):
            raise UserError(
                f"output_signature has {len(specs)} entries, but there are {len(feed.names)} "
                f"columns: {', '.join(feed.names)}. Choose and order them with columns=[...]."
            )
        signature = dict(zip(feed.names, specs, strict=True))
    forms = dict(feed.survey(_EFFORT))
    for column in feed.plan.columns:
        if isinstance(column.data_type, T.DecimalType):
            forms[column.name] = Form(np.dtype(np.float64), ())
    return _inferred("", forms) if signature is None else _declared("", forms, signature, size)


def _inferred(name: str, form: Any) -> Any:
    if isinstance(form, dict):
        return {key: _inferred(f"{name}.{key}".lstrip("."), child) for key, child in form.items()}
    if form is None or form.dtype is None or form.shape is None:
        why = "no row has a value" if form is None else "its rows differ in dtype or rank"
        raise UserError(
            f"cannot infer the type of column {name!r}: {why}. "
            "Pass an output_signature, or leave it out with columns=[...]."
        )
    dtype = np.dtype(np.int64) if form.dtype.kind in "Mm" else form.dtype
    return Promise(name, dtype, form.shape, is_inferred=True)


def _declared(name: str, form: Any, spec: Any, size: int | None) -> Any:
    if isinstance(spec, Mapping) and not isinstance(form, Form):
        for key in spec:
            if form is not None and key not in form:
                raise unknown(f"field of {name!r}" if name else "column", key, form)
        return {
            key: _declared(f"{name}.{key}".lstrip("."), form and form[key], child, size)
            for key, child in spec.items()
        }
    if not isinstance(spec, tf.TensorSpec) or isinstance(form, dict):
        expected = (
            f"a dict with keys from {list(form)}" if isinstance(form, dict) else "a TensorSpec"
        )
        raise UserError(
            f"output_signature has {spec!r} for {name or 'a row'}, expected {expected}."
        )
    dtype = np.dtype(spec.dtype.as_numpy_dtype)
    shape = None if spec.shape.rank is None else tuple(spec.shape)
    promise = Promise(name, dtype, shape)
    if form is None:
        return promise
    if size and shape and shape[0] in (None, size) and not promise.accepts(form.shape):
        promise = Promise(name, dtype, shape[1:])  # it describes a batch
    promise.check(form)
    return promise


def _is_ragged(promise: Promise) -> bool:
    return promise.shape is None or None in promise.shape


def _each(change: Callable[[Promise, Any], Any], promises: Any, values: Any) -> Any:
    """Apply `change` to each tensor column of a batch."""
    if not isinstance(promises, dict):
        return change(promises, values)
    if isinstance(values, list):  # structs, some of them null
        values = {key: [row and row[key] for row in values] for key in promises}
    return {key: _each(change, child, values[key]) for key, child in promises.items()}


def _fitted(promise: Promise, values: Any) -> Any:
    """Return a column as one array, or as a list of arrays if it is ragged."""
    if isinstance(values, np.ndarray):
        values = promise.rows(values)
        return [values[n, ...] for n in range(len(values))] if _is_ragged(promise) else values
    rows = [promise.row(value) for value in values]
    return rows if _is_ragged(promise) else np.stack(rows)


def _dense_spec(promise: Promise, *leading: None) -> "tf.TensorSpec":
    shape = None if promise.shape is None else (*leading, *promise.shape)
    return tf.TensorSpec(shape, tf.string if promise.dtype.kind == "O" else promise.dtype)


def _in_blocks(feed: Feed, epochs: Iterator[int], promises: dict, rows: int) -> "tf.data.Dataset":
    """Cross from Python to TensorFlow once for many batches: each crossing is slow.

    `from_generator` would copy each block, and make the whole process's malloc slower. Without it,
    nothing tells us that a pass was abandoned. So a new pass closes the others, and one that is
    still alive opens again where it was.
    """
    specs = [_dense_spec(promise, None) for promise in tf.nest.flatten(promises)]
    span, paused = feed.span(), dict[tuple[int, int], Iterator[dict[str, Any]]]()

    def begin() -> np.int64:
        paused.clear()
        return np.int64(next(epochs))

    def fetch(place: np.ndarray) -> list[np.ndarray]:
        epoch, start = place.tolist()
        batches = paused.pop((epoch, start), None) or feed.batches(epoch, span[start:], rows)
        block = next(batches)
        if start + rows < len(span):
            paused[epoch, start + rows] = batches
        return tf.nest.flatten(_each(_fitted, promises, block))

    @tf.autograph.experimental.do_not_convert
    def one_pass(_: "tf.Tensor") -> "tf.data.Dataset":
        epoch = tf.reshape(tf.numpy_function(begin, [], tf.int64), ())

        def block(start: "tf.Tensor") -> dict:
            found = tf.numpy_function(fetch, [tf.stack([epoch, start])], [s.dtype for s in specs])
            tensors = tf.nest.flatten(found)
            for tensor, spec in zip(tensors, specs, strict=True):
                tensor.set_shape(spec.shape)
            return tf.nest.pack_sequence_as(promises, tensors)

        starts = tf.data.Dataset.range(0, len(span), rows)
        return starts.map(tf.autograph.experimental.do_not_convert(block))

    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False  # the feed reads ahead already
    dataset = tf.data.Dataset.range(1).flat_map(one_pass).with_options(options)
    weakref.finalize(dataset, paused.clear)  # TensorFlow keeps the functions above for ever
    return dataset


def _in_rows(batches: Callable, promises: dict) -> "tf.data.Dataset":
    return tf.data.Dataset.from_generator(
        lambda: (row for b in batches() for row in columns.rows(_each(_fitted, promises, b))),
        output_signature=tf.nest.map_structure(_dense_spec, promises),
    )


def _in_ragged_batches(batches: Callable, promises: dict, fills: dict) -> "tf.data.Dataset":
    for promise in tf.nest.flatten(promises):
        if promise.shape is None:
            raise UserError(
                f"to batch column {promise.name!r}, output_signature must give its rank."
            )
    unpadded = {name: child for name, child in promises.items() if name not in fills}

    def element(batch: dict[str, Any]) -> dict[str, Any]:
        fitted = _each(_fitted, promises, batch)
        return padding.padded(fitted, fills) | _each(_ragged, unpadded, fitted)

    specs = tf.nest.map_structure(_ragged_spec, unpadded)
    for name in fills:
        specs |= _padded_specs(name, promises[name])
    return tf.data.Dataset.from_generator(lambda: map(element, batches()), output_signature=specs)


def _ragged_rank(promise: Promise) -> int:
    return max((axis + 1 for axis, n in enumerate(promise.shape or ()) if n is None), default=0)


def _ragged_spec(promise: Promise) -> Any:
    spec, rank = _dense_spec(promise, None), _ragged_rank(promise)
    shape = [None] * (rank + 1) + list(spec.shape[rank + 1 :])
    return tf.RaggedTensorSpec(shape, spec.dtype, rank) if rank else spec


def _ragged(promise: Promise, rows: Any) -> Any:
    if not (rank := _ragged_rank(promise)):
        return rows
    flat = np.concatenate([r.reshape(math.prod(r.shape[:rank]), *r.shape[rank:]) for r in rows])
    lengths = [
        np.repeat([row.shape[axis] for row in rows], [math.prod(row.shape[:axis]) for row in rows])
        for axis in range(rank)
    ]
    values = tf.constant(flat, _dense_spec(promise).dtype)
    return tf.RaggedTensor.from_nested_row_lengths(values, lengths, validate=False)


def _padded_specs(name: str, promise: Any) -> dict[str, Any]:
    if isinstance(promise, dict):
        return {
            name: {k: v for key in promise for k, v in _padded_specs(key, promise[key]).items()}
        }
    specs = {name: _dense_spec(promise, None)}
    if len(promise.shape) > 0:
        specs[f"{name}_length"] = tf.TensorSpec([None], tf.int64)
    if len(promise.shape) > 1:
        specs[f"{name}_shape"] = tf.TensorSpec([None, len(promise.shape)], tf.int64)
    return specs
