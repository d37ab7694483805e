"""A class for each token of a text, such as the tags that mark named entities."""

from collections.abc import Sequence

from ndspark.ml.tasks.base import Task


class TokenClassification(Task):
    """The output is `(rows, tokens, classes)`."""

    name = "tokens"
    output_rank = 3
    transformers_heads = ("FOR_TOKEN_CLASSIFICATION",)
    labels_each_position = True

    def default_metric(self, classes: Sequence[str] | None) -> str:
        tags_entities = any(name.startswith("B-") for name in classes or ())
        return "entity_f1" if tags_entities else "accuracy"
