"""Classes that the user names, and that an entailment model was never trained on.

The model reads each text as a premise, once beside each label's hypothesis, such as "This example
is sport." The label whose hypothesis follows best from the text is the answer.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ndspark.ml.tasks import probabilities
from ndspark.ml.tasks.answers import AnswerSetup, ChunkOutputs, as_matrix
from ndspark.ml.tasks.single_label import SingleLabelClassification
from ndspark.spark_ext.errors import UserError

DEFAULT_TEMPLATE = "This example is {}."
_PLACEHOLDER = "{}"


class ZeroShotClassification(SingleLabelClassification):
    """The output has a logit for each candidate label. No card names this task."""

    takes_text_pairs = False

    def answer(self, chunk: ChunkOutputs, setup: AnswerSetup) -> dict[str, pa.Array]:
        logits = as_matrix(chunk, setup.output)
        if logits.shape[1] > 1:
            return super().answer(chunk, setup)
        # A lone label is always the answer, and its confidence says how well it fits.
        confidences = probabilities.of_labels(logits[:, 0], setup.scale)
        unknown = np.isnan(confidences)
        return {
            "prediction": setup.class_names(np.zeros(len(logits), np.int64), unknown),
            "confidence": pa.array(confidences, mask=unknown),
        }


def parse_labels(labels: Any) -> tuple[str, ...]:
    """Return the candidate labels, from a list or from one string with commas between them."""
    if isinstance(labels, str):
        labels = [label.strip() for label in labels.split(",")]
    found = list(labels) if isinstance(labels, Iterable) else [labels]
    if not found:
        raise UserError("there are no candidate labels. Name at least one, as in sport,politics.")
    for label in found:
        if not isinstance(label, str) or not label.strip():
            raise UserError(
                f"one of the candidate labels is {label!r:.60}, expected a word or a phrase."
            )
    label, count = Counter(found).most_common(1)[0]
    if count > 1:
        raise UserError(f"the candidate label {label!r} is given {count} times. Give it once.")
    return tuple(map(str, found))


def check_template(template: Any, labels: Sequence[str] | None) -> None:
    """Refuse a template that no label can be put into."""
    if labels is None:
        raise UserError(
            "a template needs labels to put into it. Name them, with --candidate-labels or "
            "candidate_labels=."
        )
    if not isinstance(template, str) or _PLACEHOLDER not in template:
        raise UserError(
            f"the template is {template!r:.80}, expected a text with {_PLACEHOLDER} where the "
            f"label goes, as in {DEFAULT_TEMPLATE!r}"
        )


def hypotheses(labels: Sequence[str], template: str | None) -> list[str]:
    """Put each label into the template. Any other braces, in either, are plain text."""
    return [(template or DEFAULT_TEMPLATE).replace(_PLACEHOLDER, label) for label in labels]


def entailment_class(classes: Sequence[str] | None) -> int:
    """Return the number of the class that means entailment, or refuse a model that has none."""
    names = list(classes or ())
    for number, name in enumerate(names):
        if name.lower().startswith("entail") and len(names) > 1:
            return number
    found = f"its classes are {', '.join(names):.100}" if names else "it has no class names"
    raise UserError(
        f"candidate labels need an entailment model, with a class named 'entailment', and {found}. "
        "Use a model such as hf:facebook/bart-large-mnli. If this is one, export it with its "
        "classes named, by classes=."
    )


def label_logits(logits: np.ndarray, entailment: int) -> np.ndarray:
    """Turn the logits of each hypothesis, (rows, labels, classes), into (rows, labels).

    Several labels compete, by their logits for entailment. A lone label competes with the class at
    the other end, which is contradiction, so that its sigmoid is its probability.
    """
    if logits.shape[1] > 1:
        return logits[:, :, entailment]
    contradiction = -1 if entailment == 0 else 0
    return logits[:, :, entailment] - logits[:, :, contradiction]
