"""Compose, author, run and show ONNX graphs."""

from ml.graph.compose import concat, join, merge, split
from ml.graph.naming import rename
from ml.graph.operators import op
from ml.graph.source import to_python
from ml.graph.svg import to_svg
from ml.graph.text import to_text
from ml.graph.tracing.function import trace

__all__ = [
    "concat",
    "join",
    "merge",
    "op",
    "rename",
    "split",
    "to_python",
    "to_svg",
    "to_text",
    "trace",
]
