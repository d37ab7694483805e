"""Metrics that are the mean of a cost: one of the model's own outputs, and perplexity."""

import math
from abc import abstractmethod

import numpy as np

from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.metrics.bound_metric import MeanMetric
from ndspark.ml.metrics.contributions import Contributions, Observation
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.row_errors import RowCaption, RowErrors
from ndspark.spark_ext.errors import UserError

_LARGEST_EXPONENT = 709  # The exponential of a larger number overflows a float64.


def row_sums_and_counts(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of each row's values, and how many it has."""
    if isinstance(rows, np.ndarray):
        flat = rows.reshape(len(rows), -1).astype(np.float64)
        return flat.sum(1), np.full(len(flat), flat.shape[1])
    cells = [np.asarray(cell, np.float64).ravel() for cell in rows]
    return np.array([cell.sum() for cell in cells]), np.array([len(cell) for cell in cells])


def without_padding(rows: Rows, predictions: Predictions) -> Rows:
    """Leave the padding out of rows whose first axis is that of their tokens."""
    return [
        cell[predictions.attention_mask(row, len(cell))] if np.ndim(cell) else cell
        for row, cell in enumerate(rows)
    ]


class MeanCost(MeanMetric):
    """The mean of values of which lower is better. It is its own reader, so each is found once."""

    higher = False
    relative = True

    def __init__(self, output: str) -> None:
        self.output = output
        self.outputs = (output,)

    @abstractmethod
    def read(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """Return the sum of each row's costs, and how many it has."""

    def observe(self, predictions: Predictions) -> Observation:
        return {(): Contributions.one_per_row(*predictions.read_with(self))}

    def row_errors(self, predictions: Predictions) -> RowErrors:
        sums, counts = predictions.read_with(self)
        means = sums / np.maximum(counts, 1)

        def caption(row: int) -> RowCaption:
            value, _ = self.value_and_slope(means[row])
            return RowCaption(f"{value:.4g}")

        return RowErrors(means, caption)


class OutputMean(MeanCost):
    """The mean of one of the model's own outputs, such as an attached loss."""

    needs_label = False

    def __init__(self, output: str, per_token: bool) -> None:
        super().__init__(output)
        self.per_token = per_token  # The output may have a value for each token.

    def read(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        rows = predictions.outputs[self.output]
        return row_sums_and_counts(without_padding(rows, predictions) if self.per_token else rows)


class Perplexity(MeanCost):
    """The exponential of the mean cross-entropy of every token after a row's first."""

    needs_label = False
    undefined = "perplexity needs a text of two tokens or more, but there is none."

    def __init__(self, output: str, token_input: str, gives_probabilities: bool) -> None:
        super().__init__(output)
        self.token_input = token_input  # It has the token ids, if the table holds them as tensors.
        self.gives_probabilities = gives_probabilities

    def read(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        losses = [self._token_losses(predictions, row) for row in range(predictions.count)]
        return row_sums_and_counts(losses)

    def value_and_slope(self, ratio: float) -> tuple[float, float]:
        value = math.inf if ratio > _LARGEST_EXPONENT else math.exp(ratio)
        return value, value

    def _token_losses(self, predictions: Predictions, row: int) -> np.ndarray:
        logits = np.asarray(predictions.outputs[self.output][row])
        tokens = predictions.token_ids(row)
        if tokens is None:
            tokens = np.ravel(predictions.inputs[self.token_input][row]).astype(np.int64)
        has_every_position = logits.ndim == 2 and len(logits) >= len(tokens)
        if not has_every_position or tokens.max(initial=0) >= logits.shape[1]:
            raise UserError(
                f"the output {self.output!r} has shape {list(logits.shape)} for {len(tokens)} "
                "tokens, but perplexity needs a logit for each position and each token there is."
            )
        is_real = predictions.attention_mask(row, len(tokens))
        positions = np.flatnonzero(is_real[:-1] & is_real[1:]).tolist()
        if self.gives_probabilities:
            chances = logits[positions, tokens[1:][positions]].astype(np.float64)
            return -np.log(np.maximum(chances, np.finfo(np.float32).smallest_normal))
        # A loop is faster than whole arrays here, since one position's logits fit the CPU's cache.
        return np.array([_cross_entropy(logits[at], tokens[at + 1]) for at in positions])


def _cross_entropy(logits: np.ndarray, next_token: int) -> float:
    logits = logits.astype(np.promote_types(logits.dtype, np.float32), copy=False)
    highest = logits.max()
    return math.log(np.exp(logits - highest).sum()) + float(highest) - float(logits[next_token])
