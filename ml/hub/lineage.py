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
from ndspark.ml.graph.model import external_data, linked

KEY = "ndspark.compressed_from"

_HASH = re.compile("[0-9a-f]{32}")
# Tensors of these types hold shapes, indices and masks, which one exporter writes and another not.
_NOT_WEIGHTS = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL, TensorProto.STRING)


def recorded(model: onnx.ModelProto) -> str | None:
    """Return the hash of the weights that `compress` made this model from, if it did."""
    text = next((entry.value for entry in model.metadata_props if entry.key == KEY), "")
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


def with_record(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model that names its lineage, for its compressed forms to inherit.

    The model is linked, or holds its weights.
    """
    if recorded(model) or not (own_hash := weights_hash(model, f"{linked.ROOT}model.onnx")):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    entries = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(copy, entries | {KEY: own_hash})
    return copy
