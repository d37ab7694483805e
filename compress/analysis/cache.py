"""Finished measurements, one file each, on disk or S3.

A file is named by a hash of all that decides its value, and appears whole or not at all, so runs
can share a folder. One that is damaged or outdated is measured again.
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

VERSION = 1


def hash_values(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:40]


def hash_model(
    outline: onnx.ModelProto, arrays: Mapping[str, np.ndarray], pre: onnx.ModelProto | None
) -> str:
    """Hash a model, and the graph that prepares its inputs."""
    found = hashlib.sha256()
    for model in filter(None, (outline, pre)):
        found.update(model.SerializeToString(deterministic=True))
    for array in arrays.values():
        mapped.record_read(array.nbytes)
        found.update(np.ascontiguousarray(array).view(np.uint8).data)
    return found.hexdigest()


@dataclass(frozen=True)
class MeasurementCache:
    """With no folder, it keeps nothing. `key` is all that every entry depends on."""

    folder: files.Location | None
    key: Any = None

    def entry_name(self, kind: str, suffix: str, *facts: Any) -> str:
        return f"{kind}-{hash_values(self.key, *facts)}{suffix}"

    def get(self, name: str) -> Any:
        """Return what `put` saved under a name that ends in `.json` or `.npz`, or else None."""
        if self.folder is None or not files.exists(files.join(self.folder, name)):
            return None
        try:
            data = files.read_bytes(files.join(self.folder, name))
            if name.endswith(".json"):
                entry = json.loads(data)
                return entry["value"] if entry["version"] == VERSION else None
            arrays = dict(np.load(io.BytesIO(data), allow_pickle=False))
            return arrays if arrays.pop("version") == VERSION else None
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            return None

    def put(self, name: str, value: Any) -> None:
        if self.folder is None:
            return
        data = io.BytesIO()
        if name.endswith(".json"):
            data.write(json.dumps({"version": VERSION, "value": value}).encode())
        else:
            np.savez(data, version=VERSION, **value)
        try:
            files.write_bytes(files.join(self.folder, name), data.getvalue())
        except OSError as error:
            raise UserError(f"cannot write to the cache {self.folder}: {error}") from None
