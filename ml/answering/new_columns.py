"""The columns that scoring adds to some rows: their names, their types and their values."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import onnxruntime as ort
import pyarrow as pa
from pyspark.sql import types as T

from ndspark.ml.answering import choosing, output_columns, window_lists
from ndspark.ml.answering.answers import AnswerReader
from ndspark.ml.answering.choosing import CHUNKS_OUTPUT, CUT_OUTPUT, ERROR_COLUMN, Outputs
from ndspark.ml.answering.chunks import Chunks
from ndspark.ml.answering.outline import ModelOutline
from ndspark.ml.answering.scored import Decoder, ScoredChunk, score_chunk
from ndspark.ml.answering.values import ValueColumns
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.tasks.entities import WHOLE_TEXT
from ndspark.spark_ext.versions import to_arrow_type


class ComputedChunk(NamedTuple):
    """The new columns of some consecutive rows."""

    arrays: list[pa.Array]  # There is one for each new column, with nulls for unscored rows.
    cut_texts: int  # This many of the rows had a text that was cut at the model's limit.


@dataclass(frozen=True)
class NewColumns:
    """The new columns for a model's outputs and answers, and the plan that computes them."""

    plan: RowPlan

    values: ValueColumns

    chunks_column: str | None
    """The name of the column that lists a text's windows, if `values` are only its fields."""

    has_error_column: bool
    """Whether bad rows are skipped, and `ERROR_COLUMN` follows the other columns."""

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
        names = choosing.as_column_names(outputs)
        wants_defaults = outputs is None
        chunks_column = None
        if feeder.gives_chunks:
            chunks_column = names.pop(CHUNKS_OUTPUT, CHUNKS_OUTPUT)
            choosing.check_name_is_free(CHUNKS_OUTPUT, chunks_column, taken)
            taken = {field.name for field in window_lists.WINDOW_FIELDS}
            wants_defaults = not names
        if wants_defaults:
            defaults = choosing.default_answers(feeder, reader, taken) if adds_answers else []
            names = choosing.as_column_names([*feeder.results, *defaults])
        choosing.check_column_names(names, feeder, reader, taken)
        raw = [name for name in names if name in feeder.results]
        answers = [name for name in names if name in reader.columns and name not in raw]
        choosing.check_threshold(options.threshold, reader, answers)

        computed = dict.fromkeys([*raw, *reader.sources] if answers else raw)
        plan = model.make_plan(feeder, computed, options)
        unit_axes = output_columns.unit_axes(model.outline, [feeder.results[name] for name in raw])
        values = ValueColumns(names, answers, reader, unit_axes)
        return cls(plan, values, chunks_column, options.skips_bad_rows)

    @property
    def column_names(self) -> Mapping[str, str]:
        """The name of the new column for each output or answer, or just that of the chunks."""
        return {CHUNKS_OUTPUT: self.chunks_column} if self.chunks_column else self.values.names

    @property
    def answers(self) -> Sequence[str]:
        """Those keys of `column_names` that are answers, and not the model's own outputs."""
        return [] if self.chunks_column else self.values.answers

    def keeping_arrays(self, columns: Collection[str]) -> Self:
        """Return a copy in which an `[N, 1]` output stays an array, if it is among these columns.

        Release 0.2 gave such outputs as arrays, and what it stored goes on with those types.
        """
        unit_axes = {
            output: axes
            for output, axes in self.values.unit_axes.items()
            if self.values.names[output] not in columns
        }
        return replace(self, values=replace(self.values, unit_axes=unit_axes))

    @property
    def all_column_names(self) -> list[str]:
        """The names of the new columns in their order, with that of the errors."""
        names = list(self.column_names.values())
        return [*names, ERROR_COLUMN] if self.has_error_column else names

    def schema(self) -> T.StructType:
        """Return the new columns' names and types. A dry run may change the types."""
        fields = self.values.fields(self.plan)
        if self.chunks_column:
            fields = [T.StructField(self.chunks_column, window_lists.list_type(fields))]
        if self.has_error_column:
            fields.append(T.StructField(ERROR_COLUMN, T.StringType()))
        return T.StructType(fields)

    def describe_cut_texts(self, count: int) -> str | None:
        """Return what to tell a user about this many cut texts, or None if there is nothing."""
        message = self.cut_texts_message
        return message.format(count) if message and count else None

    @property
    def cut_texts_message(self) -> str | None:
        """The message to format with a count of cut texts. It is None if a user need not know."""
        values = self.values
        if self.plan.feeder.routing.text is None or CUT_OUTPUT in values.names:
            return None
        if not values.answers or WHOLE_TEXT not in values.reader.sources:
            return "Texts cut at the model's limit: {:,}."
        if len(values.answers) == len(values.names):
            return None
        return (
            "Texts cut at the model's limit: {:,}. Only raw outputs are cut, and no entity is lost."
        )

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
        fields = schema.fields[: len(self.column_names)]
        has_text = self.plan.feeder.routing.text is not None
        for batch in batches:
            for columns in chunks.of(batch):
                scored = score_chunk(self.plan, session, columns, decode, skips_bad_rows=skips)
                arrays = self._to_arrays(scored, fields)
                if scored.valid.any():
                    # An answer or a list of windows may be far larger than the outputs seem.
                    derived_bytes = sum(
                        array.get_total_buffer_size()
                        for name, array in zip(self.column_names, arrays, strict=True)
                        if name not in scored.outputs
                    )
                    decoded = [*scored.outputs.values(), *scored.cells.values()]
                    chunks.learn(decoded, scored.prepared + derived_bytes)
                if self.has_error_column:
                    reasons = map(scored.errors.get, range(len(scored.valid)))
                    arrays.append(pa.array(reasons, pa.string()))
                cut_texts = sum(facts.cut for facts in scored.facts) if has_text else 0
                yield ComputedChunk(arrays, cut_texts)

    def _to_arrays(self, scored: ScoredChunk, fields: Sequence[T.StructField]) -> list[pa.Array]:
        """Return a chunk's columns but for the errors, with nulls for rows that were not scored."""
        if not scored.valid.any():
            return [pa.nulls(len(scored.valid), to_arrow_type(field.dataType)) for field in fields]
        if self.chunks_column:
            list_type = fields[0].dataType
            arrays = [window_lists.to_arrow(self.values, scored.outputs, scored.facts, list_type)]
        else:
            arrays = self.values.arrays(scored.outputs, scored.facts, fields)
        if scored.valid.all():
            return arrays
        # The arrays hold only the valid rows, and `take` gives a null for a masked index.
        indices = pa.array(np.cumsum(scored.valid) - 1, mask=~scored.valid)
        return [array.take(indices) for array in arrays]
