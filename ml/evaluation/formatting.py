"""Turn an evaluation's figures into text, for the HTML page and the terminal alike."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from ndspark.ml.metrics.intervals import Drop
from ndspark.ml.wording import format_value

_MAX_NAME_LENGTH = 80
_COUNT_PHRASES = {
    "skipped": "skipped for a null",
    "errors": "could not be scored",
    "cut": "with a text cut at the model's limit",
}


def format_points(points: float) -> str:
    if math.isnan(points):
        return "none"
    return f"{points:z.2f}"  # The z shows a tiny negative number as 0.00, and not as -0.00.


def format_interval(
    low: float, high: float, format_end: Callable[[float], str] = format_value
) -> str:
    if not (math.isfinite(low) and math.isfinite(high)):
        return "no interval"
    return f"{format_end(low)} to {format_end(high)}"


def format_drop_interval(drop: Drop) -> str:
    return format_interval(drop.low, drop.high, format_points)


def format_name(value: Any) -> str:
    """Show a slice's or a class's value, even if it is empty or has invisible characters."""
    is_plain_text = isinstance(value, str) and value.isprintable() and value.strip() == value
    text = value if is_plain_text and value else json.dumps(value, ensure_ascii=False)
    # One more character than fits is enough to show that the text must be cut.
    escaped = [
        character if character.isprintable() else ascii(character)[1:-1]
        for character in text[: _MAX_NAME_LENGTH + 1]
    ]
    return shorten("".join(escaped), _MAX_NAME_LENGTH)


def shorten(text: str, length: int) -> str:
    """Cut a text to at most this length, with an ellipsis where it was cut."""
    return text if len(text) <= length else text[: length - 1] + "…"


def describe_counts(counts: Mapping[str, int], unit: str = "rows") -> str:
    """Say how many rows were evaluated, and how many were left out or cut, if any were."""
    phrases = [f"{counts['rows']:,} {unit}"]
    phrases += [
        f"{counts[name]:,} {text}" for name, text in _COUNT_PHRASES.items() if counts.get(name)
    ]
    return ", ".join(phrases) + "."


def finite_or_none(number: float) -> float | None:
    """Return a number as JSON can hold it, which has no NaN or infinity."""
    return float(number) if math.isfinite(number) else None
