"""Compose, author, run and show ONNX graphs."""

from ml.graph.compose import concat, join, merge, split
from ml.graph.naming import rename

__all__ = ["concat", "join", "merge", "rename", "split"]
