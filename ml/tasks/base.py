"""The questions that every task answers, with the answers that suit most tasks."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ndspark.ml.tasks import probabilities, search_agreement
from ndspark.ml.tasks.answers import AnswerColumn, AnswerSetup, ChunkOutputs, best_class
from ndspark.ml.tasks.probabilities import Reading
from ndspark.ml.tasks.search_agreement import SearchResults
from ndspark.ml.tasks.smooth_losses import SmoothLoss, SoftmaxDivergence, SquaredError
from ndspark.spark_ext.errors import UserError

PhotoSize = tuple[int, int]  # height and width


class Task:
    """What a model's outputs mean. A task has no state, and works on NumPy arrays alone.

    The defaults describe a model with one output, `logits`, that scores classes on its last axis.
    """

    # How the task is named.

    name: str
    """The name that `--task` takes, and that a model's card stores."""

    problem = "single_label"
    """Tells apart the tasks that share a name, as transformers' `problem_type` does."""

    # The inputs that it takes.

    takes_text_pairs = False
    """Whether a row may be two texts that go through the model together."""

    compares_text_pairs = False
    """Whether a row may be two texts that go through the model apart, and then to `pair_score`."""

    causal = False
    """Whether each token sees only the tokens before it, as in a decoder."""

    # The outputs that it needs.

    outputs: tuple[str, ...] = ("logits",)
    """The names that an export gives its outputs. Metrics judge the first by default."""

    output_rank: int | None = 2
    """How many axes its one output has, the batch's included. It is None if there are several."""

    class_axis: int | None = -1
    """The axis of that output along which the classes lie, or None if it has no such axis."""

    large_outputs = False
    """Whether a row's outputs are so large that only a few rows should be in memory at once."""

    survives_merging = True
    """Whether the task still holds after a rename, or after a graph such as a softmax is added."""

    transformers_heads: tuple[str, ...] = ()
    """The transformers models that do this task, as X in its tables `MODEL_X_MAPPING_NAMES`."""

    # How its labels are read.

    needs_labels = True
    """Whether the default metric needs a column of labels."""

    multi_label = False
    """Whether a row may have any number of classes."""

    labels_each_position = False
    """Whether there is a class for each token or pixel, and not one for the whole row."""

    labels_each_pixel = False
    """Whether a label is a map of classes that covers the photo."""

    finds_boxes = False
    """Whether the outputs are boxes, and the labels are annotations."""

    # How two models are compared when there are no labels.

    similarity_metrics: tuple[str, ...] = ("agreement", "cosine", "divergence")
    """What `compare` reports. The first one decides its gate."""

    answers_each_row = False
    """Whether `agreement` judges a whole row, so that `compress` can count the rows that change."""

    agrees_by_search = False
    """Whether agreement is `search_agreement`, as long as a row's output is one vector."""

    agrees_on_values = False
    """Whether agreement is the share of the baseline's variance that the candidate reproduces."""

    def default_metric(self, classes: Sequence[str] | None) -> Any:
        """Return the metric to judge by, as `evaluate` takes it. `classes` are the model's."""
        return "accuracy"

    def postprocess(
        self, outputs: Mapping[str, Any], photo_sizes: Sequence[PhotoSize | None]
    ) -> Mapping[str, Any]:
        """Turn the model's raw outputs into those that users and metrics get.

        Each output has an entry for each row. Those that nobody asked for are absent.
        """
        return outputs

    def answer_columns(self, setup: AnswerSetup) -> list[AnswerColumn]:
        """Return the plain columns that `predict` adds beside the model's outputs, if any."""
        return []

    def answer_sources(self, setup: AnswerSetup) -> tuple[str, ...]:
        """Return the outputs that `answer` reads."""
        return (setup.output,)

    def answer(self, chunk: ChunkOutputs, setup: AnswerSetup) -> dict[str, pa.Array]:
        """Return an Arrow array for each of `answer_columns`, with an entry for each row."""
        raise NotImplementedError

    def pair_score(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return a score for each pair of texts from their outputs, if `compares_text_pairs`."""
        raise NotImplementedError

    def check_context(self, output: np.ndarray, output_after_change: np.ndarray) -> None:
        """Check that a text model looks at the tokens that it should, before it is exported.

        The two outputs are for the same first token, followed by different ones. Raise a
        `UserError` to refuse the model.
        """

    def comparable(
        self, baseline: np.ndarray, candidate: np.ndarray
    ) -> dict[Reading, tuple[np.ndarray, np.ndarray]]:
        """Bring two models' outputs to the form that `agreement` and `divergence` take.

        Each is `(positions, values)`, where a position is a row, a token or a pixel. Scores may be
        probabilities or logits, so the result has an entry for each reading that they allow.
        """
        return probabilities.as_class_logits(baseline, candidate)

    def agreement(self, baseline: np.ndarray, candidate: np.ndarray) -> np.ndarray:
        """Say for each position whether two models give the same answer."""
        return baseline.argmax(-1) == candidate.argmax(-1)

    def search_query(self, text: str) -> str:
        """Return the query that stands for a row's text, in a search among a table's own rows.

        Queries are short and documents long, and a model may be damaged at either length alone.
        Rows that share a query, as under a standard heading, are their own queries instead.
        """
        return search_agreement.opening(text)

    def search_agreement(self, baseline: SearchResults, candidate: Sequence[Hashable]) -> float:
        """Return from 0 to 1 how well one query's results keep the baseline's, or NaN if none can.

        It takes the baseline's first `search_agreement.depth` results, and the keys of the
        candidate's first `search_agreement.TOP`.
        """
        return search_agreement.of_results(baseline, candidate)

    def ranking_scores(self, output: np.ndarray) -> np.ndarray:
        """Return the number by which each row is ranked among the rows of its query."""
        values = output.reshape(len(output), -1).astype(np.float64)
        if values.shape[1] == 1:
            return values[:, 0]
        if values.shape[1] == 2:  # A classifier's second class means "relevant".
            return values[:, 1] - values[:, 0]
        raise UserError(
            f"query_key ranks a query's rows by one score, but a row's output has "
            f"{values.shape[1]:,} values. Give a reranker, or for an embedder give both texts: "
            "--input text=QUERY --input text_pair=DOCUMENT."
        )

    def order_agreement(self, baseline: np.ndarray, candidate: np.ndarray) -> float:
        """Return what `search_agreement` does, from both models' `ranking_scores` for one query."""
        return search_agreement.of_scores(baseline, candidate)

    def divergence(self, baseline: np.ndarray, candidate: np.ndarray) -> np.ndarray:
        """Return for each position how far the candidate is from the baseline. 0 is the least."""
        return probabilities.softmax_divergence(baseline, candidate)

    def describe(self, output: np.ndarray, class_names: Sequence[str] | None) -> str:
        """Word one row's answer for a report, from its output in the `comparable` form."""
        names, confidences = best_class(output[None], AnswerSetup("", class_names))
        name, confidence = names[0].as_py(), confidences[0].as_py()
        return "not a number" if name is None else f"{name} ({confidence:.0%})"

    def smooth_loss(self, holds_logits: bool) -> SmoothLoss:
        """Return the loss against the original's output that compression and distillation lower.

        `holds_logits` says whether the graph or the labels show the output to be logits.
        """
        return SoftmaxDivergence() if holds_logits else SquaredError()
