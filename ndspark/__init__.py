"""From one Spark table to a small, fast model. Use it as `import ndspark as nd`."""

import importlib
from typing import TYPE_CHECKING, Any

from ndspark import spark_ext
from ndspark.spark_ext import *  # noqa: F403
from ndspark.spark_ext import telemetry as _telemetry

if TYPE_CHECKING:
    from ndspark.ml.hub import export as export
    from ndspark.ml.inference import compare as compare
    from ndspark.ml.inference import evaluate as evaluate
    from ndspark.ml.inference import predict as predict
    from ndspark.ml.publishing import save as save
    from ndspark.ml.search.nearest import nearest as nearest
    from ndspark.ml.serving import load as load

__version__ = "0.2.0"

# This runs before any of our modules imports onnxruntime, on the driver and on executors alike.
_telemetry.turn_off()

# Imported when first used, so that a job that only reads tables does not load onnxruntime.
_LAZY = {
    "compare": "ml.inference",
    "evaluate": "ml.inference",
    "export": "ml.hub",
    "load": "ml.serving",
    "nearest": "ml.search.nearest",
    "predict": "ml.inference",
    "save": "ml.publishing",
}

__all__ = [*spark_ext.__all__, *_LAZY]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
