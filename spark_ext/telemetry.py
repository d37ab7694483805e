"""Keep onnxruntime from reporting to its makers, unless the user asks for that."""

import os
import sys

_VARIABLE = "ORT_DISABLE_TELEMETRY"


def turn_off() -> None:
    """Turn telemetry off in this process and its children, unless the user has set the variable."""
    if _VARIABLE in os.environ:
        return
    os.environ[_VARIABLE] = "1"
    # onnxruntime reads the variable only when it is first imported.
    if onnxruntime := sys.modules.get("onnxruntime"):
        onnxruntime.disable_telemetry_events()


def executor_settings() -> dict[str, str]:
    """Return the Spark setting that gives the executors this process's choice."""
    return {f"spark.executorEnv.{_VARIABLE}": os.environ.get(_VARIABLE, "1")}
