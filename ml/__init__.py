"""Loaders, ONNX graphs, losses and inference. Import the part that you need."""

__all__: list[str] = []
