"""`Feeder` turns columns into a model's batches, and the model's outputs back into rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from ndspark.ml.feeding import decoders, gathering, raw, token_ids
from ndspark.ml.feeding.batch import Batch, RowFacts
from ndspark.ml.feeding.batch_sizes import TINY_MODEL_BYTES
from ndspark.ml.feeding.batching import Batcher, is_mask
from ndspark.ml.feeding.cells import check_finite, is_picture, to_tensors
from ndspark.ml.feeding.gathering import RunResult
from ndspark.ml.feeding.pairs import SCORE, describe_pair_scoring
from ndspark.ml.feeding.preprocessing import PreprocessingGraph
from ndspark.ml.feeding.raw import PreparedRows, RawColumn
from ndspark.ml.feeding.routing import InputRouting, pre_matches
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.binding import Inputs, Port
from ndspark.ml.graph.model.describe import count_bytes
from ndspark.ml.graph.running import axes
from ndspark.ml.graph.running.rows import InputAxes, Rows
from ndspark.ml.hub import card_checks
from ndspark.ml.hub.card import Card
from ndspark.ml.tasks.inference import UnknownTask
from ndspark.spark_ext.errors import UserError

__all__ = ["Batch", "Feeder", "RowFacts", "is_mask", "pre_matches"]


class Feeder:
    """Knows which column feeds which input of a model, and how.

    It holds none of the model's weights and can be pickled, so `model` may be an outline: a graph
    whose weights are kept elsewhere. `columns` are the table's, and `inputs` and `pre` are as in
    `predict`. `label` is a column that feeds no input unless `inputs` names it.

    `strict` is for a sample that a model is fitted to, where bad data would spoil the result
    unseen. It refuses NaN, infinity and integers for a float input, and takes every input to have
    a batch axis. It also pads sequences of different lengths, if the model has an attention mask.
    """

    columns: dict[str, str]
    """The column for each exposed input. `routing` explains that term."""

    ports: list[Port]
    """The graph's own inputs, each with its batch axis in front."""

    outputs: dict[str, axes.Output]
    """The graph's own outputs."""

    paired: bool
    """Whether a row is two texts that run apart and get one score. See `pairs`."""

    results: dict[str, axes.Output]
    """What `gather` returns. That is `outputs`, or just the score if the rows are `paired`."""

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
    ) -> None:
        self.label = label
        self._strict = strict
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
        self.columns = routing.bind(columns, inputs, label)
        self.pre = PreprocessingGraph(pre, routing.pre_matches, self.columns) if pre else None
        self.batcher = Batcher(
            input_axes,
            self._column_names_for_errors(),
            tiny_model=count_bytes(model) < TINY_MODEL_BYTES,
            pad_values=self._pad_values(),
            strict=strict,
            shares_padding=False,
        )
        # Nothing short of running a row alone shows that a mask hides all of its padding. But a
        # causal model never looks at what follows, and a sample has few texts of equal length.
        if strict or self.task.causal:
            self.allow_padding()

        self.outputs = self._with_token_axes(outputs)
        self.paired = self.task.compares_text_pairs and len(routing.text_inputs) == 2
        self._pair_scoring = describe_pair_scoring(self.task, self.outputs)
        self.results = self._pair_scoring.results if self.paired else self.outputs
        # scikit-learn's classifiers give a sequence of {class: probability}, one for each row.
        self.map_key_types = {
            output.name: output.type.sequence_type.elem_type.map_type.key_type
            for output in model.graph.output
        }

    def allow_padding(self) -> None:
        """Let texts of different lengths share a batch, unless the card forbids that."""
        text = self.card.text if self.card else None
        self.batcher.shares_padding = not (text and text.never_pad)

    def _column_names_for_errors(self) -> dict[str, str]:
        """Return, for each input of the graph, the column that it comes from."""
        routing = self.routing
        names = {port.name: self.columns[port.name] for port in routing.direct}
        for output_name, input_name in routing.pre_matches:
            names[input_name] = f"{output_name}, from the preprocessing graph"
        if routing.text:
            names |= dict.fromkeys(routing.text.inputs, self.columns[routing.text_inputs[0]])
        if routing.image and routing.image_input:
            names |= dict.fromkeys(routing.image.inputs, self.columns[routing.image_input])
        if decoder := routing.decoder_inputs:
            names |= dict.fromkeys(decoder.names, names[decoder.token_input])
        return names

    def _pad_values(self) -> dict[str, int]:
        """Return the value that pads each input that has an entry for every token of a text."""
        routing = self.routing
        if not routing.text:
            return {}
        pad_values = dict(routing.text.pads)
        if routing.decoder_inputs and decoders.POSITION_IDS in routing.decoder_inputs.names:
            pad_values[decoders.POSITION_IDS] = 0
        return pad_values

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

    def outputs_needed_for(self, results: Sequence[str]) -> dict[str, axes.Output]:
        """Return the graph's outputs from which `gather` makes these results."""
        names = [self._pair_scoring.source] if self.paired else results
        return {name: self.outputs[name] for name in names}

    def batches(self, cells: Mapping[str, Rows], size: int | None = None) -> list[Batch]:
        """Turn the cells of each column into batches. No cell may be null.

        A batch has `size` rows, by default as many as suit a CPU, unless the export fixed a size.
        `paired` rows give the batches of the first texts, and then those of the second.
        """
        columns = {
            exposed_input: RawColumn(name, cells[name])
            for exposed_input, name in self.columns.items()
        }
        if not len(next(iter(columns.values())).rows):
            return []
        others = self._prepare_all_but_text(columns)
        texts = [columns[name] for name in self.routing.text_inputs]
        if not self.paired:
            given = {name: columns[name] for name in self.routing.token_inputs}
            return self._batches_with_text(others, self._tokens(texts, given), size)
        first = self._batches_with_text(others, self._tokens(texts[:1], {}), size)
        second = self._batches_with_text(others, self._tokens(texts[1:], {}), size)
        return first + [replace(batch, side=1) for batch in second]

    def _prepare_all_but_text(self, columns: Mapping[str, RawColumn]) -> PreparedRows:
        """Return the tensors of the inputs that come from no text, and the sizes of any photos."""
        routing = self.routing
        pre_ports = self.pre.ports if self.pre else []
        tensors = {}
        for port in (*pre_ports, *routing.direct):
            column = columns[port.name]
            tensors[port.name] = to_tensors(column.rows, column.name, finite=self._strict)
        cells = {port.name: tensors[port.name] for port in routing.direct}
        if self.pre:
            pre_cells = {port.name: tensors[port.name] for port in pre_ports}
            cells |= self.pre.run(pre_cells, finite=self._strict)

        if routing.image and routing.image_input:
            column = columns[routing.image_input]
            images = raw.prepare_pictures(routing.image, column)
            if self._strict:
                check_finite(images.cells[routing.image.input], f"column {column.name!r}")
            return PreparedRows(cells | images.cells, images.facts)
        if self.card and self.card.image:
            ports = {port.name: port for port in self.ports}
            for port in routing.direct:
                if is_picture(columns[port.name].rows[0]):
                    card_checks.check_image_is_not_skipped(self.card.image, ports, port)
        if self.has_task:
            # A graph may take a photo's pixels as they are, and its task still needs their size.
            for rows in tensors.values():
                if is_picture(rows[0]):
                    return PreparedRows(cells, [RowFacts(size=np.shape(cell)[:2]) for cell in rows])
        return PreparedRows(cells, [])

    def _tokens(
        self, texts: Sequence[RawColumn], given: Mapping[str, RawColumn]
    ) -> PreparedRows | None:
        """Tokenise the texts, if any. Token ids are completed instead, by the `given` columns."""
        prep = self.routing.text
        if prep is None:
            return None
        if len(texts) > 1 or not all(map(token_ids.is_token_ids, texts[0].rows)):
            return raw.tokenize(prep, texts)
        may_trim = not (self.routing.direct or self.pre)  # Those may have a value for each token.
        rows, causal = texts[0].rows, self.task.causal
        return token_ids.complete(prep, rows, given, causal=causal, may_trim=may_trim)

    def _batches_with_text(
        self, others: PreparedRows, tokens: PreparedRows | None, size: int | None
    ) -> list[Batch]:
        """Add the `tokens`, if any, and a decoder's inputs to `others`, and batch them."""
        routing = self.routing
        cells, facts = others
        if tokens:
            cells = cells | tokens.cells
            facts = tokens.facts
            if others.facts:
                both = zip(tokens.facts, others.facts, strict=True)
                facts = [replace(of_text, size=of_photo.size) for of_text, of_photo in both]
        if routing.decoder_inputs:
            cells = cells | routing.decoder_inputs.generate(cells)
        return self.batcher.batches(cells, size, facts)

    def gather(self, batches: Sequence[Batch], results: Sequence[RunResult]) -> dict[str, Rows]:
        """Turn the outputs of each batch into a value for each row, in the order of the rows.

        Padding is trimmed, and the task post-processes the values: a detector's boxes, for one,
        are scaled to the photo's pixels. `paired` rows give only their score.
        """
        if self.paired and batches:
            first = self._gather_side(batches, results, side=0)
            second = self._gather_side(batches, results, side=1)
            return {SCORE: self.task.pair_score(first, second).astype(np.float32)}
        names = results[0] if results else ()
        outputs = {name: gathering.gather(batches, self.outputs[name], results) for name in names}
        if not (self.card and outputs):
            return outputs
        facts = self.facts(batches)
        for name, rows in outputs.items():
            outputs[name] = gathering.with_trimmed_tokens(rows, self.outputs[name], facts)
        if not self.has_task:
            return outputs
        return dict(self.task.postprocess(outputs, [of_row.size for of_row in facts]))

    def _gather_side(
        self, batches: Sequence[Batch], results: Sequence[RunResult], side: int
    ) -> np.ndarray:
        """Return a vector for the first or for the second text of each pair."""
        indices = [index for index, batch in enumerate(batches) if batch.side == side]
        output = self.outputs[self._pair_scoring.source]
        rows = gathering.gather(
            [batches[i] for i in indices], output, [results[i] for i in indices]
        )
        return np.asarray(rows).reshape(len(rows), -1)

    @staticmethod
    def facts(batches: Sequence[Batch]) -> list[RowFacts]:
        """Return each row's facts, in the order of the rows. A pair is cut if either text is."""
        first_side = [batch for batch in batches if batch.side == 0]
        second_side = [batch for batch in batches if batch.side == 1]
        if not first_side:
            return []
        facts = list(gathering.in_order(first_side, [list(batch.facts) for batch in first_side]))
        for batch in second_side:
            for row, of_second_text in zip(batch.rows, batch.facts, strict=True):
                if of_second_text.cut:
                    facts[row] = replace(facts[row], cut=True)
        return facts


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
