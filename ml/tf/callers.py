"""Find out who is using a dataset: Keras's evaluation, or one of several workers.

TensorFlow tells a dataset neither. Its threads call ours while Keras waits in another, so this
looks at the stack of every thread. It was written against Keras 3.16.
"""

import sys
import traceback
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def is_one_of_several_workers() -> bool:
    """Tell whether a strategy has made this process part of a cluster."""
    devices = tf.config.list_logical_devices()
    return any(tf.DeviceSpec.from_string(d.name).job not in (None, "localhost") for d in devices)


def is_keras_evaluating(is_ours: Callable[[Any], bool]) -> bool:
    """Tell whether Keras's `predict` or `evaluate` is reading a dataset that is built on ours."""
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            is_call = frame.f_code.co_name in ("predict", "evaluate")
            if package in ("keras", "tf_keras") and is_call:
                given = frame.f_locals.get("x")
                if _is_built_on(getattr(given, "_original_dataset", given), is_ours):
                    return True
    return False


def _is_built_on(dataset: Any, is_ours: Callable[[Any], bool]) -> bool:
    if not isinstance(dataset, tf.data.Dataset):
        return False
    return is_ours(dataset) or any(_is_built_on(source, is_ours) for source in dataset._inputs())
