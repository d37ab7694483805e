"""The outputs and answers that were chosen, as columns for rows that were all scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import types as T

from ndspark.ml.answering import output_columns
from ndspark.ml.answering.answers import AnswerReader
from ndspark.ml.feeding.batch import RowFacts
from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.running.rows import Rows


@dataclass(frozen=True)
class ValueColumns:
    """A column for each output, answer or `cut` flag that was chosen."""

    names: Mapping[str, str]
    """The name of the column for each of them."""

    answers: Sequence[str]
    """Those that are answers."""

    reader: AnswerReader

    unit_axes: Mapping[str, set[int]]
    """The axes of size 1 that an output's column drops, if the row has no others."""

    def fields(self, plan: RowPlan) -> list[T.StructField]:
        """Return the columns' names and types."""
        return [T.StructField(name, self._type_of(plan, key)) for key, name in self.names.items()]

    def _type_of(self, plan: RowPlan, output: str) -> T.DataType:
        results = plan.feeder.results
        if output in self.answers:
            return self.reader.columns[output].data_type
        if output in results:
            axes = self.unit_axes.get(output, set())
            return output_columns.column_type(plan, results[output], axes)
        return T.BooleanType()  # This is the flag `cut`.

    def arrays(
        self,
        outputs: Mapping[str, Rows],
        facts: Sequence[RowFacts],
        fields: Sequence[T.StructField],
    ) -> list[pa.Array]:
        """Return the columns of one or more rows, with the types of `fields`."""
        answers = self.reader.read(outputs, facts) if self.answers else {}
        arrays = []
        for output, field in zip(self.names, fields, strict=True):
            if output in self.answers:
                arrays.append(answers[output])
            elif output in outputs:
                arrays.append(output_columns.to_arrow(outputs[output], field.dataType))
            else:
                arrays.append(pa.array([of_row.cut for of_row in facts], pa.bool_()))
        return arrays
