"""Keep what a task computed for each batch in a scratch file, for a later step to read."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ndspark.compress.execution.runner import SCRATCH_FOLDER
from ndspark.spark_ext import files


class ActivationSpillFile:
    """A sequence of pickled values on the local disk of the host that runs the current task.

    The file appears only once it is complete. A later task may run on another host, so it must
    check `exists`, and be able to compute the values again.
    """

    def __init__(self, name: str) -> None:
        self._path: Path = SCRATCH_FOLDER.get() / f"ndspark-{name}"

    def exists(self) -> bool:
        return self._path.exists()

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)

    @contextmanager
    def writing(self) -> Iterator[Callable[[Any], None]]:
        """Yield a function that appends a value. The old content can be read until the end."""
        with files.temporary_sibling(self._path) as unfinished:
            with unfinished.open("wb") as file:
                yield lambda value: pickle.dump(value, file, protocol=5)
            unfinished.replace(self._path)

    def __iter__(self) -> Iterator[Any]:
        with self._path.open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)
