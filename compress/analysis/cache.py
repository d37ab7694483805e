"""A cache of finished measurements, with one file for each, on disk or in an object store.

A file is named by a hash of all that decides its value, and appears whole or not at all, so jobs
can share a folder. An entry that is damaged or of another version is measured again.
"""

import hashlib
import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ndspark.ml.graph.model import mapped
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

VERSION = 1  # of the files' format


def hash_values(*values: Any) -> str:
    """Hash values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:40]


def hash_model(
    outline: onnx.ModelProto, weights: Mapping[str, np.ndarray], pre: onnx.ModelProto | None
) -> str:
    """Hash a model, given as its graph and its weights, and the graph that prepares its inputs."""
    digest = hashlib.sha256(outline.SerializeToString(deterministic=True))
    if pre is not None:
        digest.update(pre.SerializeToString(deterministic=True))
    for array in weights.values():
        mapped.record_read(array.nbytes)  # This lets the pages of a large, mapped model go.
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()


@dataclass(frozen=True)
class MeasurementCache:
    """Named entries: plain data if the name ends in `.json`, and a dict of arrays if in `.npz`."""

    folder: files.Location | None  # With none, the cache keeps nothing.
    key: Any = None  # all that every entry depends on, such as the model and the rows

    def entry_name(self, kind: str, suffix: str, *dependencies: Any) -> str:
        """Name the entry for a value that depends on the cache's key, and on these besides."""
        return f"{kind}-{hash_values(self.key, *dependencies)}{suffix}"

    def get(self, name: str) -> Any:
        """Return what `put` saved under this name, or None if there is nothing usable."""
        if self.folder is None:
            return None
        path = files.join(self.folder, name)
        if not files.exists(path):
            return None
        try:
            content = files.read_bytes(path)
            if name.endswith(".json"):
                entry = json.loads(content)
                return entry["value"] if entry["version"] == VERSION else None
            arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
            return arrays if arrays.pop("version") == VERSION else None
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            return None

    def put(self, name: str, value: Any) -> None:
        """Save a value under this name, in place of any other."""
        if self.folder is None:
            return
        content = io.BytesIO()
        if name.endswith(".json"):
            content.write(json.dumps({"version": VERSION, "value": value}).encode())
        else:
            np.savez(content, version=VERSION, **value)
        try:
            files.write_bytes(files.join(self.folder, name), content.getvalue())
        except OSError as error:
            raise UserError(f"cannot write to the cache {self.folder}: {error}") from None
