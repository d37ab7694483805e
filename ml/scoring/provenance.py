"""The record of its model in a column's metadata, and whether two columns' models are related."""

import warnings
from collections.abc import Mapping
from typing import Any

from pyspark.sql import types as T

from ndspark.spark_ext.errors import UserError

PROVENANCE_KEY = "ndspark.prediction"
"""The key in a new column's metadata under which its model and its source are recorded."""

# A model shares each of these with its compressed forms. A record may lack either.
_LINEAGE_FIELDS = ("model_source", "model_lineage")


def check_related(queries: T.StructField, corpus: T.StructField, way_out: str) -> None:
    """Refuse two columns whose metadata shows that unrelated models made them.

    `way_out` says how to search them all the same.
    """
    first, second = _record(queries), _record(corpus)
    if not first or not second:
        return
    shared = [name for name in _LINEAGE_FIELDS if first.get(name) and second.get(name)]
    if any(first.get(name) == second.get(name) for name in ("model_sha256", *shared)):
        return
    makers = (
        f"column {queries.name!r} of the queries was made by {_model_name(first)}, and column "
        f"{corpus.name!r} of the corpus by {_model_name(second)}"
    )
    if shared:
        raise UserError(
            f"{makers}. These models are unrelated, so their vectors cannot be compared. Embed "
            "both with one model, or with its compressed form. If the two were trained to share "
            f"one space, {way_out}."
        )
    warnings.warn(
        f"{makers}. Their metadata does not show whether one is a compressed form of the other. "
        "If it is not, the neighbours mean nothing.",
        stacklevel=3,
    )


def _record(field: T.StructField) -> Mapping[str, Any]:
    record = field.metadata.get(PROVENANCE_KEY)
    return record if isinstance(record, Mapping) and "model_sha256" in record else {}


def _model_name(record: Mapping[str, Any]) -> str:
    return record.get("model_source") or f"the model with SHA-256 {record['model_sha256']!s:.12}"
