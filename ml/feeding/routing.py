"""Decide how each input of a model is fed, and from which column.

The inputs that a user names in `inputs=` are not always the graph's. A model whose card has a
tokeniser offers `text` in place of `input_ids` and `attention_mask`, and one with image
preprocessing offers `image`. A `pre` graph offers its own inputs in place of those that it feeds.
These, with the model's remaining inputs, are called the *exposed inputs*. Each takes one column.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from ndspark.ml.feeding.decoders import POSITION_IDS, DecoderInputs
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.binding import Inputs, Port
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.hub.text import TextPrep
from ndspark.spark_ext.errors import UserError, unknown

_TEXT_PAIR = "text_pair"


def pre_matches(pre: onnx.ModelProto, ports: Sequence[Port]) -> list[tuple[str, str]]:
    """Return the name of each used output of a `pre` graph, with that of the input that it feeds.

    They are matched by name. If no names match, exactly one output must fit exactly one input.
    """
    outputs = binding.model_outputs(pre)
    pairs = [(output, port) for output in outputs for port in ports]
    by_name = [(output.name, port.name) for output, port in pairs if output.name == port.name]
    if by_name:
        return by_name
    if len(pairs) > 1:
        pairs = [(output, port) for output, port in pairs if _fits(output, port)]
    if len(pairs) != 1:
        raise UserError(
            f"cannot tell how the preprocessing graph's outputs, {_list_ports(outputs)}, feed the "
            f"model's inputs, {_list_ports(ports)}. Name each output as the input that it feeds."
        )
    output, port = pairs[0]
    return [(output.name, port.name)]


def _fits(output: Port, port: Port) -> bool:
    return output.dtype == port.dtype and port.takes(output.shape or port.shape or ())


def _list_ports(ports: Sequence[Port]) -> str:
    return ", ".join(f"{port.name} ({port})" for port in ports)


@dataclass(frozen=True)
class InputRouting:
    """The exposed inputs of a model, and what lies between them and the graph's own inputs."""

    exposed_inputs: list[Port]
    """Every input that takes a column."""

    direct: list[Port]
    """The graph's inputs that take a column with no preprocessing."""

    pre_matches: list[tuple[str, str]]
    """Each used output of the `pre` graph, with the input that it feeds."""

    text: TextPrep | None
    """The tokeniser, if it is used."""

    text_inputs: tuple[str, ...]
    """The exposed inputs that go to the tokeniser: none, one, or two for a pair."""

    token_inputs: tuple[str, ...]
    """The exposed inputs that go with a text's column if it holds token ids, such as their mask."""

    image: ImagePrep | None
    """The image preprocessing, if it is used."""

    image_input: str | None
    """The exposed input that goes to the image preprocessing."""

    decoder_inputs: DecoderInputs | None
    """The inputs that are generated for a decoder."""

    @classmethod
    def of(
        cls,
        ports: Sequence[Port],
        card: Card | None,
        pre: onnx.ModelProto | None,
        columns: Sequence[str],
        inputs: Inputs,
        outputs: Sequence[Port] = (),
    ) -> "InputRouting":
        """Route a model's inputs, `ports`. `inputs` is the user's choice among the `columns`."""
        matches = pre_matches(pre, ports) if pre else []
        fed_by_pre = set(dict(matches).values())
        remaining = {port.name: port for port in ports if port.name not in fed_by_pre}
        exposed = binding.model_inputs(pre) if pre else []
        computed: set[str] = set()  # The graph's inputs that take no column of their own.

        text, text_inputs = _route_text(card, remaining, columns, inputs)
        token_inputs = _token_inputs(text, text_inputs, columns, inputs)
        if text:
            exposed += [Port(name, np.dtype(object), ("N",)) for name in text_inputs]
            exposed += [Port(name, np.dtype(np.int64), ("N", "tokens")) for name in token_inputs]
            computed.update(text.inputs)
        image, image_input = _route_image(card, remaining, columns, inputs)
        if image and image_input:
            exposed.append(Port(image_input, np.dtype(np.uint8), ("N", "height", "width", 3)))
            computed.update(image.inputs)

        already_fed = {*computed, *columns, *_named_inputs(inputs), *fed_by_pre}
        causal = bool(card and card.task and card.task.causal)
        decoder_inputs = DecoderInputs.find(ports, outputs, already_fed, causal)
        if decoder_inputs:
            computed.update(decoder_inputs.names)

        direct = [port for name, port in remaining.items() if name not in computed]
        return cls(
            exposed_inputs=exposed + direct,
            direct=direct,
            pre_matches=matches,
            text=text,
            text_inputs=text_inputs,
            token_inputs=token_inputs,
            image=image,
            image_input=image_input,
            decoder_inputs=decoder_inputs,
        )

    def bind(self, columns: Sequence[str], inputs: Inputs, label: str | None) -> dict[str, str]:
        """Return the column for each exposed input. `label` feeds one only if `inputs` names it."""
        if label is not None and label not in columns:
            raise unknown("column", label, columns)
        raw_inputs = list(self.text_inputs[:1])
        if self.image_input:
            raw_inputs.append(self.image_input)
        if isinstance(inputs, str) and len(raw_inputs) == 1:
            inputs = {raw_inputs[0]: inputs}  # A lone column is the text or the image.

        chosen = _named_columns(inputs)
        # If a chosen column does not exist, the label stays in, so that the error may suggest it.
        if label not in chosen and chosen <= set(columns):
            columns = [name for name in columns if name != label]
        return binding.bind(self.exposed_inputs, columns, inputs)

    def column_names_for_errors(self, columns: Mapping[str, str]) -> dict[str, str]:
        """Return the column that each input of the graph comes from. `bind` gives `columns`."""
        names = {port.name: columns[port.name] for port in self.direct}
        for output_name, input_name in self.pre_matches:
            names[input_name] = f"{output_name}, from the preprocessing graph"
        if self.text:
            names |= dict.fromkeys(self.text.inputs, columns[self.text_inputs[0]])
        if self.image and self.image_input:
            names |= dict.fromkeys(self.image.inputs, columns[self.image_input])
        if decoder := self.decoder_inputs:
            names |= dict.fromkeys(decoder.names, names[decoder.token_input])
        return names

    @property
    def pad_values(self) -> dict[str, int]:
        """The value that pads each input that has an entry for every token of a text."""
        if not self.text:
            return {}
        pad_values = dict(self.text.pads)
        if self.decoder_inputs and POSITION_IDS in self.decoder_inputs.names:
            pad_values[POSITION_IDS] = 0
        return pad_values

    @property
    def takes_tensors(self) -> bool:
        """Whether any input comes from a column of tensors, directly or by the `pre` graph."""
        return bool(self.direct or self.pre_matches)


