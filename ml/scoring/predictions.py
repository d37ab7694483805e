"""The columns that `predict` adds to a DataFrame, and the Arrow UDF that computes them."""

import hashlib
import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.scoring import output_columns
from ndspark.ml.scoring.columns import Types, feed
from ndspark.ml.scoring.executor import Scorer
from ndspark.ml.scoring.scored import ScoredChunk
from ndspark.ml.scoring.scorer import Model
from ndspark.spark_ext.errors import UserError, unknown
from ndspark.spark_ext.versions import arrow_udf

PROVENANCE_KEY = "ndspark.prediction"
"""The key in a new column's metadata under which its model and its source are recorded."""

ERROR_COLUMN = "error"
"""The column that says why a row could not be scored, if bad rows are skipped."""

_CUT_OUTPUT = "cut"  # A text model gives this flag, on request, as if it were one of its outputs.

Outputs = Mapping[str, str] | Sequence[str] | str | None


@dataclass(frozen=True)
class PredictionColumns:
    """The new columns for a model's outputs, and the plan that computes them."""

    plan: RowPlan

    column_names: Mapping[str, str]
    """The name of the new column for each output that was chosen."""

    has_error_column: bool
    """Whether `ERROR_COLUMN` follows the outputs."""

    provenance: Mapping[str, Any]
    """The hashes of the graphs that decide the outputs, for the columns' metadata."""

    unit_axes: Mapping[str, set[int]]
    """The axes of size 1 that an output's column drops, if the row has no others."""

    warns_of_cut_texts: bool = True
    """Whether each Spark task logs how many texts it cut. A job counts them itself instead."""

    @classmethod
    def of(
        cls,
        model: Model,
        feeder: Feeder,
        outputs: Outputs,
        existing_columns: Sequence[str],
        options: ScoringOptions,
    ) -> "PredictionColumns":
        """Name the new columns, and refuse a name that is taken. This needs no Spark."""
        taken = {name.lower() for name in existing_columns}  # Spark ignores the case of names.
        if options.skips_bad_rows:
            if ERROR_COLUMN in taken:
                raise UserError(
                    f"there is already a column {ERROR_COLUMN!r}, where the reasons would go. "
                    "Rename it, or leave it out with --columns."
                )
            taken.add(ERROR_COLUMN)
        column_names = _as_column_names(outputs, feeder)
        _check_column_names(column_names, feeder, taken)
        computed = [name for name in column_names if name in feeder.results]
        plan = model.make_plan(feeder, computed, options)
        provenance = {"format": 1, "model_sha256": model.sha256}
        if feeder.pre:
            provenance["pre_sha256"] = hashlib.sha256(feeder.pre.serialized).hexdigest()
        unit_axes = output_columns.unit_axes(model.outline, plan.outputs)
        return cls(plan, column_names, options.skips_bad_rows, provenance, unit_axes)

    def keeping_arrays(self, columns: Collection[str]) -> "PredictionColumns":
        """Return a copy in which an `[N, 1]` output stays an array, if it is among these columns.

        Release 0.2 gave such outputs as arrays, and what it stored goes on with those types.
        """
        unit_axes = {
            output: axes
            for output, axes in self.unit_axes.items()
            if self.column_names[output] not in columns
        }
        return replace(self, unit_axes=unit_axes)

    @property
    def all_column_names(self) -> list[str]:
        """The names of the new columns in their order, with that of the errors."""
        names = list(self.column_names.values())
        return [*names, ERROR_COLUMN] if self.has_error_column else names

    def schema(self) -> T.StructType:
        """Return the new columns' names and types. A dry run may change the types."""
        results = self.plan.feeder.results
        schema = T.StructType()
        for output, column in self.column_names.items():
            if output in results:
                axes = self.unit_axes.get(output, set())
                schema.add(column, output_columns.column_type(self.plan, results[output], axes))
            else:
                schema.add(column, T.BooleanType())  # This is `_CUT_OUTPUT`.
        if self.has_error_column:
            schema.add(ERROR_COLUMN, T.StringType())
        return schema

    def expressions(self, df: DataFrame, scorer: Scorer, source: Mapping[str, Any]) -> list[Column]:
        """Return the new columns, to select from `df`. `source` is added to their metadata.

        Only the model's inputs travel to Python. The other columns stay in the JVM.
        """
        arguments, types = feed(df, scorer.columns)
        # The fields get simple names, since a user's name may hold a dot.
        fields = [T.StructField(f"c{i}", field.dataType) for i, field in enumerate(self.schema())]
        result = self.make_udf(scorer, lambda _: types, T.StructType(fields))(*arguments)
        values = [result] if len(fields) == 1 else [result[field.name] for field in fields]
        columns = []
        for value, (output, name) in zip(values, self.column_names.items(), strict=False):
            record = {**self.provenance, **source, "output": output}
            columns.append(value.alias(name, metadata={PROVENANCE_KEY: record}))
        if self.has_error_column:
            columns.append(values[-1].alias(ERROR_COLUMN))
        return columns

    def make_udf(
        self,
        scorer: Scorer,
        find_types: Callable[[Sequence[pa.Array]], Types],
        struct: T.StructType,
    ) -> Callable[..., Column]:
        """Return a UDF from the input columns to `struct`, which has a field for each new column.

        If there is only one, the UDF returns it bare, since a struct costs the JVM a copy of each
        row. `find_types` is called with a task's first batch, and says how to decode it.
        """
        is_single = len(struct) == 1
        warns = (
            self.warns_of_cut_texts
            and self.plan.feeder.routing.text is not None
            and _CUT_OUTPUT not in self.column_names
        )

        def predict(arguments: Iterator[pa.Array]) -> Iterator[pa.Array]:
            # Spark passes a tuple of arrays only if the UDF has several arguments.
            batches = (batch if isinstance(batch, tuple) else (batch,) for batch in arguments)
            first = next(batches, None)
            if first is None:
                return
            types = find_types(first)
            cut_texts = 0
            for scored in scorer.score_batches(itertools.chain([first], batches), types):
                if warns:
                    cut_texts += sum(facts.cut for facts in scored.facts)
                arrays = self._to_arrays(scored, struct)
                yield arrays[0] if is_single else pa.StructArray.from_arrays(arrays, struct.names)
            if cut_texts:
                message = f"{cut_texts:,} texts of this task were cut at the model's limit."
                warnings.warn(message, stacklevel=1)

        return arrow_udf(predict, struct[0].dataType if is_single else struct)

    def _to_arrays(self, scored: ScoredChunk, struct: T.StructType) -> list[pa.Array]:
        """Return a chunk's new columns, with nulls for the rows that were not scored."""
        arrays = []
        for output, field in zip(self.column_names, struct, strict=False):
            if output in scored.outputs:
                rows = scored.outputs[output]
            else:
                rows = [facts.cut for facts in scored.facts]
            arrays.append(output_columns.to_arrow(rows, field.dataType))
        if not scored.valid.all():
            # The arrays hold only the valid rows, and `take` gives a null for a masked index.
            indices = pa.array(np.cumsum(scored.valid) - 1, mask=~scored.valid)
            arrays = [array.take(indices) for array in arrays]
        if self.has_error_column:
            reasons = map(scored.errors.get, range(len(scored.valid)))
            arrays.append(pa.array(reasons, pa.string()))
        return arrays


def _as_column_names(outputs: Outputs, feeder: Feeder) -> dict[str, str]:
    """Bring any form of `predict`'s `outputs` to {output: new column}."""
    if outputs is None:
        return {name: name for name in feeder.results}
    if isinstance(outputs, str):
        return {outputs: outputs}
    if isinstance(outputs, Mapping):
        return dict(outputs)
    return {name: name for name in outputs}


def _check_column_names(column_names: Mapping[str, str], feeder: Feeder, taken: set[str]) -> None:
    """Refuse an unknown output, and a column whose name in lower case is `taken` or repeated."""
    known_outputs = list(feeder.results)
    if feeder.routing.text:
        known_outputs.append(_CUT_OUTPUT)
    for output, column in column_names.items():
        if output not in known_outputs:
            raise unknown("model output", output, known_outputs)
        if column.lower() in taken:
            raise UserError(
                f"there is already a column {column!r}. Name another for the output, "
                f"with --output {output}=COLUMN or outputs={{{output!r}: COLUMN}}."
            )
        taken = taken | {column.lower()}
    if not any(output in feeder.results for output in column_names):
        raise UserError(f"no output was chosen. The model has: {', '.join(feeder.results)}.")
