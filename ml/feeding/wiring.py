"""Decide which column feeds what: a tokeniser, image preparation, a graph, or an input itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from ndspark.ml.feeding.decoders import Start
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.binding import Inputs, Port
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.hub.text import TextPrep
from ndspark.spark_ext.errors import UserError, unknown

PAIR = "text_pair"
_TEXTS = (np.dtype(object), ("N",))
_PICTURES = (np.dtype(np.uint8), ("N", "height", "width", 3))


def pre_matches(pre: onnx.ModelProto, ports: Sequence[Port]) -> list[tuple[str, str]]:
    """Pair the outputs of a preprocessing graph with inputs: by name, or else the only way."""
    outputs = binding.model_outputs(pre)
    if named := [(o.name, port.name) for o in outputs for port in ports if o.name == port.name]:
        return named
    pairs = [(output, port) for output in outputs for port in ports]
    if len(pairs) > 1:
        pairs = [
            (o, p) for o, p in pairs if o.dtype == p.dtype and p.takes(o.shape or p.shape or ())
        ]
    if len(pairs) != 1:
        made, taken = (", ".join(f"{p.name} ({p})" for p in side) for side in (outputs, ports))
        raise UserError(
            f"cannot tell how the preprocessing graph's outputs, {made}, feed the model's inputs, "
            f"{taken}. Name each output as the input that it feeds."
        )
    return [(pairs[0][0].name, pairs[0][1].name)]


@dataclass(frozen=True)
class Wiring:
    """The slots that columns fill, and what lies between each and the model's inputs."""

    slots: list[Port]
    direct: list[Port]  # the slots that are inputs of the model
    matches: list[tuple[str, str]]  # each output of the preprocessing graph, and its input
    text: TextPrep | None
    text_slots: tuple[str, ...]  # one, or a pair
    image: ImagePrep | None
    image_slot: str | None
    start: Start | None  # what a decoder needs beside its tokens

    @classmethod
    def of(
        cls,
        ports: Sequence[Port],
        card: Card | None,
        pre: onnx.ModelProto | None,
        columns: Sequence[str],
        inputs: Inputs,
        outputs: Sequence[Port] = (),
    ) -> "Wiring":
        matches = pre_matches(pre, ports) if pre else []
        free = {port.name: port for port in ports if port.name not in dict(matches).values()}
        text, image = (card.text, card.image) if card else (None, None)
        slots, text_slots, image_slot = binding.model_inputs(pre) if pre else [], [], None
        if text and "input_ids" in free:
            text = replace(text, pads={n: pad for n, pad in text.pads.items() if n in free})
            if slot := _slot("text", ("input_ids", *text.pads), columns, inputs):
                paired = PAIR in (inputs if isinstance(inputs, Mapping) else ())
                text_slots = [slot, PAIR] if paired or (not inputs and PAIR in columns) else [slot]
                slots += [Port(name, *_TEXTS) for name in text_slots]
        if image and image.input in free and np.dtype(free[image.input].dtype).kind == "f":
            image = image if image.mask in free else replace(image, mask=None)
            if image_slot := _slot("image", image.inputs, columns, inputs):
                slots.append(Port(image_slot, *_PICTURES))
        text, image = text if text_slots else None, image if image_slot else None
        made = [name for prep in (text, image) if prep for name in prep.inputs]
        named = inputs if isinstance(inputs, Mapping) else ()
        fed = {*made, *columns, *named, *dict(matches).values()}
        start = Start.of(ports, outputs, fed, bool(card and card.task and card.task.causal))
        made += start.inputs if start else []
        direct = [port for name, port in free.items() if name not in made]
        slots += direct
        return cls(slots, direct, matches, text, tuple(text_slots), image, image_slot, start)

    def bind(self, columns: Sequence[str], inputs: Inputs, label: str | None) -> dict[str, str]:
        """Return the column for each slot. The label feeds one only if `inputs` says so."""
        if label is not None and label not in columns:
            raise unknown("column", label, columns)
        raw = [*self.text_slots[:1], *filter(None, [self.image_slot])]
        if isinstance(inputs, str) and len(raw) == 1:
            inputs = {raw[0]: inputs}
        given = inputs.values() if isinstance(inputs, Mapping) else [inputs] if inputs else []
        named = [name for name in given if isinstance(name, str)]
        offered = [name for name in columns if name != label or name in named]
        return binding.bind(self.slots, columns if set(named) - {*columns} else offered, inputs)


def _slot(word: str, fed: Sequence[str], columns: Sequence[str], inputs: Inputs) -> str | None:
    """Name the slot for raw cells: `word`, or the first input that they feed if that was used.

    There is none if several inputs are fed, and each has a column of tensors.
    """
    given = inputs if isinstance(inputs, Mapping) else {}
    if isinstance(inputs, str) or word in given or not (fed[0] in given or fed[0] in columns):
        return word
    complete = len(set(fed)) > 1 and all(name in given or name in columns for name in fed)
    return None if complete else fed[0]
