"""A class for each token of a text, such as the tags that mark named entities."""

from collections.abc import Sequence

import pyarrow as pa

from ndspark.ml.tasks.answers import AnswerColumn, AnswerSetup, ChunkOutputs
from ndspark.ml.tasks.base import Task
from ndspark.ml.tasks.entities import ENTITIES_TYPE, WHOLE_TEXT, entities_of


class TokenClassification(Task):
    """The output is `(rows, tokens, classes)`."""

    name = "tokens"
    output_rank = 3
    transformers_heads = ("FOR_TOKEN_CLASSIFICATION",)
    labels_each_position = True

    def default_metric(self, classes: Sequence[str] | None) -> str:
        tags_entities = any(name.startswith("B-") for name in classes or ())
        return "entity_f1" if tags_entities else "accuracy"

    def answer_columns(self, setup: AnswerSetup) -> list[AnswerColumn]:
        return [AnswerColumn("entities", ENTITIES_TYPE)]

    def answer_sources(self, setup: AnswerSetup) -> tuple[str, ...]:
        return (WHOLE_TEXT,)

    def answer(self, chunk: ChunkOutputs, setup: AnswerSetup) -> dict[str, pa.Array]:
        return {"entities": entities_of(chunk.outputs[WHOLE_TEXT], setup)}
