"""The columns that scoring adds to some rows: their names, their types and their values."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import onnxruntime as ort
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.ml.answering import choosing, output_columns
from ndspark.ml.answering.answers import AnswerReader
from ndspark.ml.answering.choosing import CUT_OUTPUT, ERROR_COLUMN, Outputs
from ndspark.ml.answering.chunks import Chunks
from ndspark.ml.answering.outline import ModelOutline
from ndspark.ml.answering.scored import Decoder, ScoredChunk, score_chunk
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.feeding.plan import RowPlan
from ndspark.spark_ext.versions import to_arrow_type


class ComputedChunk(NamedTuple):
    """The new columns of some consecutive rows."""

    arrays: list[pa.Array]  # There is one for each new column, with nulls for unscored rows.
    cut_texts: int  # This many of the rows had a text that was cut at the model's limit.


@dataclass(frozen=True)
class NewColumns:
    """The new columns for a model's outputs and answers, and the plan that computes them."""

    plan: RowPlan

    column_names: Mapping[str, str]
    """The name of the new column for each output or answer that was chosen."""

    answers: Sequence[str]
    """Those keys of `column_names` that are answers, and not the model's own outputs."""

    reader: AnswerReader

    has_error_column: bool
    """Whether bad rows are skipped, and `ERROR_COLUMN` follows the other columns."""

    unit_axes: Mapping[str, set[int]]
    """The axes of size 1 that an output's column drops, if the row has no others."""

    @classmethod
    def choose(
        cls,
        model: ModelOutline,
        feeder: Feeder,
        outputs: Outputs,
        existing_columns: Sequence[str],
        options: ScoringOptions,
        *,
        adds_answers: bool = True,
    ) -> Self:
        """Name the new columns, and refuse a name that is taken.

        With no `outputs` they are the model's own outputs, and if `adds_answers` its answers too.
        """
        reader = AnswerReader.of(model.outline, feeder, options.threshold)
        taken = choosing.taken_names(existing_columns, options.skips_bad_rows)
        if outputs is None:
            outputs = list(feeder.results)
            if adds_answers:
                outputs += choosing.default_answers(feeder, reader, taken)
        column_names = choosing.as_column_names(outputs)
        choosing.check_column_names(column_names, feeder, reader, taken)
        raw = [name for name in column_names if name in feeder.results]
        answers = [name for name in column_names if name in reader.columns and name not in raw]
        choosing.check_threshold(options.threshold, reader, answers)

        computed = dict.fromkeys([*raw, *reader.sources] if answers else raw)
        plan = model.make_plan(feeder, computed, options)
        unit_axes = output_columns.unit_axes(model.outline, [feeder.results[name] for name in raw])
        return cls(plan, column_names, answers, reader, options.skips_bad_rows, unit_axes)

    def keeping_arrays(self, columns: Collection[str]) -> Self:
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
        schema = T.StructType()
        for output, column in self.column_names.items():
            schema.add(column, self._type_of(output))
        if self.has_error_column:
            schema.add(ERROR_COLUMN, T.StringType())
        return schema

    def _type_of(self, output: str) -> T.DataType:
        results = self.plan.feeder.results
        if output in self.answers:
            return self.reader.columns[output].data_type
        if output in results:
            axes = self.unit_axes.get(output, set())
            return output_columns.column_type(self.plan, results[output], axes)
        return T.BooleanType()  # This is `CUT_OUTPUT`.

    def describe_cut_texts(self, count: int) -> str | None:
        """Return what to tell a user about this many cut texts, or None if there is nothing."""
        message = self.cut_texts_message
        return message.format(count) if message and count else None

    @property
    def cut_texts_message(self) -> str | None:
        """The message to format with a count of cut texts. It is None if a user need not know."""
        if self.plan.feeder.routing.text is None or CUT_OUTPUT in self.column_names:
            return None
        return "Texts cut at the model's limit: {:,}."

    def compute(
        self,
        session: ort.InferenceSession,
        batches: Iterable[Sequence[Any]],
        decode: Decoder,
        schema: T.StructType,
    ) -> Iterator[ComputedChunk]:
        """Score batches of rows, and yield their new columns, a chunk at a time and in order.

        A batch has a sequence of cells for each column, which `decode` understands. `schema` is
        what `schema()` returned before, since the plan may have changed since.
        """
        chunks = Chunks(self.plan)
        skips = self.has_error_column
        for batch in batches:
            for columns in chunks.of(batch):
                scored = score_chunk(self.plan, session, columns, decode, skips_bad_rows=skips)
                if scored.valid.any():
                    answers = self.reader.read(scored.outputs, scored.facts) if self.answers else {}
                    answer_bytes = sum(array.get_total_buffer_size() for array in answers.values())
                    decoded = [*scored.outputs.values(), *scored.cells.values()]
                    chunks.learn(decoded, scored.prepared + answer_bytes)
                    arrays = self._to_arrays(scored, answers, schema)
                else:
                    fields = schema.fields[: len(self.column_names)]
                    arrays = [
                        pa.nulls(len(scored.valid), to_arrow_type(f.dataType)) for f in fields
                    ]
                if self.has_error_column:
                    reasons = map(scored.errors.get, range(len(scored.valid)))
                    arrays.append(pa.array(reasons, pa.string()))
                has_text = self.plan.feeder.routing.text is not None
                yield ComputedChunk(arrays, sum(f.cut for f in scored.facts) if has_text else 0)

    def _to_arrays(
        self, scored: ScoredChunk, answers: Mapping[str, pa.Array], schema: T.StructType
    ) -> list[pa.Array]:
        """Return a chunk's outputs and answers, with nulls for the rows that were not scored."""
        arrays = []
        for output, field in zip(self.column_names, schema, strict=False):
            if output in self.answers:
                arrays.append(answers[output])
            elif output in scored.outputs:
                arrays.append(output_columns.to_arrow(scored.outputs[output], field.dataType))
            else:
                arrays.append(pa.array([facts.cut for facts in scored.facts], pa.bool_()))
        if scored.valid.all():
            return arrays
        # The arrays hold only the valid rows, and `take` gives a null for a masked index.
        indices = pa.array(np.cumsum(scored.valid) - 1, mask=~scored.valid)
        return [array.take(indices) for array in arrays]
