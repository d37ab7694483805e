"""How every report names a model and its data, and shows a size, a latency and a point."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from ndspark.spark_ext.redaction import redact

LATENCY = "Latency per row"
_IN_MEMORY = "a model in memory"
_MAX_COLUMNS_NAMED = 8


def model_name(source: Any, exported_from: str | None = None) -> str:
    """Name a model as the user gave it, without the secrets in its address.

    One that is in memory has no name, but its card may say what it was `exported_from`.
    """
    if isinstance(source, str | os.PathLike):
        return redact(os.fspath(source))
    if exported_from:
        return f"{_IN_MEMORY}, exported from {redact(exported_from)}"
    return _IN_MEMORY


def short_name(model: str) -> str:
    """Return the part of a model's name that suits a title: a path's last, and a hub's model's."""
    if model.startswith(_IN_MEMORY):
        return "Model"
    if model.startswith(("models:/", "runs:/")):  # The last part may be only a version's number.
        return model
    return model.partition("?")[0].rstrip("/").rpartition("/")[2]


def data_name(data: Any, *, version: int | None = None, where: str | None = None) -> str:
    """Name a table without the secrets in its address, or describe a DataFrame or arrays.

    `version` and `where` say which of a table's rows were read.
    """
    if isinstance(data, str | os.PathLike):
        name = redact(os.fspath(data))
        if version is not None:
            name += f", version {version}"
        return name if where is None else f"{name}, where {redact(where)}"
    if isinstance(data, Mapping):
        return f"arrays in memory ({_listed(list(data))})"
    if hasattr(data, "columns"):
        return f"a DataFrame ({_listed(list(data.columns))})"
    return "an array in memory"


def _listed(columns: Sequence[Any]) -> str:
    text = ", ".join(map(str, columns[:_MAX_COLUMNS_NAMED]))
    others = len(columns) - _MAX_COLUMNS_NAMED
    return f"{text} and {others:,} more" if others > 0 else text


def data_sources(data: str | None, label: str | None, prefix: str | None) -> dict[str, str]:
    """Return the name of the data, and any label column and prefix, each under its title."""
    named = {"Data": data or "none"}
    if label is not None:
        named["Label"] = label
    if prefix is not None:
        named["Prefix"] = repr(prefix)  # The quotes show a space at its end.
    return named


def search_sources(
    corpus: str | None, corpus_prefix: str | None, query_key: str | None
) -> dict[str, str]:
    """Return those of a search's corpus, prefix and key that were given, each under its title."""
    prefix = None if corpus_prefix is None else repr(corpus_prefix)
    named = {"Corpus": corpus, "Corpus prefix": prefix, "Query key": query_key}
    return {title: text for title, text in named.items() if text is not None}


def titled_lines(texts: Mapping[str, str]) -> list[str]:
    """Return a line for the terminal for each title and its text, with the texts aligned."""
    width = max(map(len, texts)) + 2
    return [title.ljust(width) + text for title, text in texts.items()]


def format_value(value: float) -> str:
    """Show a metric's value with four decimals, or four digits if it is very small or large."""
    if math.isnan(value):
        return "none"
    return f"{value:.4f}" if 0.01 <= abs(value) < 100 else f"{value:.4g}"


def format_size(size: float) -> str:
    """Show a number of bytes in decimal units, as `--keep 25MB` reads them."""
    for unit, unit_size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= unit_size:
            return f"{_three_digits(size / unit_size)} {unit}"
    return f"{size:.0f} bytes"


def format_latency(milliseconds: float) -> str:
    """Show the time for one row. It is always in milliseconds, so that reports can be compared."""
    return f"{_three_digits(milliseconds)} ms"


def _three_digits(number: float) -> str:
    """Round to three significant digits, but keep a whole number whole, and write no exponent."""
    exponent = int(f"{number:.2e}".partition("e")[2])
    return f"{number:,.{max(2 - exponent, 0)}f}"


def define_point(metric: str, reference: str, *, is_relative: bool) -> str:
    """Say what a point of a metric is. That of a loss is relative to the `reference` model's."""
    if is_relative:
        return f"A point is 1% of the {reference}'s {metric}, so a rise from 2.00 to 2.02 is one."
    return f"A point is 0.01 of {metric}, such as the step from 0.93 to 0.92, or 93% to 92%."


def describe_drop(drop: float | None, low: float | None, high: float | None) -> str:
    """Return a phrase such as "0.15 points worse (95% interval: 0.30 better to 0.60 worse)"."""
    if drop is None or math.isnan(drop):
        return "not a number"
    if math.isinf(drop):
        return f"infinitely {_direction(drop)}"
    text = f"{abs(drop):.2f} points {_direction(drop)}" if drop else "unchanged"
    if low is None or high is None or not math.isfinite(high - low):
        return f"{text} (no interval)"
    ends = " to ".join(f"{abs(end):.2f} {_direction(end)}" for end in (low, high))
    return f"{text} (95% interval: {ends})"


def _direction(drop: float) -> str:
    return "better" if drop < 0 else "worse"
