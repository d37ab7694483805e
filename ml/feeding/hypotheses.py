"""Pair each text with one hypothesis for each candidate label, for zero-shot classification."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ndspark.ml.feeding.batch import Expansion, RowFacts
from ndspark.ml.feeding.raw import PreparedRows, RawColumn
from ndspark.ml.feeding.reading import ModelRows, TextReader, require_texts
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.tasks import zero_shot
from ndspark.spark_ext.errors import UserError

(_RESULT,) = zero_shot.ZeroShotClassification.outputs


@dataclass(frozen=True)
class _Hypothesis:
    """The model's inputs for one hypothesis, with a place for the premise's tokens.

    A premise is thus tokenised once, however many labels there are, and only it is ever cut.
    """

    cells: Mapping[str, np.ndarray]  # The premise is one token, at the index `place`.
    place: int
    room: int | None  # The most tokens that a premise may have.

    @classmethod
    def of(cls, prep: TextPrep, hypothesis: str) -> "_Hypothesis":
        encoded = replace(prep, prompt="").encode(["a"], [hypothesis])
        if encoded.cut[0]:
            raise UserError(
                f"the hypothesis {hypothesis!r:.80} leaves no room for a text, within the model's "
                f"limit of {prep.limit} tokens. Shorten the label or the template."
            )
        (premise,) = np.nonzero(encoded.sequences[0] == 0)
        cells = {name: np.delete(rows[0], premise[1:]) for name, rows in encoded.cells.items()}
        own_tokens = len(cells["input_ids"]) - 1
        room = None if prep.limit is None else prep.limit - own_tokens
        return cls(cells, int(premise[0]), room)

    def beside(self, premise: np.ndarray, cut_side: str) -> dict[str, np.ndarray]:
        """Return the model's inputs for the premise that has these token ids."""
        if self.room is not None:
            premise = premise[-self.room :] if cut_side == "left" else premise[: self.room]
        repeats = np.ones(len(self.cells["input_ids"]), int)
        repeats[self.place] = len(premise)
        cells = {name: np.repeat(values, repeats) for name, values in self.cells.items()}
        cells["input_ids"][self.place : self.place + len(premise)] = premise
        return cells


@dataclass(frozen=True)
class HypothesisReader(TextReader):
    """Makes a model row for each text and label, and gives each text a logit for each label."""

    hypotheses: Sequence[_Hypothesis]
    source: str  # The model's output that has a logit for each of its own classes.
    entailment: int  # The class that means entailment.

    @classmethod
    def of(
        cls, prep: TextPrep, hypotheses: Sequence[str], source: str, entailment: int
    ) -> "HypothesisReader":
        return cls(prep, [_Hypothesis.of(prep, text) for text in hypotheses], source, entailment)

    def read(self, texts: Sequence[RawColumn], given: Mapping[str, RawColumn]) -> ModelRows:
        encoded = self.prep.encode(require_texts(texts[0], "zero-shot classification"))
        room = self.room()
        rows, facts = [], []
        for index, tokens in enumerate(encoded.cells["input_ids"]):
            premise = tokens[encoded.sequences[index] == 0]
            rows += [one.beside(premise, self.prep.cut_side) for one in self.hypotheses]
            is_cut = bool(encoded.cut[index]) or (room is not None and len(premise) > room)
            facts.append(RowFacts(tokens=tokens, cut=is_cut))
        cells: dict[str, Rows] = {name: [row[name] for row in rows] for name in self.prep.inputs}
        owners = np.arange(len(facts)).repeat(len(self.hypotheses))
        prepared = PreparedRows(cells, [RowFacts(tokens=row["input_ids"]) for row in rows])
        return ModelRows(prepared, Expansion(owners, facts, self._join))

    def _join(self, outputs: Mapping[str, Rows]) -> dict[str, Rows]:
        logits = np.asarray(outputs[self.source])  # (rows * labels, classes)
        logits = logits.reshape(-1, len(self.hypotheses), logits.shape[-1])
        return {_RESULT: zero_shot.label_logits(logits, self.entailment)}

    def results(self, outputs: Mapping[str, Output]) -> dict[str, Output]:
        port = replace(outputs[self.source].port, name=_RESULT, shape=("N", len(self.hypotheses)))
        return {_RESULT: Output(port, rank=2, has_rows=True, alone=False)}

    def sources(self, results: Sequence[str]) -> list[str]:
        return [self.source]

    def room(self) -> int | None:
        return min((one.room for one in self.hypotheses if one.room is not None), default=None)
