"""Choose which files of a model's folder are fetched: its settings and weights, and never code."""

import fnmatch
import hashlib
import posixpath
import re
from collections.abc import Collection, Sequence

from ndspark.ml.graph.model import external_data, loading
from ndspark.spark_ext import files

GRAPHS = ("model.onnx", "onnx/model.onnx")  # where a repository without weights keeps its ONNX
_ANY_GRAPH = re.compile(r"(onnx/)?[^/]+\.onnx")
CONFIGS = ("config.json", "modules.json")  # A folder that a library saved has one of these.

# sentence-transformers keeps the small layers after its encoder in folders such as 2_Dense.
_LAYER_WEIGHTS = "[1-9]*_*/*.safetensors"
# These are all that a model needs beside its network. They include vocabularies.
SETTINGS = ("*.json", "*.txt", "*.model", "*.spm", _LAYER_WEIGHTS)
WEIGHTS = ("*.safetensors",)
# Hidden files, earlier checkpoints, and copies of the model in other formats.
IGNORED = (".*", "checkpoint-*/*", "coreml/*", "openvino/*", "original/*", "consolidated*")
_READ_BYTES = 4 * 2**20


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def is_model_weights(name: str) -> bool:
    """Say whether a path within a model's folder holds the weights of its main network."""
    return matches(name, WEIGHTS) and not matches(name, [_LAYER_WEIGHTS])


def find_graph(names: Collection[str]) -> str | None:
    """Return the ONNX file among these paths, unless they include weights to export from.

    Beside a model's settings, a lone file may have any name, such as `model_quantized.onnx`.
    """
    if any(map(is_model_weights, names)):
        return None
    usual = [name for name in GRAPHS if name in names]
    if usual or not any(name in names for name in CONFIGS):
        return next(iter(usual), None)
    others = [name for name in names if _ANY_GRAPH.fullmatch(name)]
    return others[0] if len(others) == 1 else None


def data_files(graph_name: str, location: str) -> list[str]:
    """Return the paths of the files that hold a graph's external data, which may have any names.

    `graph_name` is the graph's own path within the model's folder, and `location` is where to
    read it. A path outside the graph's folder is left out, for loading to refuse.
    """
    paths = map(posixpath.normpath, sorted(external_data.locations(loading.decode(location))))
    folder = posixpath.dirname(graph_name)
    return [posixpath.join(folder, path) for path in paths if not path.startswith(("/", ".."))]


def sha256(location: str) -> str:
    """Return the hash of a file's content."""
    with files.open_file(location) as file:
        digest = hashlib.sha256()
        while chunk := file.read(_READ_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
