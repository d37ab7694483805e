"""Choose and name the new columns, from what the user gave as `outputs`."""

import warnings
from collections.abc import Collection, Mapping, Sequence

from ndspark.ml.answering.answers import AnswerReader
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.tasks.answers import DEFAULT_THRESHOLD
from ndspark.spark_ext.errors import UserError, unknown

ERROR_COLUMN = "error"
"""The column that says why a row could not be scored, if bad rows are skipped."""

CUT_OUTPUT = "cut"
"""A flag that a text model gives on request, as if it were one of its outputs."""

CHUNKS_OUTPUT = "chunks"
"""The one new column if a long text is kept as chunks. The outputs and answers are its fields."""

Outputs = Mapping[str, str] | Sequence[str] | str | None


def taken_names(existing_columns: Sequence[str], has_error_column: bool) -> set[str]:
    """Return the names that no new column may have, in lower case, since Spark ignores case."""
    taken = {name.lower() for name in existing_columns}
    if not has_error_column:
        return taken
    if ERROR_COLUMN in taken:
        raise UserError(
            f"there is already a column {ERROR_COLUMN!r}, where the reasons would go. "
            "Rename it, or leave it out with --columns."
        )
    return taken | {ERROR_COLUMN}


def default_answers(feeder: Feeder, reader: AnswerReader, taken: Collection[str]) -> list[str]:
    """Return the answers that are added unasked. One whose name is taken is left out."""
    own_outputs = {name.lower() for name in feeder.results}
    names = []
    for name, column in reader.columns.items():
        if not column.by_default:
            continue
        if name in own_outputs:
            message = f"the answer {name!r} is left out, since the model has an output so named."
            warnings.warn(message, stacklevel=2)
        elif name in taken:
            warnings.warn(
                f"the answer {name!r} is left out, since there is already a column of that name. "
                f"To get it, name another, with --output {name}=COLUMN or "
                f"outputs={{{name!r}: COLUMN}}.",
                stacklevel=2,
            )
        else:
            names.append(name)
    return names


def as_column_names(outputs: Outputs) -> dict[str, str]:
    """Bring any form of `predict`'s `outputs` to {output: new column}."""
    if outputs is None:
        return {}
    if isinstance(outputs, str):
        return {outputs: outputs}
    if isinstance(outputs, Mapping):
        return dict(outputs)
    return {name: name for name in outputs}


def check_column_names(
    column_names: Mapping[str, str], feeder: Feeder, reader: AnswerReader, taken: set[str]
) -> None:
    """Refuse an unknown output, and a column whose name in lower case is `taken` or repeated."""
    computed = list(dict.fromkeys([*feeder.results, *reader.columns]))
    known_outputs = [*computed, CUT_OUTPUT] if feeder.routing.text else computed
    for output, column in column_names.items():
        if output not in known_outputs:
            raise unknown("model output", output, known_outputs)
        check_name_is_free(output, column, taken)
        taken = taken | {column.lower()}
    if not any(output in computed for output in column_names):
        raise UserError(f"no output was chosen. The model has: {', '.join(computed)}.")


def check_name_is_free(output: str, column: str, taken: Collection[str]) -> None:
    if column.lower() in taken:
        raise UserError(
            f"there is already a column {column!r}. Name another for the output, "
            f"with --output {output}=COLUMN or outputs={{{output!r}: COLUMN}}."
        )


def check_threshold(threshold: float, reader: AnswerReader, answers: Collection[str]) -> None:
    """Refuse a threshold that none of the chosen answers uses."""
    users = [name for name, column in reader.columns.items() if column.uses_threshold]
    if threshold == DEFAULT_THRESHOLD or any(name in answers for name in users):
        return
    if users:
        raise UserError(
            f"the threshold applies only to the answer {users[0]!r}, which is not among the new "
            f"columns. Ask for it, with --output {users[0]} or outputs=[{users[0]!r}], or leave "
            "the threshold out."
        )
    raise UserError(
        "the threshold would have no effect, since it chooses among the objects of a detector or "
        "the labels of a multi-label classifier, and this model's card and graph give no such "
        "scores. Leave it out, and filter the rows by a new column instead."
    )
