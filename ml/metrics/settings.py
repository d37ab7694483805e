"""The settings that a user may give a metric: their names, their allowed values, and parsing."""

import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ndspark.ml.metrics.reading.box_frames import BOX_FRAMES
from ndspark.ml.metrics.reading.boxes import BOX_FORMS
from ndspark.ml.metrics.reading.name_matching import Classes
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

MetricSettings = Mapping[str, Any]

CLASS_MAPPING_SETTINGS = ("classes", "names", "match")
CLASSIFICATION_SETTINGS = (*CLASS_MAPPING_SETTINGS, "ignore", "resize")
BOX_OUTPUT_SETTINGS = ("boxes", "scores", "labels")  # Each names one of the model's outputs.
BOX_SETTINGS = (
    *BOX_OUTPUT_SETTINGS,
    *("form", "frame", "size", "objectness", "activation", "background", "nms", "threshold"),
    *CLASS_MAPPING_SETTINGS,
)

_CHOICES: dict[str, tuple[Any, ...]] = {
    "match": ("names", "numbers"),
    "average": ("macro", "micro", "weighted"),
    "form": (*BOX_FORMS, "yolo"),
    "frame": BOX_FRAMES,
    "activation": ("softmax", "sigmoid"),
    "resize": (True, False),
    "objectness": (True, False),
}
# Each numeric setting has a type, a lowest value and a highest value.
_RANGES: dict[str, tuple[Any, int, int]] = {
    "bins": (numbers.Integral, 1, 10_000),
    "background": (numbers.Integral, -1, 10**6),
    "nms": (numbers.Real, 0, 1),
    "threshold": (numbers.Real, 0, 1),
}


def check_setting(key: str, value: Any) -> None:
    """Refuse a value that is not among a setting's choices, or not within its range."""
    if key in _CHOICES and value not in _CHOICES[key]:
        raise UserError(f"{key} is {value!r}, expected {' or '.join(map(str, _CHOICES[key]))}.")
    if key in _RANGES:
        number_type, lowest, highest = _RANGES[key]
        if not isinstance(value, number_type) or not lowest <= value <= highest:
            expected = "a whole number" if number_type is numbers.Integral else "a number"
            raise UserError(
                f"{key} is {value!r}, expected {expected} from {lowest} to {highest:,}."
            )


def parse_list(value: Any) -> tuple[Any, ...]:
    """Parse a sequence, a single value, or text with commas. Text of only integers gives those."""
    if value is None:
        return ()
    if not isinstance(value, str):
        return tuple(np.atleast_1d(value).tolist())
    items = [item.strip() for item in value.split(",")]
    if all(item.lstrip("-").isdecimal() for item in items):
        return tuple(map(int, items))
    return tuple(items)


def parse_classes(value: Any) -> Classes | None:
    """Parse a list of classes, or read them from the text file that `value` names."""
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value.endswith(".txt")):
        return _read_classes(value)
    return parse_list(value) or None


def _read_classes(path: str | os.PathLike[str]) -> Classes:
    try:
        lines = files.read_bytes(path).decode("utf-8-sig").strip().splitlines()
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it so, a class on a line.") from None
    names = [line.strip() for line in lines]
    if not names or not all(names) or "\0" in names[0]:  # UTF-16 text decodes with zero bytes.
        raise UserError(f"{path} has an empty line, expected UTF-8 with a class on each.")
    if all(name.isdecimal() for name in names):
        return tuple(map(int, names))
    return tuple(names)
