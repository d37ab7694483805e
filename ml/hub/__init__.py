"""Export a model from a hub, a checkpoint or MLflow as ONNX that carries its preprocessing."""

from ndspark.ml.hub.sources import export

__all__ = ["export"]
