"""Check from its schema alone that an existing output is this job's to continue."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pyspark.sql import types as T

from ndspark.jobs.resuming.inputs import hash_column_names
from ndspark.ml.answering.choosing import CUT_OUTPUT
from ndspark.ml.scoring.predictions import RESULT_OPTIONS, PredictionColumns
from ndspark.ml.scoring.provenance import PROVENANCE_KEY
from ndspark.spark_ext import kinds
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage.table import Table

HOW_TO_REPLACE = "Pass --overwrite to replace it, or write elsewhere."


def check_key(table: Table, key: str) -> None:
    data_type = table.column_type(key)
    if not isinstance(data_type, T.AtomicType):
        raise UserError(
            f"column {key!r} is {kinds.describe(data_type)}, but a key must be plain, such as a "
            "number or a text. `ndspark ingest --id` numbers rows."
        )


def provenance_records(out: Table, copied: Collection[str]) -> dict[str, Mapping[str, Any]]:
    """Return the record of its origin for each column of `out` that its job computed."""
    # A copied column may hold an earlier model's output, which is no concern of this job.
    return {
        field.name: field.metadata[PROVENANCE_KEY]
        for field in out.schema
        if PROVENANCE_KEY in field.metadata and field.name not in copied
    }


def holds_answers(out: Table, copied: Collection[str], raw_outputs: Collection[str]) -> bool:
    """Say whether `out` has any column of answers. One that has none is continued without them."""
    outputs = {record["output"] for record in provenance_records(out, copied).values()}
    return not outputs <= {*raw_outputs, CUT_OUTPUT}


def has_other_model(out: Table, new_columns: PredictionColumns, copied: Collection[str]) -> bool:
    """Say whether the file that computed `out` had other bytes than this job's model."""
    return any(
        record.get("model_sha256") != new_columns.provenance["model_sha256"]
        for record in provenance_records(out, copied).values()
    )


def other_model_error(uri: str) -> UserError:
    return UserError(f"{uri} holds another model's output. {HOW_TO_REPLACE}")


def check_same_job(
    out: Table, new_columns: PredictionColumns, source: Mapping[str, Any], copied: Sequence[str]
) -> None:
    """Refuse to add to a table that other inputs, other options or other columns went into.

    `source` is what this job records about its data, and `copied` names the columns that it copies.
    """
    records = provenance_records(out, copied)
    if not records:
        raise UserError(f"{out.uri} already exists, and holds no model's output. {HOW_TO_REPLACE}")
    for record in records.values():
        if difference := _describe_difference(record, {**new_columns.provenance, **source}):
            raise UserError(f"{out.uri} holds {difference}. {HOW_TO_REPLACE}")

    expected = [*copied, *new_columns.all_column_names]
    found = set(out.schema.names) - set(hash_column_names(expected))
    outputs_moved = any(
        new_columns.column_names.get(record["output"]) != column
        for column, record in records.items()
    )
    if outputs_moved or found != set(expected):
        raise UserError(
            f"{out.uri} has the columns {', '.join(out.schema.names)}, and this job would write "
            f"{', '.join(expected)}. Give the --columns, --output and --errors of the "
            "job that began it, or pass --overwrite to start again."
        )


def check_same_types(out: Table, source: Table, names: Collection[str]) -> None:
    """Refuse a column among `names` whose type has changed. Spark would cast it to compare it."""
    for name in names:
        was, now = kinds.describe(out.column_type(name)), kinds.describe(source.column_type(name))
        if was != now:
            raise UserError(
                f"column {name!r} is {now} in {source.uri}, but {was} in {out.uri}. "
                "Give it that type again, or pass --overwrite to start again."
            )


def _describe_difference(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """Say what a column holds if its provenance differs from this job's, and else return None."""
    if stored.get("pre_sha256") != current.get("pre_sha256"):
        return "the output of other preprocessing"
    # A table from the first release has no record of its inputs.
    if "inputs" in stored and stored["inputs"] != current["inputs"]:
        return f"outputs for other inputs ({stored['inputs']})"
    if stored.get("options") != current.get("options"):
        return f"the output of a job with {_as_flags(stored.get('options', {}))}"
    if stored.get("fields") != current.get("fields"):
        return "chunks with other fields than --output names"
    return None


def _as_flags(options: Mapping[str, Any]) -> str:
    """Return a job's recorded options as the user would type them."""
    if not options:
        return "none of " + ", ".join(map(_flag_name, RESULT_OPTIONS))
    flags = []
    for name, value in options.items():
        text = ",".join(value) if isinstance(value, list) else str(value)
        flags.append(f"{_flag_name(name)} {shlex.quote(text)}")
    return " ".join(flags)


def _flag_name(option: str) -> str:
    return "--" + option.replace("_", "-")
