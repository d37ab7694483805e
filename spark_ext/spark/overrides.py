"""Override a session's settings for a while, safely when several threads do so at once."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from pyspark.sql import SparkSession


@dataclass
class _SettingOverride:
    original: str | None  # None if the setting was unset
    users: int = 0  # the blocks that need the override and have not ended


_lock = threading.Lock()
_overrides: dict[tuple[int, str], _SettingOverride] = {}  # by the session's id and the setting


@contextmanager
def override_settings(spark: SparkSession, settings: Mapping[str, str]) -> Iterator[None]:
    """Apply settings to a session, and restore each when the last block that needs it ends."""
    with _lock:
        for name, value in settings.items():
            key = id(spark), name
            override = _overrides.get(key) or _SettingOverride(spark.conf.get(name, None))
            spark.conf.set(name, value)
            override.users += 1
            _overrides[key] = override
    try:
        yield
    finally:
        with _lock:
            # The counts come first, since the calls to Spark fail if its JVM has stopped.
            originals = {}
            for name in settings:
                key = id(spark), name
                _overrides[key].users -= 1
                if not _overrides[key].users:
                    originals[name] = _overrides.pop(key).original
            for name, original in originals.items():
                if original is None:
                    spark.conf.unset(name)
                else:
                    spark.conf.set(name, original)
