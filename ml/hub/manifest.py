"""The list of files that ndspark leaves in each model's folder that it writes.

It shows that a folder holds nothing of the user's, so that it may be replaced. It also shows that a
sentence-transformers folder is unchanged, so that the model it was made from can be read from it.
"""

import json
from pathlib import Path

from ndspark.ml.graph.model import loading
from ndspark.ml.hub import model_files
from ndspark.spark_ext import files

NAME = "ndspark.json"

# A sentence-transformers folder has two graphs, which share the file of weights: the library's, and
# the original one with its card. The library would warn of a second name that ends in ".onnx".
ORIGINAL_GRAPH = "onnx/ndspark.graph"
WEIGHTS = "onnx/model.onnx_data"


def write(folder: Path) -> None:
    """List the files that a local folder has, each with its hash."""
    found = files.walk(folder)
    hashes = {name: model_files.sha256(info.path) for name, info in found.items() if info.is_file}
    (folder / NAME).write_text(json.dumps({"version": 1, "files": hashes}, indent=2) + "\n")


def read(folder: str) -> dict[str, str]:
    """Return the hash of each file that ndspark wrote in a folder, by its path there."""
    location = files.join(folder, NAME)
    if not files.info(location).is_file:
        return {}
    try:
        return dict(json.loads(files.read_bytes(location))["files"])
    except (ValueError, KeyError, TypeError):  # The file is somebody else's.
        return {}


class SentenceFolderOrigin:
    """The `Origin` of the model from which ndspark wrote a sentence-transformers folder."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._hashes = read(name)

    def is_unchanged(self) -> bool:
        """Say whether ndspark wrote the folder, and nobody has edited its settings or graphs."""
        if ORIGINAL_GRAPH not in self._hashes:
            return False
        found = {name: info for name, info in files.walk(self.name).items() if info.is_file}
        return found.keys() >= self._hashes.keys() and all(
            model_files.sha256(files.join(self.name, name)) == expected
            for name, expected in self._hashes.items()
            if name != WEIGHTS  # Hashing these would download them, for a folder in a store.
        )

    @property
    def revision(self) -> str:
        return json.dumps(self._hashes)

    def fetch(self, folder: Path, *, weights: bool = True) -> None:
        model = loading.load_model(files.join(self.name, ORIGINAL_GRAPH))
        loading.save_model(model, folder / model_files.GRAPHS[0])
