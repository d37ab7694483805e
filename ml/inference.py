"""Run an ONNX model over a DataFrame, to add its outputs as columns, search them or measure it."""

from typing import TYPE_CHECKING, Any

from ndspark.ml.evaluation.compare import compare
from ndspark.ml.evaluation.comparison import Comparison
from ndspark.ml.evaluation.evaluate import evaluate
from ndspark.ml.metrics.metric import Metric
from ndspark.ml.scoring.predict import predict
from ndspark.ml.scoring.sql import register_model
from ndspark.ml.search.nearest import nearest

if TYPE_CHECKING:
    from ndspark.ml.scoring.transformer import OnnxModel

__all__ = [
    "Comparison",
    "Metric",
    "OnnxModel",
    "compare",
    "evaluate",
    "nearest",
    "predict",
    "register_model",
]


def __getattr__(name: str) -> Any:
    """Import `OnnxModel` only when it is asked for, since `pyspark.ml` is slow to import."""
    if name != "OnnxModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ndspark.ml.scoring.transformer import OnnxModel

    return OnnxModel
