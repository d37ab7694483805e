"""Notice a collapse in a job that has no rows, by running both models on noise.

A model may answer noise quite unlike real rows, so this cannot tell how much was lost. It only
catches a model whose outputs have next to nothing in common with the reference's.
"""

from collections.abc import Sequence

import numpy as np

from ndspark.compress.evaluate import collapse
from ndspark.compress.graph.network import Tensors
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.linked import LinkedModel
from ndspark.ml.graph.running import runtime
from ndspark.spark_ext.errors import UserError

_UNRELATED_ERROR = 0.7  # An output of zeros has a relative error of 1.


def collapses_on_noise(
    reference: LinkedModel, model: LinkedModel, example: Tensors, outputs: Sequence[str]
) -> list[str]:
    """Return a sentence for each collapsed output. The inputs have the shapes of `example`."""
    if not outputs:
        return []
    random = np.random.default_rng(0)
    feeds = {
        name: np.asarray(random.standard_normal(array.shape), array.dtype)
        if array.dtype.kind == "f" and array.std() > 0  # A mask is constant, and stays so.
        else array
        for name, array in example.items()
    }
    try:
        before = binding.run(runtime.low_memory_session(reference.model, threads=1), feeds, outputs)
    except UserError:  # The model does not take just any numbers.
        return []
    after = binding.run(runtime.low_memory_session(model.model, threads=1), feeds, outputs)
    sentences = []
    for name, old, new in zip(outputs, before, after, strict=True):
        if old.shape != new.shape:
            continue
        finite = np.isfinite(old)
        old, new = old[finite].astype(float), new[finite].astype(float)
        if not np.isfinite(new).all():
            sentences.append(collapse.describe(name, "", is_finite=False))
        elif np.linalg.norm(new - old) > _UNRELATED_ERROR * np.linalg.norm(old):
            sentences.append(collapse.describe(name, " on made-up inputs"))
    return sentences
