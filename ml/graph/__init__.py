"""Compose, author, run and show ONNX graphs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ndspark.ml.graph.authoring.operators import op
    from ndspark.ml.graph.composing.checking import check
    from ndspark.ml.graph.composing.compose import concat, join, merge, split
    from ndspark.ml.graph.composing.naming import rename
    from ndspark.ml.graph.tracing.function import trace
    from ndspark.ml.graph.viewing.source import to_python
    from ndspark.ml.graph.viewing.svg import to_svg
    from ndspark.ml.graph.viewing.text import to_text

__all__ = [
    "check",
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

# Each name is imported from its module when it is first used. A Spark worker that only runs models
# then starts a second sooner, because it loads none of onnx-ir, SymPy and SciPy.
_MODULE_BY_NAME = {
    "check": "composing.checking",
    "concat": "composing.compose",
    "join": "composing.compose",
    "merge": "composing.compose",
    "op": "authoring.operators",
    "rename": "composing.naming",
    "split": "composing.compose",
    "to_python": "viewing.source",
    "to_svg": "viewing.svg",
    "to_text": "viewing.text",
    "trace": "tracing.function",
}


def __getattr__(name: str) -> Any:
    if name == "image":
        return importlib.import_module(f"{__name__}.image")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
