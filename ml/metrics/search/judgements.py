"""Read the labels of a search: which documents are relevant to a query, and how much."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from ndspark.spark_ext.errors import UserError

Judgements = Mapping[str, float]  # It holds the grade of each judged document, by its `key_text`.

_LABEL_FORMS = "a list of the relevant documents' keys, a map from key to grade, or a single key"


def key_text(key: Any) -> str:
    """Return a key as text, so that 12, 12.0 and "12" all name one document."""
    if isinstance(key, str):
        return key
    if isinstance(key, bytes | bytearray):
        return key.decode(errors="surrogateescape")
    if isinstance(key, float | np.floating | Decimal) and math.isfinite(key) and key == int(key):
        return str(int(key))
    return str(key)


def read_judgements(label: Any) -> dict[str, float]:
    """Read one query's label. The result is empty if the label is null or judges no document.

    A label is a list of keys, a map or a struct from key to grade, or a single key. Arrow gives a
    map as a list of pairs. A struct has a field for the keys of every query, so a null grade means
    that the document is not judged. A key that is repeated keeps its highest grade.
    """
    if hasattr(label, "asDict"):  # It is one of Spark's rows, which are tuples too.
        label = label.asDict()
    entries: Iterable[Any]
    if isinstance(label, Mapping):
        entries = label.items()
    elif isinstance(label, np.ndarray):
        entries = np.atleast_1d(label).tolist()
    elif isinstance(label, list | tuple | set | frozenset):
        entries = label
    else:
        entries = [label]

    judgements: dict[str, float] = {}
    for entry in entries:
        is_pair = type(entry) is tuple and len(entry) == 2
        key, grade = entry if is_pair else (entry, 1)
        if isinstance(key, Mapping | list | tuple | np.ndarray | bool | np.bool_):
            raise UserError(f"a label holds {key!r:.60}, expected {_LABEL_FORMS}.")
        if not (_is_null(key) or _is_null(grade)):
            text = key_text(key)
            judgements[text] = max(_read_grade(grade), judgements.get(text, -math.inf))
    return judgements


def read_grades(labels: Sequence[Any] | np.ndarray) -> np.ndarray:
    """Read the labels of a reranker's rows as float64."""
    return np.array([_read_grade(label) for label in labels])


def no_key_found(label_key: str, corpus_key: Any) -> UserError:
    """Return the error for labels that name no document of the corpus, with a key of each."""
    return UserError(
        "no label names a document of the corpus, so every query would score 0. A label has the "
        f"key {label_key!r:.60} and a document {corpus_key!r:.60}. Expected {_LABEL_FORMS}, from "
        "the column that --corpus-key or corpus_key= names."
    )


def _read_grade(grade: Any) -> float:
    if isinstance(grade, np.ndarray | np.generic) and grade.size == 1:
        grade = grade.item()
    if not isinstance(grade, numbers.Real | Decimal) or not math.isfinite(grade):
        raise UserError(
            f"a grade is {grade!r:.60}, expected a finite number that is above 0 for a relevant "
            "document, or true or false."
        )
    return float(grade)


def _is_null(value: Any) -> bool:
    """pandas gives NaN for a null among numbers."""
    return value is None or (isinstance(value, float | np.floating) and math.isnan(value))
