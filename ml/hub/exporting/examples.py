"""Read the `example` of a torch module's inputs, and make other batches like it."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ndspark.ml.hub.exporting.differences import Arrays
from ndspark.ml.hub.exporting.loaded import Tensors
from ndspark.spark_ext.errors import UserError

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Example:
    """One batch of a module's inputs, and the way to pass such a batch to it."""

    arrays: Arrays
    """The inputs by name, with floats as float32. They become the export's inputs."""

    call: Callable[[Tensors], Any]
    """Calls the module on other such inputs, and on the example's values that are no arrays."""

    @classmethod
    def read(cls, example: Any, module: Any) -> "Example":
        """Read a tensor, an array, a tuple of arguments, or a dict of them by name."""
        if isinstance(example, Mapping):
            values = dict(example)
        else:
            arguments = example if isinstance(example, tuple | list) else [example]
            values = dict(zip(positional_names(module, len(arguments)), arguments, strict=True))
        arrays = {name: _to_array(value) for name, value in values.items() if _is_array(value)}
        _check_rows(arrays, example)
        for name, value in values.items():
            if name not in arrays and not isinstance(value, bool | int | float | str | None):
                raise UserError(
                    f"the example's {name} is a {type(value).__name__}, expected a tensor or a "
                    "constant. Wrap the module in one that takes each tensor as an argument."
                )
        constants = {name: value for name, value in values.items() if name not in arrays}
        takes_keywords = isinstance(example, Mapping) and _binds(module, values)

        def call(inputs: Tensors) -> Any:
            given = constants | inputs
            if not isinstance(example, Mapping):
                return module(*(given[name] for name in values))
            return module(**given) if takes_keywords else module(given)

        return cls(arrays, call)

    @property
    def picture_shape(self) -> tuple[int, ...] | None:
        """The channels, height and width of its first input, if that is a batch of pictures."""
        shape = next(iter(self.arrays.values())).shape
        return shape[1:] if len(shape) == 4 and shape[1] in (1, 3) else None

    @property
    def token_inputs(self) -> list[str]:
        """The inputs that may be token ids of (rows, length), and the masks that go with them."""
        for ids in self.arrays.values():
            if ids.ndim == 2 and ids.dtype in (np.int32, np.int64) and ids.shape[1] > 2:
                return [name for name, array in self.arrays.items() if array.shape == ids.shape]
        return []

    def batch(self, rows: int, shorter: Collection[str] = ()) -> Arrays:
        """Return this many rows, repeated if needed. The inputs `shorter` lose half their width."""
        batch = {name: array[np.arange(rows) % len(array)] for name, array in self.arrays.items()}
        for name in shorter:
            batch[name] = batch[name][:, : batch[name].shape[1] // 2 + 1].copy()
        return batch

    def varied_batch(self, rows: int) -> Arrays:
        """Return rows that differ from each other, even if the example is one row of zeros."""
        random = np.random.default_rng(0)
        batch = self.batch(rows)
        for name, array in batch.items():
            if "mask" in name and name in self.token_inputs:
                array[-1, -1] = not array[-1, -1]
            elif array.dtype.kind == "f":
                array += random.uniform(0, array.std() or 1, array.shape)
        return batch


def positional_names(module: Any, count: int) -> list[str]:
    """Return the names of the first `count` arguments of a module's `forward`."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind in _BY_POSITION]
    return [names[index] if index < len(names) else f"input_{index}" for index in range(count)]


def _binds(module: Any, values: Mapping[str, Any]) -> bool:
    """Say whether a dict holds the module's keywords. Otherwise it is its one argument."""
    try:
        inspect.signature(module.forward).bind(**values)
    except TypeError:
        return False
    return True


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _to_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    return value.astype(np.float32) if value.dtype.kind == "f" else value


def _check_rows(arrays: Arrays, example: Any) -> None:
    if not arrays or any(array.dtype.kind not in "biuf" for array in arrays.values()):
        raise UserError(
            f"the example is of the type {type(example).__name__}, expected a batch of numbers as "
            "the module takes it: a tensor, a NumPy array, or a tuple or dict of them. For texts "
            "or photos, pass the tokeniser or the transform as preprocessor=."
        )
    row_counts = {array.shape[:1] for array in arrays.values()}
    if len(row_counts) > 1 or row_counts & {(), (0,)}:
        raise UserError(
            f"the example has {describe(arrays)}, expected the same number of rows on the first "
            "axis of each. Keep any other tensor in the module, as a buffer."
        )


def describe(inputs: Mapping[str, Any]) -> str:
    """Name each input with its shape, for a message."""
    return ", ".join(f"{name} {list(value.shape)}" for name, value in inputs.items())
