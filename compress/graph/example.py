"""Make example inputs of a stated shape, on which costs are counted and models are timed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ndspark.compress.graph.network import Tensors
from ndspark.ml.feeding.batching import is_mask
from ndspark.ml.feeding.decoders import is_switch
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.binding import Port
from ndspark.spark_ext.errors import UserError, unknown

# The `shape` option holds whole shapes by input and sizes by axis name, or the only input's shape.
InputShapes = Mapping[str, int | Sequence[int]] | Sequence[int] | None

_MAX_GENERATED_VALUES = 2**26


def example_row(
    ports: Sequence[Port], shape: InputShapes, row: Tensors | None
) -> tuple[Tensors, int | None]:
    """Return one row for each input, and the batch size if `shape` or the export states one.

    `row` is a row of the user's data, and is used wherever `shape` does not ask for other sizes.
    If some input's size stays unknown, the returned row is empty.
    """
    stated = _stated_sizes(ports, shape)
    axis_sizes = _axis_sizes(ports, stated)
    feeds = {}
    batch_size = None
    for port in ports:
        sample = row[port.name] if row else None
        dims = stated[port.name] if port.name in stated else _input_dims(port, axis_sizes, sample)
        if port.dtype is None or dims is None or None in dims[1:]:
            return {}, None
        if batch_size is None and dims and not is_switch(port):
            batch_size = dims[0]
        if sample is not None and tuple(dims[1:]) == sample.shape[1:]:
            feeds[port.name] = sample
        elif dims:
            feeds[port.name] = _generate(port, [port.fixed_batch or 1, *dims[1:]])
        else:
            feeds[port.name] = _generate(port, [])
    return feeds, batch_size


def _stated_sizes(ports: Sequence[Port], shape: InputShapes) -> dict[str, list[int]]:
    """Check the `shape` option. Return the sizes that it gives, by input and by axis name."""
    if shape is None:
        return {}
    if not isinstance(shape, Mapping):
        if len(ports) != 1:
            raise UserError("the model has several inputs, so give shapes as NAME=SIZE,SIZE,...")
        shape = {ports[0].name: shape}
    axis_names = [dim for port in ports for dim in port.shape or () if isinstance(dim, str)]
    known_names = dict.fromkeys([port.name for port in ports] + axis_names)
    for name in shape:
        if name not in known_names:
            raise unknown("input or axis", name, known_names)
    stated = {name: np.atleast_1d(value).tolist() for name, value in shape.items()}
    if not all(isinstance(size, int) and size > 0 for sizes in stated.values() for size in sizes):
        raise UserError(f"shape is {dict(shape)}, expected whole sizes of 1 or more.")
    for port in ports:
        if port.name in stated and not port.takes(stated[port.name]):
            raise UserError(f"the shape of {port.name!r} is {stated[port.name]}, expected {port}.")
    return stated


def _axis_sizes(ports: Sequence[Port], stated: Mapping[str, list[int]]) -> dict[str, int]:
    """Return the sizes of named axes: those that are stated, and those within a stated shape."""
    axis_sizes = {name: sizes[0] for name, sizes in stated.items() if sizes}
    for port in ports:
        for dim, size in zip(port.shape or (), stated.get(port.name, ()), strict=False):
            if isinstance(dim, str):
                axis_sizes[dim] = size
    return axis_sizes


def _input_dims(
    port: Port, axis_sizes: Mapping[str, int], sample: np.ndarray | None
) -> list[Any] | None:
    """Return an input's sizes, with None for each unknown one, or None if its rank is unknown."""
    sample_dims = None if sample is None else [None, *sample.shape[1:]]
    if port.shape is None:
        return sample_dims
    dims = [axis_sizes.get(dim) if isinstance(dim, str) else dim for dim in port.shape]
    if sample_dims is None:
        return dims
    return [dim or sample_dim for dim, sample_dim in zip(dims, sample_dims, strict=True)]


def _generate(port: Port, shape: Sequence[int]) -> np.ndarray:
    """Return values for an input: ones for a mask, noise for other floats, and otherwise zeros."""
    if math.prod(shape) > _MAX_GENERATED_VALUES:
        raise UserError(
            f"the input {port.name!r} would have the shape {list(shape)}, and at most "
            f"{_MAX_GENERATED_VALUES:,} values can be made up for it. "
            "Give a smaller --shape, or data."
        )
    if port.dtype == object:
        return np.full(shape, "", port.dtype)
    if is_mask(port):
        return np.ones(shape, port.dtype)
    if port.dtype is not None and port.dtype.kind == "f":
        return np.asarray(np.random.default_rng(0).standard_normal(shape), port.dtype)
    return np.zeros(shape, port.dtype)


def repeat_row(feeds: Tensors, ports: Sequence[Port], rows: int) -> Tensors:
    """Repeat a row to fill a batch, unless the export fixed the batch size.

    Scalars, and the flag that tells a decoder whether to use its cache, are not repeated.
    """
    switches = [port.name for port in ports if is_switch(port)]
    if binding.fixed_batch(port for port in ports if port.name not in switches):
        return feeds
    return {
        name: np.repeat(array, rows, axis=0) if array.ndim and name not in switches else array
        for name, array in feeds.items()
    }


def count_rows(feeds: Tensors, ports: Sequence[Port]) -> int:
    """Return the number of rows in a batch: the length of its first input that holds rows."""
    arrays = (feeds[port.name] for port in ports if port.name in feeds and not is_switch(port))
    return next((len(array) for array in arrays if array.ndim), 1) or 1


def varied_batches(feeds: Tensors, ports: Sequence[Port]) -> list[Tensors]:
    """Return a row as two batches of other sizes. Probing on them shows which axes can vary.

    The second batch is also a quarter shorter along every other axis that the model leaves free.
    """
    shortened = {port.name: _shorten_free_axes(feeds[port.name], port) for port in ports}
    return [repeat_row(feeds, ports, 3), repeat_row(shortened, ports, 2)]


def _shorten_free_axes(array: np.ndarray, port: Port) -> np.ndarray:
    if not array.ndim:
        return array
    lengths = [
        length if isinstance(dim, int) else length - length // 4
        for dim, length in zip(port.shape or (), array.shape, strict=False)
    ]
    index: Any = (..., *map(slice, lengths[1:]))
    return array[index].copy()
