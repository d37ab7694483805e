"""Read an output and the labels as classes, whichever shapes they have."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.metrics.answered import Answered, squeezed, stacked
from ndspark.ml.metrics.measure import Misses, Remark
from ndspark.ml.metrics.reading import positions
from ndspark.ml.metrics.reading.answers import (
    Answers,
    Marks,
    Read,
    check_scores,
)
from ndspark.ml.metrics.reading.numbering import Numbering, check_range, is_text
from ndspark.ml.tasks.probabilities import are_probabilities, thresholds
from ndspark.spark_ext.errors import UserError


def as_scores(rows: Rows) -> tuple[Rows, tuple[Any, ...] | None]:
    """Turn scikit-learn's {class: probability} for each row into columns, and name them."""
    if not isinstance(rows[0], Mapping):
        return rows, None
    classes = tuple(sorted(rows[0]))
    return np.array([[row[key] for key in classes] for row in rows]), classes


@dataclass(frozen=True)
class ClassReader:
    output: str
    numbering: Numbering
    width: int | None = None  # if the graph declares it
    spread: bool = False  # there is a class for each token or pixel, even where there is one token
    several: bool = False  # the model scores each class apart from the others
    ignore: tuple[Any, ...] = ()  # labels that count for nothing
    resize: bool = False  # a map of another size covers the whole of its label
    gives_text: bool = False
    probabilities: bool = False  # the graph shows that the scores are
    best_first: bool = False  # The output lists the top classes, so its first is the answer.

    def check(self, labels: np.ndarray) -> None:
        labels = labels[~self._ignored(labels)]
        if self.gives_text:
            self.numbering.names(labels)
        elif self.width and self.width > 1:
            check_range(self.numbering.numbers(labels), self.width, ignorable=True)

    def _ignored(self, labels: np.ndarray) -> np.ndarray:
        return positions.ignored(labels, self.ignore)

    def read(self, answered: Answered) -> Read:
        rows, keys = as_scores(answered.outputs[self.output])
        if keys and not self.numbering.classes:
            return replace(self, numbering=Numbering(keys))._by_row(np.asarray(rows), answered)
        outputs = stacked(rows)
        if self.best_first and outputs is not None:
            outputs = outputs[:, 0]
        if not self.spread and outputs is not None and squeezed(outputs).ndim <= 2:
            outputs = squeezed(outputs)
            # Whole numbers in the shape of their labels are classes, and else they are scores.
            if outputs.ndim == 1 or outputs.dtype.kind == "f" or np.size(answered.truth()[0]) == 1:
                return self._by_row(outputs, answered)
        pairs = [self._paired(answered, row, np.asarray(cell)) for row, cell in enumerate(rows)]
        return self._by_position(pairs)

    def _paired(self, answered: Answered, row: int, output: np.ndarray) -> positions.Pair:
        check_scores(output)
        label = positions.label_array(answered.truth()[row])
        pixels = label.ndim > 1
        pair = positions.pixels(output, label, self.resize) if pixels else None
        if not pixels:
            pair = positions.tokens(output, label, answered, row)
        if pair is None:
            hint = " If the output covers the whole label at another size, pass --set resize=true."
            raise UserError(
                f"a row's output {self.output!r} has shape {list(output.shape)} and its label "
                f"{list(label.shape)}, expected one label for each row, token or pixel."
                + (hint if pixels and not self.resize else "")
            )
        return pair

    def _by_position(self, pairs: list[positions.Pair]) -> Read:
        """Read tokens all at once. Pixels are many, so each row's are counted as they are read."""
        if not any(pair.pixels for pair in pairs):
            rows = np.repeat(np.arange(len(pairs), dtype=np.int32), [len(p.labels) for p in pairs])
            labels = np.concatenate([p.labels for p in pairs if len(p.labels)] or [rows])
            reader = replace(self, ignore=(*self.ignore, -100))  # transformers' mark of no label
            return reader.one_each(rows, np.concatenate([p.outputs for p in pairs]), labels)
        each = []
        for row, pair in enumerate(pairs):
            outputs, labels, counts = positions.counted(pair)
            keep = ~self._ignored(labels)
            if pair.width:
                check_range(self.numbering.numbers(labels[keep]), pair.width, ignorable=True)
            found = self.one_each(np.full(keep.sum(), row, np.int32), outputs[keep], labels[keep])
            each.append((found, counts[keep]))
        return {
            reading: positions.joined([(found[reading], n) for found, n in each], pairs[0].width)
            for reading in each[0][0]
            if all(reading in found for found, _ in each)
        }

    def _by_row(self, outputs: np.ndarray, answered: Answered) -> Read:
        check_scores(outputs)
        labels = stacked(answered.truth())
        labels = None if labels is None else squeezed(labels)
        found: Read = {}
        if labels is not None and labels.ndim == 1:
            if not self.several:
                found |= self.one_each(np.arange(len(labels), dtype=np.int32), outputs, labels)
            if np.ndim(answered.truth()[0]) == 0 and not self.several:
                return found
        if outputs.ndim == 2:
            found |= self._vectors(outputs.astype(np.float64), labels, answered.truth())
        if not found:
            raise UserError(
                f"a label has shape {list(np.shape(answered.truth()[0]))} and the output "
                f"{self.output!r} {list(outputs.shape[1:])}. Expected a class's number or name, a "
                "one-hot vector or a 0 or 1 for each class, or a list of classes."
            )
        return found

    def one_each(self, rows: np.ndarray, outputs: np.ndarray, labels: np.ndarray) -> Read:
        """Read one label at each position, against its scores, its one score or its class."""
        if (ignored := self._ignored(labels)).any():
            rows, outputs, labels = rows[~ignored], outputs[~ignored], labels[~ignored]
        ones = np.ones(len(rows), np.int64)
        if is_text(outputs):
            names = self.numbering.names(labels).astype(object)
            return {(): Answers(rows, names, outputs.astype(object), ones)}
        truth = self.numbering.numbers(labels)
        if outputs.ndim == 2:
            check_range(truth, outputs.shape[1], ignorable=True)
            found = Answers(rows, truth, outputs.argmax(1), ones, outputs, outputs.shape[1])
            if self.probabilities:
                return {(): replace(found, logits=False)}
            plain: Read = {("normalised",): replace(found, logits=False)}
            return (plain if are_probabilities(outputs) else {}) | {(): found}
        if outputs.dtype.kind != "f":
            return {(): Answers(rows, truth, outputs.astype(np.int64), ones)}
        if (beyond := truth[abs(truth) > 1]).size:
            raise UserError(
                f"a label is {beyond[0]}, expected 0 or 1, as the output is a single score."
            )
        scores, truth = outputs.astype(np.float64), np.maximum(truth, 0)
        return {
            reading: Answers(rows, truth, (scores > cut) * 1, ones, scores, 2, not cut)
            for reading, cut in thresholds(scores)
        }

    def _vectors(self, scores: np.ndarray, labels: np.ndarray | None, cells: Rows) -> Read:
        found: Read = {}
        forms = {}
        alike = labels is not None and labels.shape == scores.shape and not is_text(labels)
        if labels is not None and alike:
            if not self.several and ((labels != 0).sum(1) == 1).all():
                plain = replace(self, numbering=Numbering(), ignore=())
                rows = np.arange(len(labels), dtype=np.int32)
                each = plain.one_each(rows, scores, (labels != 0).argmax(1))
                found |= {("one-hot", *reading): own for reading, own in each.items()}
            if np.isin(labels, (0, 1)).all():
                forms["marks"] = labels == 1
        if (
            not (forms and scores.shape[1] > 2)
            and (lists := self._lists(cells, scores)) is not None
        ):
            forms["lists"] = lists
        for form, truth in forms.items():
            for scale, cut in thresholds(scores):
                found["several", form, *scale] = Marks(truth, scores > cut, scores)
        return found

    def _lists(self, cells: Rows, scores: np.ndarray) -> np.ndarray | None:
        """Mark the classes that each row lists. Return None if these are no lists of classes."""
        lists = [np.atleast_1d(cell) for cell in cells]
        if any(cell.ndim > 1 for cell in lists):
            return None
        labels = np.concatenate([cell for cell in lists if len(cell)] or [np.zeros(0, int)])
        if labels.dtype.kind == "f" and (labels % 1 != 0).any():
            return None
        numbers, truth = self.numbering.numbers(labels), np.zeros(scores.shape, bool)
        check_range(numbers, scores.shape[1])
        truth[np.repeat(np.arange(len(lists)), list(map(len, lists))), numbers] = True
        return truth if truth.sum() == len(numbers) else None

    def misses(self, answered: Answered) -> Misses:
        answers, name = next(iter(answered.view(self).values())), self.numbering.name
        if isinstance(answers, Marks):

            def listed(row: int) -> Remark:
                sides = (np.flatnonzero(side[row]) for side in (answers.guess, answers.truth))
                guess, truth = (", ".join(map(name, side)) or "none" for side in sides)
                return Remark(guess, truth)

            return (answers.truth != answers.guess).mean(1), listed
        right, total = answers.hits(answered.count)
        wrong = (total - right) / np.maximum(total, 1)
        if total.max() > 1:
            return wrong, lambda row: Remark(answers.mistakes(row, name))
        sure = None
        if answers.scores is not None and answers.scores.ndim == 2:
            sure = answers.chances()
            wrong[answers.rows] += 1 - sure[np.arange(len(sure)), answers.truth]

        def one(row: int) -> Remark:
            if not total[row]:
                return Remark("ignored")
            at = int(np.searchsorted(answers.rows, row))
            share = "" if sure is None else f" ({sure[at].max():.0%})"
            return Remark(name(answers.guess[at]) + share, name(answers.truth[at]))

        return wrong, one
