"""Work out from a model's graph and card which answers it has, and how to read them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx
import pyarrow as pa

from ndspark.ml.answering import output_columns
from ndspark.ml.feeding.batch import RowFacts
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.reading import main_output
from ndspark.ml.graph.model.describe import final_node
from ndspark.ml.graph.model.scales import probability_factor, scale_of
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.tasks import Task
from ndspark.ml.tasks.answers import AnswerColumn, AnswerSetup, ChunkOutputs, as_matrix
from ndspark.ml.tasks.entities import WHOLE_TEXT
from ndspark.ml.tasks.probabilities import Scale

_DECIDING_OPERATORS = ("ArgMax", "Greater", "GreaterOrEqual")


@dataclass(frozen=True)
class AnswerReader:
    """The answers that one model can give. It has none if its card names no task."""

    task: Task
    setup: AnswerSetup = field(default_factory=lambda: AnswerSetup(""))
    columns: Mapping[str, AnswerColumn] = field(default_factory=dict)
    factor: float | None = None  # The output is so many times probabilities, as percentages are.

    @classmethod
    def of(cls, outline: onnx.ModelProto, feeder: Feeder, threshold: float) -> "AnswerReader":
        task = feeder.task
        output = _find_output(outline, feeder) if feeder.has_task else None
        if output is None:
            return cls(task)
        name = output.port.name
        last_node = final_node(outline.graph, name)
        operator = last_node.op_type if last_node else None
        factor = probability_factor(outline, name)
        setup = AnswerSetup(
            name,
            feeder.classes,
            scale=Scale.PROBABILITIES if factor else scale_of(outline, name),
            width=_width(outline, output),
            is_decided=operator in _DECIDING_OPERATORS or not _holds(output, "f"),
            gives_class_numbers=operator == "ArgMax",
            threshold=threshold,
        )
        offered = {*feeder.results, WHOLE_TEXT} if feeder.can_read_whole_texts else feeder.results
        if not all(source in offered for source in task.answer_sources(setup)):
            return cls(task)
        columns = {column.name: column for column in task.answer_columns(setup)}
        return cls(task, setup, columns, factor if task.answers_each_row else None)

    @property
    def sources(self) -> tuple[str, ...]:
        """The model's outputs that the answers are read from."""
        return self.task.answer_sources(self.setup)

    def read(self, outputs: Mapping[str, Rows], facts: Sequence[RowFacts]) -> dict[str, pa.Array]:
        """Return each answer for some rows, of which there must be at least one."""
        chunk = ChunkOutputs(outputs, facts)
        if self.factor not in (None, 1):
            name = self.setup.output
            chunk = ChunkOutputs({name: as_matrix(chunk, name) / self.factor}, facts)
        return self.task.answer(chunk, self.setup)


def _find_output(outline: onnx.ModelProto, feeder: Feeder) -> Output | None:
    """Return the output that does the task, or None if several could.

    It has the task's name for it, unless the model was renamed or merged with another graph.
    """
    if feeder.can_read_whole_texts:  # The feeder has chosen the output to read in windows.
        return feeder.results[main_output(feeder.task, feeder.results)]
    if named := feeder.results.get(feeder.task.outputs[0]):
        return named
    numeric = [output for output in feeder.results.values() if _holds(output, "fiub")]
    scores = [o for o in numeric if _holds(o, "f") and o.rank in (None, feeder.task.output_rank)]
    shares = [o for o in scores if scale_of(outline, o.port.name) is Scale.PROBABILITIES]
    return next((found[0] for found in (numeric, scores, shares) if len(found) == 1), None)


def _holds(output: Output, dtype_kinds: str) -> bool:
    return output.port.dtype is not None and output.port.dtype.kind in dtype_kinds


def _width(outline: onnx.ModelProto, output: Output) -> int | None:
    """Return how many values each row has, if the graph shows that."""
    if output.rank is None:
        return None
    unit_axes = output_columns.unit_axes(outline, [output]).get(output.port.name, set())
    if unit_axes.issuperset(range(1, output.rank)):
        return 1
    row_shape = (output.port.shape or (None, None))[1:]
    sizes = [size for size in row_shape if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == len(row_shape) else None
