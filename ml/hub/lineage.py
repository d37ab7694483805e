"""Which model a model is, whatever file it was saved in, and which one it was compressed from.

A model is known by a hash of its weights. `compress` stores the original's hash in its result, so
a model and all its compressed forms share one *lineage*, and their embeddings may be mixed.
"""

import math
import re

import onnx
import xxhash
from onnx import TensorProto

from ndspark.ml.graph.editing.traversal import tensors
from ndspark.ml.graph.model import external_data
from ndspark.ml.graph.model.linked import ROOT, LinkedModel

KEY = "ndspark.compressed_from"
"""The key in the graph's metadata. The model's own metadata stays as the original has it."""

_HASH = re.compile("[0-9a-f]{32}")
# Tensors of these types hold shapes, indices and masks, which one exporter writes and another not.
_NOT_WEIGHTS = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL, TensorProto.STRING)


def recorded(model: onnx.ModelProto) -> str | None:
    """Return the hash of the weights that `compress` made this model from, if it did."""
    text = next((entry.value for entry in model.graph.metadata_props if entry.key == KEY), "")
    return text if _HASH.fullmatch(text) else None


def weights_hash(model: onnx.ModelProto, model_file: str | None) -> str | None:
    """Hash the values of a model's weights, in any order and by any names. It may have none."""
    digests = set()
    for tensor in tensors(model):
        if tensor.data_type not in _NOT_WEIGHTS and math.prod(tensor.dims) > 1:
            digest = xxhash.xxh3_128()
            for chunk in external_data.read_chunks(tensor, model_file):
                digest.update(chunk)
            digests.add(digest.digest())
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(digests))) if digests else None


def record_for(model: LinkedModel) -> dict[str, str]:
    """Return the metadata that a model's compressed forms get in their graphs."""
    # The locations of linked tensors are relative to the folder of this imagined file.
    lineage = recorded(model.model) or weights_hash(model.model, f"{ROOT}model.onnx")
    return {KEY: lineage} if lineage else {}
