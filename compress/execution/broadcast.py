"""Handles through which tasks get large values, such as a network or a chunk of rows.

A task is pickled with all that it refers to. So it refers to a small handle, and opens that when it
runs. `TaskRunner.broadcast` makes the handles.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Broadcast(Protocol[T_co]):
    """A small handle on a value that reaches each executor once."""

    def open(self) -> T_co:
        """Return the value. Tasks share it, so they must not change it."""


@dataclass(frozen=True)
class LocalBroadcast(Generic[T]):
    """The handle for tasks that run in this process, which simply holds the value."""

    value: T

    def open(self) -> T:
        return self.value


@dataclass(frozen=True)
class BroadcastItem(Generic[T]):
    """A handle on one of several values that were broadcast together, so as to share arrays."""

    values: Broadcast[Sequence[T]]
    index: int

    def open(self) -> T:
        return self.values.open()[self.index]
