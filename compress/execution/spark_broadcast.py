"""Send values to executors as files whose arrays are mapped, so a task reads only what it uses."""

import functools
import inspect
import pickle
import shutil
import struct
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, Generic

from pyspark import cloudpickle
from pyspark.sql import SparkSession

from ndspark.compress.execution.runner import T
from ndspark.ml.graph.model import mapped
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import ship

_END = struct.Struct("<Q")  # the file ends with the place of its index

_released: set[str] = set()


@dataclass(frozen=True)
class SparkBroadcast(Generic[T]):
    shipment: ship.Shipment

    def open(self) -> T:
        return _load(self.shipment)


def send(spark: SparkSession, value: T, name: str) -> SparkBroadcast[T]:
    buffers: list[pickle.PickleBuffer] = []
    if callable(value):
        data = _pickled_with_source(value)
    else:
        data = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)

    def write(file: BinaryIO) -> None:
        spans = [
            mapped.append_aligned(file, one)
            for one in (memoryview(data), *(b.raw() for b in buffers))
        ]
        file.write(pickle.dumps(spans) + _END.pack(file.tell()))

    return SparkBroadcast(ship.lend(spark, name, write))


def release(folder: Path, prefixes: Iterable[str]) -> None:
    """On an executor, unmap and delete all whose name starts in one of these ways."""
    if fresh := tuple(set(prefixes) - _released):
        _released.update(fresh)
        _load.cache_clear()
        for path in folder.iterdir():
            if path.name.startswith(fresh):
                with suppress(OSError):  # another of the executor's workers is doing it
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


@functools.lru_cache(maxsize=64)
def _load(shipment: ship.Shipment) -> Any:
    view = mapped.map_file(shipment.path()).data
    (index,) = _END.unpack(view[-_END.size :])
    data, *buffers = (view[start:end] for start, end in pickle.loads(view[index:]))
    return pickle.loads(data, buffers=buffers)


def _pickled_with_source(function: Any) -> bytes:
    """Pickle a user's function with its module and those beside it, which executors lack."""
    inner = function.func if isinstance(function, functools.partial) else function
    scope = getattr(inner, "__globals__", None) or getattr(inspect.getmodule(inner), "__dict__", {})
    home = scope.get("__file__")
    installed = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]

    def beside(module: ModuleType) -> bool:
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not home or not isinstance(file, str) or not file.endswith(".py"):
            return False
        ours = module.__name__.partition(".")[0] == "ndspark"
        shared = ours or "site-packages" in file or file.startswith(tuple(installed))
        return not shared and Path(file).is_relative_to(Path(home).parent)

    already = cloudpickle.list_registry_pickle_by_value()
    local = {m for name, m in sys.modules.copy().items() if name not in already and beside(m)}
    local = {module for module in local if module.__name__ in sys.modules}
    for module in local:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(function)
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(
            f"eval_func cannot be sent to executors: {error}. "
            "Open sessions and files inside it, not around it."
        ) from None
    finally:
        for module in local:
            cloudpickle.unregister_pickle_by_value(module)
