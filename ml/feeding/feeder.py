"""The one way from columns to a model's batches and back, for predict, evaluate and compress."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from ndspark.ml.feeding import cells as cell_kinds
from ndspark.ml.feeding import decoders, gathering, raw
from ndspark.ml.feeding.batch import Batch, Facts
from ndspark.ml.feeding.batching import Batcher, is_mask
from ndspark.ml.feeding.gathering import Result
from ndspark.ml.feeding.pairs import SCORE, describe_pair_scoring
from ndspark.ml.feeding.preprocessing import Preprocessing
from ndspark.ml.feeding.wiring import Wiring, pre_matches
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.binding import Inputs, Port
from ndspark.ml.graph.model.describe import count_bytes
from ndspark.ml.graph.running import axes
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.hub.card import Card
from ndspark.ml.tasks.inference import UnknownTask
from ndspark.spark_ext.errors import UserError

__all__ = ["Batch", "Facts", "Feeder", "is_mask", "pre_matches"]

_TINY_BYTES = 2**16  # of weights


class Feeder:
    """Knows which column feeds which input, and how. It can be pickled, and holds no weights.

    `model` may be an outline. `label` is a column that feeds no input unless `inputs` says so.
    `strict` is for a sample that a model is fitted to: integers for a float input, NaN and
    infinity are refused, every input has a batch axis, and ragged columns beside a mask are padded.

    `columns` has the column for each slot. `ports` and `outputs` are the model's own, and
    `results` describes what `gather` returns.
    """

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
        self.ports, self.label, self._strict = binding.model_inputs(model), label, strict
        if not self.ports:
            raise UserError("the model has no input, so there is nothing to feed it.")
        if strict:
            _refuse_late_batch_axes(self.ports)
        self.card = card = Card.of(model)
        self.has_task = bool(card and card.task)
        self.task = card.task if card and card.task else UnknownTask()
        outputs = binding.model_outputs(model)
        self.wiring = wiring = Wiring.of(self.ports, card, pre, columns, inputs, outputs)
        self.columns = wiring.bind(columns, inputs, label)
        self.pre = Preprocessing(pre, wiring.matches, self.columns) if pre else None
        self.paired = self.task.compares_text_pairs and len(wiring.text_slots) == 2
        analysed = axes.analyse(model)
        self.outputs = {name: self._with_tokens(output) for name, output in analysed.items()}
        self._paired_output, pair_results = describe_pair_scoring(self.task, analysed)
        self.maps = {value.name: _map_key(value.type) for value in model.graph.output}
        self.results = pair_results if self.paired else self.outputs

        sources = {port.name: self.columns[port.name] for port in wiring.direct}
        sources |= {fed: f"{name}, from the preprocessing graph" for name, fed in wiring.matches}
        for prep, slot in (
            (wiring.text, wiring.text_slots[:1]),
            (wiring.image, [wiring.image_slot]),
        ):
            sources |= {name: self.columns[str(slot[0])] for name in (prep.inputs if prep else ())}
        pads = wiring.text.pads if wiring.text else {}
        if start := wiring.start:
            sources |= dict.fromkeys(start.inputs, sources[start.tokens])
            pads = pads | {name: 0 for name in start.inputs if pads and name == decoders.POSITIONS}
        self.batcher = Batcher(self.ports, sources, count_bytes(model) < _TINY_BYTES, pads, strict)

    def _with_tokens(self, output: axes.Output) -> axes.Output:
        """Settle which axes may count tokens, for a model that takes a fixed number of them."""
        texts = self.wiring.text.pads if self.wiring.text else ()
        ports = [port for port in self.ports if is_mask(port) or port.name in texts]
        fixed = any(isinstance((port.shape or [None])[-1], int) for port in ports)
        return replace(output, free=(1,)) if fixed and (output.rank or 0) > 2 else output

    @property
    def pictures(self) -> list[str]:
        """The columns whose images are best passed undecoded."""
        return [self.columns[self.wiring.image_slot]] if self.wiring.image_slot else []

    def needs(self, results: Sequence[str]) -> dict[str, axes.Output]:
        """Return the model's outputs that these results are made of."""
        return {
            name: self.outputs[name] for name in ([self._paired_output] if self.paired else results)
        }

    def batches(self, cells: Mapping[str, Rows], size: int | None = None) -> list[Batch]:
        """Return batches of `size` rows, by default as many as suit a CPU. No cell may be null.

        A batch size that the export fixed takes precedence. An embedder's pairs give the batches
        of the first texts, then those of the second.
        """
        columns = {slot: (name, cells[name]) for slot, name in self.columns.items()}
        if not len(next(iter(columns.values()))[1]):
            return []
        shared, sizes = self._tensors(columns)
        texts = [columns[slot] for slot in self.wiring.text_slots]
        prep, causal, batches = self.wiring.text, self.task.causal, []
        for side, read in enumerate([[text] for text in texts] if self.paired else [texts]):
            made, facts = raw.tokens(prep, *read, causal=causal) if prep else ({}, sizes)
            if made and sizes:
                facts = [replace(f, size=own.size) for f, own in zip(facts, sizes, strict=True)]
            made = shared | made
            made |= self.wiring.start.cells(made) if self.wiring.start else {}
            found = self.batcher.batches(made, size, facts)
            batches += [replace(batch, side=side) for batch in found] if side else found
        return batches

    def _tensors(self, columns: Mapping[str, tuple[str, Rows]]) -> raw.Prepared:
        """Return the cells of every input that no text feeds."""
        wiring, before = self.wiring, self.pre.ports if self.pre else []
        given = {
            port.name: cell_kinds.tensors(*columns[port.name][::-1], finite=self._strict)
            for port in (*before, *wiring.direct)
        }
        made = {port.name: given[port.name] for port in wiring.direct}
        if self.pre:
            made |= self.pre({port.name: given[port.name] for port in before}, finite=self._strict)
        if wiring.image:
            name, rows = columns[str(wiring.image_slot)]
            prepared, facts = raw.pixels(wiring.image, name, rows)
            if self._strict:
                cell_kinds.check_finite(prepared[wiring.image.input], f"column {name!r}")
            return made | prepared, facts
        photos = [
            rows for rows in given.values() if self.has_task and cell_kinds.is_picture(rows[0])
        ]
        return made, [Facts(np.shape(cell)[:2]) for rows in photos[:1] for cell in rows]

    def gather(self, batches: Sequence[Batch], results: Sequence[Result]) -> dict[str, Rows]:
        """Return each output that the results hold for every row, in the order of the rows.

        Padding is trimmed, a detector's boxes are in the photo's pixels, and an embedder's pairs
        give only "score".
        """
        if self.paired and batches:
            sides = [[i for i, b in enumerate(batches) if b.side == side] for side in (0, 1)]
            output = self.outputs[self._paired_output]
            first, second = (
                gathering.gather([batches[i] for i in side], output, [results[i] for i in side])
                for side in sides
            )
            vectors = (np.asarray(side).reshape(len(side), -1) for side in (first, second))
            return {SCORE: self.task.pair_score(*vectors).astype(np.float32)}
        names = results[0] if results else ()
        found = {name: gathering.gather(batches, self.outputs[name], results) for name in names}
        if not (self.has_task and found):
            return found
        photo_sizes = [facts.size for facts in self.facts(batches)]
        return dict(self.task.postprocess(found, photo_sizes))

    @staticmethod
    def facts(batches: Sequence[Batch]) -> list[Facts]:
        """Return each row's facts, in the order of the rows. A pair is cut if either text is."""
        first = [batch for batch in batches if not batch.side]
        facts = list(gathering.in_order(first, [list(b.facts) for b in first])) if first else []
        for batch in batches:
            for row, own in zip(batch.rows, batch.facts, strict=True) if batch.side else ():
                facts[row] = replace(facts[row], cut=facts[row].cut or own.cut)
        return facts


def _map_key(kind: onnx.TypeProto) -> int:
    """Return the key type of scikit-learn's {class: probability} for each row, and else 0."""
    return kind.sequence_type.elem_type.map_type.key_type


def _refuse_late_batch_axes(ports: Sequence[Port]) -> None:
    for port in ports:
        first, *others = ("batch" in str(dim).lower() for dim in port.shape or [None])
        if any(others) and not first:
            raise UserError(
                f"the model's input {port.name!r} takes {port}, and rows can only be fed "
                "along the first axis. Export it with the batch first, or give no data."
            )