def _named_inputs(inputs: Inputs) -> Collection[str]:
    """Return the inputs for which the user named a column."""
    return inputs.keys() if isinstance(inputs, Mapping) else ()


def _named_columns(inputs: Inputs) -> set[str]:
    """Return the columns that the user named. `binding.bind` refuses values of other types."""
    if isinstance(inputs, Mapping):
        return {column for column in inputs.values() if isinstance(column, str)}
    return {inputs} if inputs and isinstance(inputs, str) else set()


def _route_text(
    card: Card | None, ports: Mapping[str, Port], columns: Sequence[str], inputs: Inputs
) -> tuple[TextPrep | None, tuple[str, ...]]:
    """Return the tokeniser, fitted to these ports, and its exposed inputs, if it is to be used."""
    if not card or not card.text or "input_ids" not in ports:
        return None, ()
    pads = {name: value for name, value in card.text.pads.items() if name in ports}
    first = _name_raw_input("text", ("input_ids", *pads), columns, inputs)
    if first is None:
        return None, ()
    is_pair = _TEXT_PAIR in _named_inputs(inputs) or (not inputs and _TEXT_PAIR in columns)
    # A text is cut to the length that the export fixed, if that is below the card's limit.
    limits = [card.text.limit, *(ports["input_ids"].shape or ())[1:]]
    limit = min((one for one in limits if isinstance(one, int)), default=None)
    return replace(card.text, pads=pads, limit=limit), (first, _TEXT_PAIR) if is_pair else (first,)


def _token_inputs(
    text: TextPrep | None, text_inputs: Sequence[str], columns: Sequence[str], inputs: Inputs
) -> tuple[str, ...]:
    """Return the tokeniser's further inputs that have a column beside what may be token ids."""
    if not text or len(text_inputs) != 1:
        return ()
    (name,) = text_inputs
    chosen = inputs.get(name, name) if isinstance(inputs, Mapping) else inputs or name
    # If the table has token ids other than those chosen, its masks belong to those.
    owns_columns = chosen == "input_ids" or (chosen != "text" and "input_ids" not in columns)
    offered = {
        *(columns if owns_columns else ()),
        *(_named_inputs(inputs) if name != "text" else ()),
    }
    # A mask also says which tokens count, so it is of use to a model that takes none.
    wanted = ("attention_mask", *(set(text.inputs) & {"token_type_ids"}))
    return tuple(one for one in wanted if one in offered and one != chosen)


def _route_image(
    card: Card | None, ports: Mapping[str, Port], columns: Sequence[str], inputs: Inputs
) -> tuple[ImagePrep | None, str | None]:
    """Return the image preprocessing, fitted to these ports, and its exposed input, if used."""
    image = card.image if card else None
    if not image or image.input not in ports or np.dtype(ports[image.input].dtype).kind != "f":
        return None, None
    if image.mask not in ports:
        image = replace(image, mask=None)
    name = _name_raw_input("image", image.inputs, columns, inputs)
    return (image, name) if name else (None, None)


def _name_raw_input(
    default_name: str, graph_inputs: Sequence[str], columns: Sequence[str], inputs: Inputs
) -> str | None:
    """Name the exposed input for the texts or images from which `graph_inputs` are computed.

    It is `default_name`, unless the user or a column's name refers to the first of `graph_inputs`.
    Then it takes that name, and accepts prepared tensors too. But if there are several
    `graph_inputs` and each has a column, no preprocessing is needed, and this returns None.
    """
    named = _named_inputs(inputs)
    has_column = [name in named or name in columns for name in graph_inputs]
    if isinstance(inputs, str) or default_name in named or not has_column[0]:
        return default_name
    if len(set(graph_inputs)) > 1 and all(has_column):
        return None
    return graph_inputs[0]
