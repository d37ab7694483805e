"""Compose, author, run and show ONNX graphs."""
