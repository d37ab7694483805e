"""The options that all loaders share, and their checks."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow.compute as pc

from spark_ext.errors import UserError, unknown


def whole_number(name: str, value: Any, least: int | None = 0) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise UserError(f"{name} is {value!r}, expected a whole number.")
    if least is not None and int(value) < least:
        raise UserError(f"{name} is {value}, expected {least} or more.")
    return int(value)


def column_names(name: str, value: Any) -> list[str]:
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(each, str) for each in names):
        raise UserError(f"{name} is {value!r}, expected the names of columns.")
    return names


@dataclass
class Settings:
    """`Reader` describes these."""

    columns: Sequence[str] | None = None
    filter: pc.Expression | None = None
    shuffle: bool = False
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    remainder: str = "drop"
    version: int | None = None
    memory_mb: float = 256

    def __post_init__(self) -> None:
        if self.columns is not None:
            self.columns = column_names("columns", self.columns)
        if self.shuffle not in (True, False, None):  # None is DataLoader's own default
            raise UserError(f"shuffle is {self.shuffle!r}, expected True or False.")
        self.shuffle = bool(self.shuffle)
        self.seed = whole_number("seed", self.seed, None)
        self.world_size = whole_number("world_size", self.world_size, 1)
        self.rank = whole_number("rank", self.rank)
        if self.version is not None:
            self.version = whole_number("version", self.version)
        if self.rank >= self.world_size:
            raise UserError(f"rank is {self.rank}, expected 0 to {self.world_size - 1}.")
        if self.remainder not in ("drop", "uneven"):
            raise UserError(f"remainder is {self.remainder!r}, expected 'drop' or 'uneven'.")
        if isinstance(self.memory_mb, np.generic):  # a state must fit JSON
            self.memory_mb = self.memory_mb.item()
        if not isinstance(self.memory_mb, int | float) or not 0 < self.memory_mb < float("inf"):
            raise UserError(f"memory_mb is {self.memory_mb!r}, expected a positive number.")

    @classmethod
    def of(cls, keywords: Mapping[str, Any], *own: str) -> "Settings":
        """`own` names the loader's other options, for the message about a misspelt one."""
        known = [field.name for field in fields(cls)]
        for name in keywords:
            if name not in known:
                raise unknown("option", name, [*known, "batch_size", "pad", *own])
        return cls(**keywords)
