"""`Feeder` turns columns into a model's batches, and the model's outputs back into rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from ndspark.ml.feeding import gathering
from ndspark.ml.feeding.batch import Batch, RowFacts
from ndspark.ml.feeding.batch_sizes import TINY_MODEL_BYTES
from ndspark.ml.feeding.batching import Batcher, is_mask
from ndspark.ml.feeding.gathering import RunResult
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.feeding.preprocessing import PreprocessingGraph
from ndspark.ml.feeding.raw import RawColumn
from ndspark.ml.feeding.routing import InputRouting, pre_matches
from ndspark.ml.feeding.tensors import TensorReader
from ndspark.ml.feeding.text_setup import TextSetup
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.binding import Inputs, Port
from ndspark.ml.graph.model.describe import count_bytes
from ndspark.ml.graph.running import axes
from ndspark.ml.graph.running.rows import InputAxes, Rows
from ndspark.ml.hub import card_checks
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.shrinking import Shrinking, ShrinkingPrep, accepting_small_pictures
from ndspark.ml.tasks.inference import UnknownTask
from ndspark.ml.tasks.zero_shot import ZeroShotClassification
from ndspark.spark_ext.errors import UserError

__all__ = ["Batch", "Feeder", "RowFacts", "is_mask", "pre_matches"]

_MAX_TEXT_BYTES = 2**20  # The model's inputs for this much text take some 15 MB.


class Feeder:
    """Knows which column feeds which input of a model, and how.

    It holds none of the model's weights and can be pickled, so `model` may be an outline: a graph
    whose weights are kept elsewhere. `columns` are the table's, and `inputs` and `pre` are as in
    `predict`. `label` is a column that feeds no input unless `inputs` names it. `options` say how
    texts are read: with which prefix or candidate labels, and what becomes of long ones.

    `strict` is for a sample that a model is fitted to, where bad data would spoil the result
    unseen. It refuses NaN, infinity and integers for a float input, and takes every input to have
    a batch axis. It also pads sequences of different lengths, if the model has an attention mask.

    With `decodes_small`, photos get the size that the model would shrink them to, if it does that.
    The session must then be of the graph that `shrinking.accepting_small_pictures` returns.
    """

    columns: dict[str, str]
    """The column for each exposed input. `routing` explains that term."""

    ports: list[Port]
    """The graph's own inputs, each with its batch axis in front."""

    outputs: dict[str, axes.Output]
    """The graph's own outputs."""

    results: dict[str, axes.Output]
    """What `gather` returns. That is `outputs`, unless the text reader makes others of them."""

    classes: Sequence[str] | None
    """The names of the task's classes: the card's, or the candidate labels."""

    map_key_types: dict[str, int]
    """For each output, the ONNX type of its keys if it is a map for each row, and otherwise 0."""

    def __init__(
        self,
        model: onnx.ModelProto,
        columns: Sequence[str],
        inputs: Inputs = None,
        *,
        label: str | None = None,
        pre: onnx.ModelProto | None = None,
        strict: bool = False,
        decodes_small: bool = False,
        options: ScoringOptions | None = None,
    ) -> None:
        self.label = label
        own_ports = required_inputs(model)
        layout, outputs, self.retrial = axes.analyse_model(model)
        input_axes = InputAxes(own_ports, layout)
        self.ports = input_axes.batch_first
        if strict:
            _check_batch_axis_is_first(input_axes)

        self.card = Card.of(model)
        task = self.card.task if self.card else None
        self.has_task = task is not None
        self.task = task or UnknownTask()

        output_ports = binding.model_outputs(model)
        routing = InputRouting.of(self.ports, self.card, pre, columns, inputs, output_ports)
        self.routing = routing
        ports_by_name = {port.name: port for port in self.ports}
        if routing.text:
            card_checks.check_text_fits(routing.text, model, ports_by_name)
        if routing.image:
            card_checks.check_image_fits(routing.image, ports_by_name)
        if decodes_small and routing.image and (shrinking := Shrinking.of(model)):
            prep = ShrinkingPrep(**vars(routing.image), shrinking=shrinking)
            self.routing = routing = replace(routing, image=prep)
            input_axes = InputAxes(required_inputs(accepting_small_pictures(model)), layout)
        self.columns = routing.bind(columns, inputs, label)
        self.pre = PreprocessingGraph(pre, routing.pre_matches, self.columns) if pre else None
        self._tensor_reader = TensorReader(routing, self.ports, self.card, self.pre, strict)
        self.batcher = Batcher(
            input_axes,
            routing.column_names_for_errors(self.columns),
            tiny_model=count_bytes(model) < TINY_MODEL_BYTES,
            pad_values=routing.pad_values,
            strict=strict,
            shares_padding=False,
        )
        # Nothing short of running a row alone shows that a mask hides all of its padding. But a
        # causal model never looks at what follows, and a sample has few texts of equal length.
        if strict or self.task.causal:
            self.allow_padding()

        self.outputs = self._with_token_axes(outputs)
        options = options or ScoringOptions()
        self._text_setup = TextSetup.of(model, self.card, routing, self.outputs, options)
        self._reader = self._text_setup.reader()
        self._whole_texts = False
        if self._reader:
            self.routing = replace(routing, text=self._reader.prep)  # It has the user's prefix.
        self.results = self._reader.results(self.outputs) if self._reader else self.outputs
        self.classes = self.card.classes if self.card else None
        if options.candidate_labels:
            self.task, self.classes = ZeroShotClassification(), options.candidate_labels
        # scikit-learn's classifiers give a sequence of {class: probability}, one for each row.
        self.map_key_types = {
            output.name: output.type.sequence_type.elem_type.map_type.key_type
            for output in model.graph.output
        }

    @classmethod
    def of(
        cls,
        model: onnx.ModelProto,
        columns: Sequence[str],
        options: ScoringOptions,
        *,
        label: str | None = None,
        pre: onnx.ModelProto | None = None,
    ) -> "Feeder":
        """Feed a model as a user's options say. `pre` is the graph that `options.pre` names."""
        return cls(
            model,
            columns,
            options.inputs,
            label=label,
            pre=pre,
            decodes_small=True,
            options=options,
        )

    def allow_padding(self) -> None:
        """Let texts of different lengths share a batch, unless the card forbids that."""
        text = self.card.text if self.card else None
        self.batcher.shares_padding = not (text and text.never_pad)

    def _with_token_axes(self, outputs: dict[str, axes.Output]) -> dict[str, axes.Output]:
        """Add to the outputs' free axes those on which a fixed length's padding is trimmed."""
        text_inputs = self.routing.text.inputs if self.routing.text else ()
        token_ports = [port for port in self.ports if is_mask(port) or port.name in text_inputs]
        if any(port.shape and isinstance(port.shape[-1], int) for port in token_ports):
            # With a fixed number of tokens, shapes cannot show which axis counts them. So take an
            # output of three or more axes to be (rows, tokens, ...).
            for name, output in outputs.items():
                if output.rank is not None and output.rank > 2:
                    outputs[name] = replace(output, free=(1,))
        return outputs

    @property
    def pictures(self) -> list[str]:
        """The columns that go to the image preprocessing. Pass those undecoded, to save memory."""
        return [self.columns[self.routing.image_input]] if self.routing.image_input else []

    @property
    def decodes_small(self) -> bool:
        """Whether its pictures are smaller than the model's declared input."""
        return isinstance(self.routing.image, ShrinkingPrep)

    @property
    def gives_chunks(self) -> bool:
        """Whether each result has a value for each window of a row, as `RowFacts.windows` lists."""
        return self._text_setup.options.long_texts == "chunks"

    @property
    def max_text_bytes(self) -> int | None:
        """About how much text to give `batches` at once, if all of a long text would be fed."""
        options = self._text_setup.options
        if options.long_texts == "cut" and not (options.candidate_labels or self._whole_texts):
            return None
        return _MAX_TEXT_BYTES // len(options.candidate_labels or [None])

    @property
    def text_room(self) -> int | None:
        """How many tokens a lone text and its prompt may have uncut, if there is a limit."""
        return self._reader.room() if self._reader else None

    @property
    def can_read_whole_texts(self) -> bool:
        """Whether `read_whole_texts` may be called."""
        return self._text_setup.can_read_whole_texts

    def read_whole_texts(self) -> None:
        """Read long texts in windows, so that `gather` also returns `whole_texts.WHOLE_TEXT`."""
        self._whole_texts = True
        self._reader = self._text_setup.reader(whole_texts=True)

    def outputs_needed_for(self, results: Sequence[str]) -> dict[str, axes.Output]:
        """Return the graph's outputs from which `gather` makes these results."""
        names = self._reader.sources(results) if self._reader else results
        return {name: self.outputs[name] for name in names}

    def batches(self, cells: Mapping[str, Rows], size: int | None = None) -> list[Batch]:
        """Turn the cells of each column into batches. No cell may be null.

        A batch has `size` rows, by default as many as suit a CPU, unless the export fixed a size.
        A table's row may become several of the model's. See `reading`.
        """
        columns = {
            exposed_input: RawColumn(name, cells[name])
            for exposed_input, name in self.columns.items()
        }
        if not len(next(iter(columns.values())).rows):
            return []
        rows = self._tensor_reader.read(columns)
        expansion = None
        if self._reader:
            texts = [columns[name] for name in self.routing.text_inputs]
            given = {name: columns[name] for name in self.routing.token_inputs}
            rows, expansion = self._reader.read(texts, given).beside(rows)
        inputs = rows.cells
        if self.routing.decoder_inputs:
            inputs = inputs | self.routing.decoder_inputs.generate(inputs)
        batches = self.batcher.batches(inputs, size, rows.facts)
        if expansion is None:
            return batches
        return [
            replace(one, rows=expansion.owners[one.rows], model_rows=one.rows, expansion=expansion)
            for one in batches
        ]

    def gather(self, batches: Sequence[Batch], results: Sequence[RunResult]) -> dict[str, Rows]:
        """Turn the outputs of each batch into a value for each row, in the order of the rows.

        Padding is trimmed, and the task post-processes the values: a detector's boxes, for one,
        are scaled to the photo's pixels. The several model rows of a table's row are joined.
        """
        names = list(results[0] if results else ())
        expansion = batches[0].expansion if names else None
        if expansion:
            needed = self.outputs_needed_for(list(self.results))
            names = [name for name in names if name in needed]
        outputs = {name: gathering.gather(batches, self.outputs[name], results) for name in names}
        if not (self.card and outputs):
            return outputs
        facts = gathering.facts_in_order(batches)
        for name, rows in outputs.items():
            outputs[name] = gathering.with_trimmed_tokens(rows, self.outputs[name], facts)
        if self.has_task:
            outputs = dict(self.task.postprocess(outputs, [of_row.size for of_row in facts]))
        return expansion.join(outputs) if expansion else outputs

    @staticmethod
    def facts(batches: Sequence[Batch]) -> list[RowFacts]:
        """Return each row's facts, in the order of the rows. A pair is cut if either text is."""
        if not batches:
            return []
        expansion = batches[0].expansion
        return expansion.facts if expansion else gathering.facts_in_order(batches)


def required_inputs(model: onnx.ModelProto) -> list[Port]:
    """Return the inputs that a model must be fed, and refuse a model that has none."""
    ports = binding.model_inputs(model)
    if not ports:
        raise UserError("the model has no input, so there is nothing to feed it.")
    return ports


def _check_batch_axis_is_first(inputs: InputAxes) -> None:
    """Refuse an input on which a later axis, and not the first, counts rows."""
    for name, port in inputs.ports.items():
        if inputs.axes[name] or inputs.doubt:
            raise UserError(
                f"the model's input {name!r} takes {port}, and rows can only be fed "
                "along the first axis. Export it with the batch first, or give no data."
            )
