"""Choose the `TextReader` for a model and a user's options, and refuse what can have no effect."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx

from ndspark.ml.feeding import raw
from ndspark.ml.feeding.hypotheses import HypothesisReader
from ndspark.ml.feeding.long_texts import ChunkReader, MeanReader
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.feeding.pairs import PairReader, describe_pair_scoring
from ndspark.ml.feeding.reading import PlainReader, TextReader, holds_floats, main_output
from ndspark.ml.feeding.routing import InputRouting
from ndspark.ml.feeding.spans import SpanFinder
from ndspark.ml.feeding.whole_texts import WholeTextReader
from ndspark.ml.graph.model.scales import scale_of
from ndspark.ml.graph.running.axes import Output
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.tasks import (
    Embedding,
    SingleLabelClassification,
    Task,
    TokenClassification,
    zero_shot,
)
from ndspark.ml.tasks.inference import UnknownTask
from ndspark.ml.tasks.probabilities import Scale
from ndspark.spark_ext.errors import UserError


@dataclass(frozen=True)
class TextSetup:
    """All that decides how a model reads its texts."""

    card: Card | None
    task: Task  # This is the model's own task, also where candidate labels give it another.
    routing: InputRouting
    outputs: Mapping[str, Output]
    options: ScoringOptions
    scale: Scale  # What the graph shows its main output to hold.

    @classmethod
    def of(
        cls,
        model: onnx.ModelProto,
        card: Card | None,
        routing: InputRouting,
        outputs: Mapping[str, Output],
        options: ScoringOptions,
    ) -> "TextSetup":
        task = (card.task if card else None) or UnknownTask()
        scale = scale_of(model, main_output(task, outputs)) if routing.text else Scale.UNKNOWN
        # This is sent to executors, which have no use for the `pre` graph's source.
        return cls(card, task, routing, outputs, replace(options, pre=None), scale)

    def reader(self, *, whole_texts: bool = False) -> TextReader | None:
        """Return the reader, or None for a model that is fed no texts."""
        if self.card is None or self.routing.text is None:
            self._refuse_text_options()
            return None
        prep = self._with_prefix(self.card, self.routing.text)
        plain = PlainReader(
            prep,
            causal=self.task.causal,
            may_trim=not self.routing.takes_tensors,  # Those may have a value for each token.
            has_prefix=bool(self.options.prefix),
        )
        reader: TextReader = plain
        if self.options.candidate_labels is not None:
            reader = self._zero_shot_reader(self.card, prep)
        elif whole_texts:
            reader = WholeTextReader(prep, plain, self._main_output)
        if self.options.long_texts == "mean":
            reader = self._mean_reader(reader)
        elif self.options.long_texts == "chunks":
            reader = self._chunk_reader(reader)
        if self._scores_pairs:
            scoring = describe_pair_scoring(self.task, self.outputs)
            reader = PairReader(prep, reader, self.task, scoring)
        return reader

    @property
    def can_read_whole_texts(self) -> bool:
        """Whether the model scores each token of one text, and is fed nothing else."""
        routing = self.routing
        is_fed_one_text = len(routing.text_inputs) == 1 and not routing.takes_tensors
        return self._scores_tokens and is_fed_one_text and not routing.image

    @property
    def _main_output(self) -> str:
        return main_output(self.task, self.outputs)

    @property
    def _scores_tokens(self) -> bool:
        return isinstance(self.task, TokenClassification)

    @property
    def _scores_pairs(self) -> bool:
        return self.task.compares_text_pairs and len(self.routing.text_inputs) == 2

    def _refuse_text_options(self) -> None:
        options = self.options
        given = {
            "a prefix": options.prefix is not None,
            f"long_texts={options.long_texts!r}": options.long_texts != "cut",
            "zero-shot classification": options.candidate_labels is not None,
        }
        option = next((name for name, is_given in given.items() if is_given), None)
        if option is None:
            return
        if self.card and self.card.text:
            cause = "its tokens come from columns or from a `pre` graph. Choose a column of texts"
        elif self.card and self.card.image:
            cause = "it takes photos. Use a text model"
        else:
            cause = "it has no tokeniser. Export it with one, by --preprocessor"
        raise UserError(
            f"{option} needs a model that is fed texts, and {cause}, or leave the option out."
        )

    def _with_prefix(self, card: Card, prep: TextPrep) -> TextPrep:
        """Put the user's prefix in place of the default prompt."""
        prefix = self.options.prefix
        if prefix is None or prefix == prep.prompt:
            return prep
        prefixed = replace(prep, prompt=prefix)
        room = raw.room(prep, is_pair=False)
        if room is not None and SpanFinder(prefixed).prompt_tokens >= room:
            raise UserError(
                f"the prefix leaves no room for a text, within the model's limit of {prep.limit} "
                "tokens. Shorten it."
            )
        if card.pooling_skips_prompt and _skipped_tokens(prefixed) != _skipped_tokens(prep):
            raise UserError(
                "this model leaves its prompt out when it pools, and its export has fixed how many "
                "tokens that is. Export it with the prefix as its default prompt: nd.export("
                f"SentenceTransformer(NAME, prompts={{'p': {prefix!r}}}, default_prompt_name='p'))."
            )
        return prefixed

    def _zero_shot_reader(self, card: Card, prep: TextPrep) -> TextReader:
        if not isinstance(self.task, SingleLabelClassification):
            raise UserError(
                f"candidate labels need an entailment model, and {self._task_text}. Use a model "
                "such as hf:facebook/bart-large-mnli."
            )
        entailment = zero_shot.entailment_class(card.classes)
        if len(self.routing.text_inputs) == 2:
            raise UserError(
                "with candidate labels, each label's hypothesis is the second text of the pair. "
                "Name only the column to classify, with --input or inputs=."
            )
        if not self._gives_floats or self.scale is not Scale.UNKNOWN:
            raise UserError(
                f"candidate labels are compared by their logits, and the graph has turned those of "
                f"{self._main_output!r} into probabilities or classes. Use the model without its "
                "last step, such as a softmax."
            )
        hypotheses = zero_shot.hypotheses(
            self.options.candidate_labels or (), self.options.template
        )
        return HypothesisReader.of(prep, hypotheses, self._main_output, entailment)

    def _mean_reader(self, inner: TextReader) -> TextReader:
        if self.card and self.card.task is None:
            advice = "Name it when you export the model, with --task"
        elif self._scores_tokens:
            advice = "Leave the option out, since `entities` covers the whole text anyway"
        elif self.task.output_rank != 2:
            advice = "Leave the option out"
        elif not self._gives_floats:
            raise UserError(
                f"long_texts='mean' needs scores to pool, and {self._main_output!r} is "
                f"{self.outputs[self._main_output].port}. Export the model with its logits."
            )
        else:
            chooses_one_class = self.task.answers_each_row and not self.task.multi_label
            return MeanReader(
                inner.prep,
                inner,
                self._main_output,
                keeps_unit_length=isinstance(self.task, Embedding),
                ends_in_log_softmax=chooses_one_class and self.scale is Scale.LOG_PROBABILITIES,
            )
        raise UserError(
            f"long_texts='mean' pools the windows of an embedder or a classifier, and "
            f"{self._task_text}. {advice}."
        )

    def _chunk_reader(self, inner: TextReader) -> TextReader:
        if self._scores_pairs:
            raise UserError(
                "an embedder gives a pair of texts one score, which has no chunks. Use "
                "long_texts='mean', or embed each column by itself."
            )
        if self.task.large_outputs:
            raise UserError(
                f"long_texts='chunks' keeps every window's outputs in one row, and "
                f"{self._task_text}, whose outputs are too large for that. Split the texts first."
            )
        return ChunkReader(inner.prep, inner)

    @property
    def _gives_floats(self) -> bool:
        return holds_floats(self.outputs[self._main_output])

    @property
    def _task_text(self) -> str:
        if self.card is None or self.card.task is None:
            return "this model names no task"
        return f"this model's task is {self.task.name!r}"


def _skipped_tokens(prep: TextPrep) -> int:
    """Count the tokens of a prompt, with the special ones, which only a prompt takes with it."""
    return len(prep.encode([""]).cells["input_ids"][0]) if prep.prompt else 0
