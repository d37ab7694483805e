"""Compose, author, run and show ONNX graphs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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

# Each is imported when first used. A Spark worker that only runs models then starts a second
# sooner, without onnx-ir, SymPy and SciPy.
_HOMES = {
    **dict.fromkeys(("concat", "join", "merge", "split"), "compose"),
    "op": "operators",
    "rename": "naming",
    "to_python": "source",
    "to_svg": "svg",
    "to_text": "text",
    "trace": "tracing.function",
}


def __getattr__(name: str) -> Any:
    if name == "image":
        return importlib.import_module(f"{__name__}.image")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
