"""Loaders, ONNX graphs, losses and inference. Import the part that you need."""
