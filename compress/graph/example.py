"""Inputs of a stated shape, on which costs are counted and models are timed."""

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

InputShapes = Mapping[str, int | Sequence[int]] | Sequence[int] | None

_MOST_VALUES = 2**26


def example_row(
    ports: Sequence[Port], shape: InputShapes, row: Tensors | None
) -> tuple[Tensors, int | None]:
    """Return one row for each input, and the batch size if `shape` or the export states one.

    `shape` gives whole shapes by input, or sizes by the name of an axis. It overrides `row`.
    """
    if shape is not None and not isinstance(shape, Mapping):
        if len(ports) != 1:
            raise UserError("the model has several inputs, so give shapes as NAME=SIZE,SIZE,...")
        shape = {ports[0].name: shape}
    given = dict(shape or {})
    axes = [dim for port in ports for dim in port.shape or () if isinstance(dim, str)]
    for name in given.keys() - {*axes, *(port.name for port in ports)}:
        raise unknown("input or axis", name, dict.fromkeys([port.name for port in ports] + axes))
    sizes = {name: np.atleast_1d(value).tolist() for name, value in given.items()}
    if not all(isinstance(size, int) and size > 0 for value in sizes.values() for size in value):
        raise UserError(f"shape is {given}, expected whole sizes of 1 or more.")
    for port in (port for port in ports if port.name in given):
        if not port.takes(sizes[port.name]):
            raise UserError(f"the shape of {port.name!r} is {sizes[port.name]}, expected {port}.")
        named = zip(port.shape or (), sizes[port.name], strict=False)
        sizes.update({dim: [size] for dim, size in named if isinstance(dim, str)})
    feeds, batch = {}, None
    for port in ports:
        seen = (None, *row[port.name].shape[1:]) if row else None
        declared = port.shape if port.shape is not None else seen
        if port.name in given:
            dims = sizes[port.name]
        else:
            dims = [
                sizes.get(dim, [None])[0] if isinstance(dim, str) else dim for dim in declared or ()
            ]
            dims = [dim or other for dim, other in zip(dims, seen or dims, strict=True)]
        if port.dtype is None or None in dims[1:] or (declared is None and not dims):
            return {}, None
        batch = batch or (dims[0] if dims and not is_switch(port) else None)
        if row and seen and tuple(dims[1:]) == seen[1:]:
            feeds[port.name] = row[port.name]
        else:
            feeds[port.name] = _made_up(port, [port.fixed_batch or 1, *dims[1:]] if dims else [])
    return feeds, batch


def _made_up(port: Port, shape: Sequence[int]) -> np.ndarray:
    if math.prod(shape) > _MOST_VALUES:
        raise UserError(
            f"the input {port.name!r} would have the shape {list(shape)}, and at most "
            f"{_MOST_VALUES:,} values can be made up for it. Give a smaller --shape, or data."
        )
    if port.dtype is not None and port.dtype.kind == "f" and not is_mask(port):
        return np.asarray(np.random.default_rng(0).standard_normal(shape), port.dtype)
    return np.full(shape, "" if port.dtype == object else is_mask(port), port.dtype)


def repeat_row(feeds: Tensors, ports: Sequence[Port], rows: int) -> Tensors:
    """Repeat a row to fill a batch, unless the export fixed its size."""
    switches = [port.name for port in ports if is_switch(port)]
    if binding.fixed_batch(port for port in ports if port.name not in switches):
        return feeds
    return {
        name: np.repeat(array, rows, axis=0) if array.ndim and name not in switches else array
        for name, array in feeds.items()
    }


def varied_batches(feeds: Tensors, ports: Sequence[Port]) -> list[Tensors]:
    """Return one row as batches of two other sizes, the second shorter on every free axis."""
    shorter = {}
    for port in ports:
        array, dims = feeds[port.name], port.shape or ()
        ends = [
            n if isinstance(d, int) else n - n // 4 for d, n in zip(dims, array.shape, strict=False)
        ]
        index: Any = (..., *map(slice, ends[1:]))
        shorter[port.name] = array[index].copy() if array.ndim else array
    return [repeat_row(feeds, ports, 3), repeat_row(shorter, ports, 2)]
