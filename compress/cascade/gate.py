"""How sure a model is of a row: the *gap* in logits between its answer and the nearest other one.

It is written once, as a graph, so that the search sees the same gaps as the finished cascade.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import TensorProto

from ndspark.compress.evaluate.answers import ChunkAnswers, ClassScores
from ndspark.ml.graph.authoring.expression import Expr
from ndspark.ml.graph.authoring.operators import op
from ndspark.ml.graph.running import runtime

_LEAST_PROBABILITY = 1e-30  # It keeps a logarithm finite.
_LARGEST_GAP = 1e30  # It stands in for infinity, which masked classes give.


def gap(outputs: Mapping[str, Expr], class_scores: Sequence[ClassScores]) -> Expr:
    """Return each row's least gap in any of its class scores. Each output is `(rows, scores)`."""
    return op.Min(*(_gap_in(outputs[scores.name], scores) for scores in class_scores))


def measure_gaps(
    answers: Sequence[ChunkAnswers], class_scores: Sequence[ClassScores]
) -> np.ndarray:
    """Return a model's gap for each row. A row whose scores have NaN gets the least, 0."""
    feeds = {}
    for scores in class_scores:
        values = np.concatenate([chunk.model.outputs[scores.name] for chunk in answers])
        feeds[scores.name] = values.reshape(len(values), -1)
    gaps = gap({name: Expr(name) for name in feeds}, class_scores)
    model = op.to_onnx(feeds, {"ndspark/gap": gaps})
    (found,) = runtime.make_session(model, threads=1).run(None, feeds)
    return np.nan_to_num(found, nan=0, posinf=_LARGEST_GAP)


def _gap_in(output: Expr, scores: ClassScores) -> Expr:
    values = op.Cast(output, to=TensorProto.FLOAT)
    logits = _log(values) if scores.holds_probabilities else values
    if scores.is_yes_or_no:
        if scores.holds_probabilities:
            logits = op.Sub(logits, _log(op.Sub(1.0, values)))
        return op.ReduceMin(op.Abs(logits), axes=[1], keepdims=0)
    best_two, _ = op.TopK(logits, [2])
    return op.Sub(op.Gather(best_two, 0, axis=1), op.Gather(best_two, 1, axis=1))


def _log(probabilities: Expr) -> Expr:
    return op.Log(op.Max(probabilities, _LEAST_PROBABILITY))
