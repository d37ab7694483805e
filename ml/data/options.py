"""The options that all three loaders share, and their checks.

To add an option, give `LoaderOptions` a field, and `Reader` a keyword of the same name and default.
The loaders for torch and TensorFlow then accept it through their `**settings`.
"""

import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.types import pixels

DEFAULT_CACHE_MB = 10_240


@dataclass
class LoaderOptions:
    """Checked and normalised options. The docstring of `Reader` says what each one means."""

    columns: Sequence[str] | None = None
    filter: pc.Expression | None = None
    shuffle: bool = False
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    remainder: str = "drop"
    version: int | None = None
    memory_mb: float = 256
    verify: bool = True
    modes: Mapping[str, str] | None = None
    part: tuple[float, float] | None = None
    key: str | None = None
    key_type: str | None = None
    balance: str | None = None
    image_size: tuple[int, int] | None = None
    scale_boxes: bool | Mapping[str, str] | None = None
    channels_first: bool = False
    cache: files.Location | None = None
    cache_mb: float | None = None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], **overrides: Any) -> "LoaderOptions":
        """Pick the shared options out of a loader's arguments.

        `arguments` is what `locals()` gives on the first line of the loader's constructor. Its
        entry "settings", if any, holds further keywords, each of which must be a shared option.
        """
        names = [field.name for field in fields(cls)]
        settings = arguments.get("settings", {})
        for name in settings:
            if name not in names:
                not_listed = (*names, "self", "uri", "settings")
                loader_keywords = [keyword for keyword in arguments if keyword not in not_listed]
                raise unknown("option", name, names + loader_keywords)
        spelled_out = {name: arguments[name] for name in names if name in arguments}
        return cls(**(spelled_out | settings | overrides))

    def __post_init__(self) -> None:
        if self.columns is not None:
            self.columns = column_names("columns", self.columns)
        if self.version is not None:
            self.version = whole_number("version", self.version)
        self.memory_mb = _megabytes("memory_mb", self.memory_mb)
        _check_flag("verify", self.verify)
        self._check_order()
        self._check_ranks()
        self._check_part()
        self._check_images()
        self._check_cache()

    def _check_order(self) -> None:
        if self.shuffle is not None:  # None is accepted because it is DataLoader's own default.
            _check_flag("shuffle", self.shuffle)
        _check_column_name("balance", self.balance)
        self.shuffle = bool(self.shuffle) or self.balance is not None
        self.seed = whole_number("seed", self.seed, least=None)

    def _check_ranks(self) -> None:
        self.world_size = whole_number("world_size", self.world_size, least=1)
        self.rank = whole_number("rank", self.rank)
        if self.rank >= self.world_size:
            raise UserError(f"rank is {self.rank}, expected 0 to {self.world_size - 1}.")
        if self.remainder not in ("drop", "always_drop", "uneven"):
            raise UserError(
                f"remainder is {self.remainder!r}, expected 'drop' or 'uneven', or 'always_drop' "
                "to drop rows in evaluation too."
            )

    def _check_part(self) -> None:
        _check_column_name("key", self.key)
        if self.key_type not in (None, "number", "text"):
            raise UserError(f"key_type is {self.key_type!r}, expected 'number' or 'text'.")
        if self.part is None:
            if self.key is not None or self.key_type is not None:
                raise UserError("key decides the rows of a part. Pass one, such as part=(0, 0.8).")
            return
        if not _is_pair(self.part, numbers.Real) or not 0 <= self.part[0] < self.part[1] <= 1:
            raise UserError(
                f"part is {self.part!r}, expected two rising numbers from 0 to 1, such as (0, 0.8)."
            )
        self.part = float(self.part[0]), float(self.part[1])
        if self.key is None:
            self.key = "id"

    def _check_images(self) -> None:
        _check_flag("channels_first", self.channels_first)
        if not isinstance(self.modes, Mapping | None):
            raise UserError(f"modes is {self.modes!r}, expected a dict such as {{'mask': 'P'}}.")
        if isinstance(self.scale_boxes, Mapping):
            self.scale_boxes = dict(self.scale_boxes)
        elif not isinstance(self.scale_boxes, bool | None):
            raise UserError(
                f"scale_boxes is {self.scale_boxes!r}, expected True, False or a dict such as "
                "{'boxes': 'image'}."
            )
        if self.image_size is None:
            if self.scale_boxes:
                raise UserError("scale_boxes makes boxes follow image_size. Pass that too.")
            return
        if not _is_pair(self.image_size, numbers.Integral):
            raise UserError(
                f"image_size is {self.image_size!r}, expected (height, width), such as (224, 224)."
            )
        self.image_size = int(self.image_size[0]), int(self.image_size[1])
        pixels.check_size(*self.image_size, "image_size")

    def _check_cache(self) -> None:
        if not isinstance(self.cache, str | os.PathLike | None):
            raise UserError(f"cache is {self.cache!r}, expected a folder's path.")
        if self.cache is not None:
            self.cache = files.normalize(self.cache)
        if self.cache_mb is not None:
            self.cache_mb = _megabytes("cache_mb", self.cache_mb)
            if self.cache is None:
                raise UserError("cache_mb bounds a cache. Name its folder with cache=.")


def whole_number(option: str, value: Any, least: int | None = 0) -> int:
    """Return an option's value as a Python int, or refuse it."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise UserError(f"{option} is {value!r}, expected a whole number.")
    if least is not None and int(value) < least:
        raise UserError(f"{option} is {value}, expected {least} or more.")
    return int(value)


def column_names(option: str, value: Any) -> list[str]:
    """Return an option's value, which is one name or several, as a list."""
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in names):
        raise UserError(f"{option} is {value!r}, expected the names of columns.")
    return names


def null_filter_advice(path: Sequence[str]) -> str:
    """Return the sentence that tells a user how to filter out a column's or a field's nulls."""
    field = f"pyarrow.compute.field({', '.join(map(repr, path))})"
    return f"Leave such rows out with filter={field}.is_valid()."


def _check_flag(option: str, value: Any) -> None:
    if value not in (True, False):
        raise UserError(f"{option} is {value!r}, expected True or False.")


def _check_column_name(option: str, value: Any) -> None:
    if not isinstance(value, str | None):
        raise UserError(f"{option} is {value!r}, expected a column's name.")


def _megabytes(option: str, value: Any) -> float:
    if isinstance(value, np.generic):  # The value goes into saved states, which must fit JSON.
        value = value.item()
    if not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise UserError(f"{option} is {value!r}, expected a positive number.")
    return value


def _is_pair(value: Any, number_type: type) -> bool:
    if not isinstance(value, Sequence | np.ndarray) or len(value) != 2:
        return False
    return all(isinstance(n, number_type) and not isinstance(n, bool) for n in value)
