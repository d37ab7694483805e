"""The columns that `predict` adds to a DataFrame, and the Arrow UDF that computes them."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import types as T

from ndspark.ml.answering import window_lists
from ndspark.ml.answering.choosing import ERROR_COLUMN, Outputs
from ndspark.ml.answering.decoding import Types
from ndspark.ml.answering.new_columns import NewColumns
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.scoring.columns import feed
from ndspark.ml.scoring.executor import Scorer
from ndspark.ml.scoring.provenance import PROVENANCE_KEY
from ndspark.ml.scoring.scorer import Model
from ndspark.spark_ext.spark import counting
from ndspark.spark_ext.versions import arrow_udf

RESULT_OPTIONS = ("threshold", "prefix", "long_texts", "candidate_labels", "template")
"""The options that change the values in the new columns, for the same model and inputs."""


@dataclass(frozen=True)
class PredictionColumns(NewColumns):
    """New columns as Spark's expressions, with a record of where they came from."""

    provenance: Mapping[str, Any] = field(default_factory=dict)
    """The graphs' hashes and the options that decide the values, for the columns' metadata."""

    warns_of_cut_texts: bool = True
    """Whether the user is warned of how many texts were cut. A job counts them itself instead."""

    @classmethod
    def of(
        cls,
        model: Model,
        feeder: Feeder,
        outputs: Outputs,
        existing_columns: Sequence[str],
        options: ScoringOptions,
        *,
        adds_answers: bool = True,
    ) -> "PredictionColumns":
        """Choose the new columns as `choose` does, and record their origin. This needs no Spark."""
        columns = cls.choose(
            model, feeder, outputs, existing_columns, options, adds_answers=adds_answers
        )
        provenance: dict[str, Any] = {"format": 1, "model_sha256": model.sha256}
        if model.lineage:
            provenance["model_lineage"] = model.lineage
        if model.card and model.card.source:
            provenance["model_source"] = model.card.source
        if feeder.pre:
            provenance["pre_sha256"] = hashlib.sha256(feeder.pre.serialized).hexdigest()
        if changed := changed_options(options):
            provenance["options"] = changed
        if columns.chunks_column:  # As `outputs`, this chooses the same column again.
            provenance["fields"] = {**columns.column_names, **columns.values.names}
        return replace(columns, provenance=provenance)

    def expressions(self, df: DataFrame, scorer: Scorer, source: Mapping[str, Any]) -> list[Column]:
        """Return the new columns, to select from `df`. `source` is added to their metadata.

        Only the model's inputs travel to Python. The other columns stay in the JVM.
        """
        arguments, types = feed(df, scorer.columns)
        # The fields get simple names, since a user's name may hold a dot.
        fields = [T.StructField(f"c{i}", field.dataType) for i, field in enumerate(self.schema())]
        udf = self.make_udf(df.sparkSession, scorer, lambda _: types, T.StructType(fields))
        result = udf(*arguments)
        values = [result] if len(fields) == 1 else [result[field.name] for field in fields]
        if self.chunks_column:
            values[0] = values[0].cast(self._recorded_chunks_type())
        columns = []
        for value, (output, name) in zip(values, self.column_names.items(), strict=False):
            record = {**self.provenance, **source, "output": output}
            columns.append(value.alias(name, metadata={PROVENANCE_KEY: record}))
        if self.has_error_column:
            columns.append(values[-1].alias(ERROR_COLUMN))
        return columns

    def _recorded_chunks_type(self) -> T.ArrayType:
        """Return the chunks' type with a record on each output, which exploding the list keeps.

        A UDF cannot declare this type itself, since Spark refuses results that lack the metadata.
        """
        record = {key: value for key, value in self.provenance.items() if key != "fields"}
        fields = self.values.fields(self.plan)
        for output, one in zip(self.values.names, fields, strict=True):
            one.metadata = {PROVENANCE_KEY: {**record, "output": output}}
        return window_lists.list_type(fields)

    def make_udf(
        self,
        spark: SparkSession,
        scorer: Scorer,
        find_types: Callable[[Sequence[pa.Array]], Types],
        struct: T.StructType,
    ) -> Callable[..., Column]:
        """Return a UDF from the input columns to `struct`, which has a field for each new column.

        If there is only one, the UDF returns it bare, since a struct costs the JVM a copy of each
        row. `find_types` is called with a task's first batch, and says how to decode it.
        """
        is_single = len(struct) == 1
        message = self.cut_texts_message if self.warns_of_cut_texts else None
        report_cut_texts = counting.warning_counter(spark, message) if message else None

        def predict(arguments: Iterator[pa.Array]) -> Iterator[pa.Array]:
            # Spark passes a tuple of arrays only if the UDF has several arguments.
            batches = (batch if isinstance(batch, tuple) else (batch,) for batch in arguments)
            cut_texts = 0
            if first := next(batches, None):
                decode = scorer.decoder(find_types(first))
                all_batches = itertools.chain([first], batches)
                for arrays, cut in self.compute(scorer.session(), all_batches, decode, struct):
                    cut_texts += cut
                    yield (
                        arrays[0] if is_single else pa.StructArray.from_arrays(arrays, struct.names)
                    )
            if report_cut_texts:
                report_cut_texts(cut_texts)

        return arrow_udf(predict, struct[0].dataType if is_single else struct)


def changed_options(options: ScoringOptions) -> dict[str, Any]:
    """Return those of `RESULT_OPTIONS` that are not at their defaults, ready for JSON."""
    defaults = ScoringOptions()
    changed = {}
    for name in RESULT_OPTIONS:
        value = getattr(options, name)
        if value != getattr(defaults, name):
            changed[name] = list(value) if name == "candidate_labels" else value
    return changed
