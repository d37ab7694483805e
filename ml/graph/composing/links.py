"""Decide which value of one part feeds which of another, and make their shapes agree.

A *part* is one of the models that are composed, and a parent part feeds a child. A *match* is the
user's list of `(parent output, child input)` names. A *wiring* is a list of links: one complete way
to connect the parts.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ndspark.ml.graph.composing.naming import unique_names
from ndspark.ml.graph.composing.parts import ModelPart
from ndspark.ml.graph.model import maps
from ndspark.ml.graph.model.binding import Dim, Port, dtype_text, shape_text
from ndspark.spark_ext.errors import UserError

Match = Iterable[tuple[str, str]] | Mapping[str, str]


class PartLink(NamedTuple):
    """A connection between two parts: whatever reads `target` will read `source` instead."""

    source_part: ModelPart
    source: ir.Value
    target_part: ModelPart
    target: ir.Value

    def fits(self) -> bool:
        """Say whether the two values agree in all that is known of their types and shapes."""
        source, target = self.source, self.target
        # A map has no type in onnx-ir (see `maps`), so it fits only another value with none.
        if maps.is_hidden(source) or maps.is_hidden(target):
            return source.type is None and target.type is None
        if source.type is not None and target.type is not None and source.type != target.type:
            return False
        source_dims = _dims(source)
        target_port = Port(name="", dtype=None, shape=_dims(target))
        return source_dims is None or target_port.takes(source_dims)

    def check(self) -> None:
        """Raise a `UserError` unless the link fits."""
        if not self.fits():
            raise UserError(
                f"cannot connect {_describe(self.source)} of {self.source_part.label} to "
                f"{_describe(self.target)} of {self.target_part.label}. "
                "Put a graph between them that casts or reshapes."
            )


def name_pairs(match: Match | None) -> list[tuple[str, str]]:
    """Check a match as the user gave it, and return it as a list of pairs."""
    pairs = list(match.items() if isinstance(match, Mapping) else match or ())
    for pair in pairs:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not is_pair or not all(isinstance(name, str) for name in pair):
            raise UserError(f"a match is {match!r}, expected [(output, input), ...].")
    return [(left, right) for left, right in pairs]


def links_by_name(parent: ModelPart, child: ModelPart, match: Match | None) -> list[PartLink]:
    """Return a link for each `(parent output, child input)` pair of a match."""
    return [
        PartLink(parent, parent.output(output_name), child, child.input(input_name))
        for output_name, input_name in name_pairs(match)
    ]


def possible_wirings(
    parent: ModelPart, child: ModelPart, match: Match | None
) -> list[list[PartLink]]:
    """Return each way to link two parts: that of `match`, or else every single pair that fits."""
    if match is not None:
        links = links_by_name(parent, child, match)
        if not links:
            raise UserError("a match is empty. To put graphs side by side, use concat.")
        return [links]
    pairs = [(output, name) for output in parent.outputs for name in child.required_inputs()]
    links = links_by_name(parent, child, pairs)
    if len(links) == 1:
        links[0].check()  # With one candidate, the error can say exactly what is wrong.
    return [[link] for link in links if link.fits()]


def only_wiring(
    wirings: Sequence[list[PartLink]],
    parents: Sequence[ModelPart],
    child: ModelPart,
    keywords: Sequence[str] = ("io_match",),
) -> list[PartLink]:
    """Return the wiring if there is exactly one, and otherwise raise an error with the choices.

    `keywords` names, for each parent, the argument with which the user can give its match.
    """
    if len(wirings) == 1:
        return wirings[0]
    offers = [
        f"{parent.label} gives {', '.join(map(_describe, parent.outputs.values()))}"
        for parent in parents
    ]
    needs = ", ".join(_describe(child.inputs[name]) for name in child.required_inputs())
    problem = f"{'; '.join(offers)}; {child.label} takes {needs or 'nothing'}."
    if not wirings:
        raise UserError(
            f"no output fits an input: {problem} Put a graph between them that casts or reshapes."
        )
    example = _example_arguments(wirings[0], parents, keywords)
    raise UserError(f"more than one match is possible: {problem} Name the pairs, as in {example}.")


def _example_arguments(
    wiring: Sequence[PartLink], parents: Sequence[ModelPart], keywords: Sequence[str]
) -> str:
    """Return the arguments with which a user would ask for this wiring."""
    arguments = []
    for parent, keyword in zip(parents, keywords, strict=True):
        links = [link for link in wiring if link.source_part is parent]
        arguments.append(f"{keyword}={[(link.source.name, link.target.name) for link in links]}")
    text = ", ".join(arguments)
    if "io_match" in keywords:  # That is `merge`'s keyword, and only `merge` has a command.
        text += f" or --match {wiring[0].source.name}={wiring[0].target.name}"
    return text


def align_axes(parts: Sequence[ModelPart], links: Sequence[PartLink]) -> None:
    """Check the links, then give two parts' axes one name exactly if a link makes them equal.

    onnxruntime takes axes of one name to be of one size, and reuses buffers on that ground.
    """
    for link in links:
        link.check()
        _spread_fixed_batch_size(link)
    names_in_use: set[str] = set()
    for index, part in enumerate(parts):
        old_names = _axis_names(part)
        new_names = unique_names({name: name for name in old_names}, names_in_use)
        for link in reversed(links):  # Where two links disagree, the first is applied last.
            if link.target_part is part and link.source_part in parts[:index]:
                new_names.update(_linked_axis_names(link))
        if new_names != {name: name for name in old_names}:
            _replace_axes(part, new_names)
        names_in_use.update(new_names.values())


def _spread_fixed_batch_size(link: PartLink) -> None:
    """If a link's target has a fixed batch size, give that to the whole part that feeds it."""
    source_dims, target_dims = _dims(link.source), _dims(link.target)
    if not source_dims or not target_dims:
        return
    if isinstance(source_dims[0], str) and isinstance(target_dims[0], int):
        _replace_axes(link.source_part, {source_dims[0]: target_dims[0]})


def _axis_names(part: ModelPart) -> list[str]:
    dims = (dim for value in part.all_values() for dim in _dims(value) or ())
    return list(dict.fromkeys(dim for dim in dims if isinstance(dim, str)))


def _linked_axis_names(link: PartLink) -> dict[str, str]:
    """Map each named axis of a link's target to the name of the source's axis that feeds it."""
    pairs = zip(_dims(link.target) or (), _dims(link.source) or (), strict=False)
    return {
        target_dim: source_dim
        for target_dim, source_dim in pairs
        if isinstance(target_dim, str) and isinstance(source_dim, str)
    }


def _replace_axes(part: ModelPart, replacements: Mapping[str, int | str]) -> None:
    """Give the named axes of all of a part's values another name, or a fixed size."""
    for value in part.all_values():
        if value.shape is not None:
            dims = [dim if isinstance(dim, int) else dim.value for dim in value.shape]
            value.shape = ir.Shape(
                [replacements.get(dim, dim) if isinstance(dim, str) else dim for dim in dims]
            )


def merge_input_types(shared: ir.Value, replaced: ir.Value) -> None:
    """Give an input that two parts share whatever either part knows of its type and shape."""
    shared.type = shared.type or replaced.type
    shared_dims, replaced_dims = _dims(shared), _dims(replaced)
    if shared_dims is None:
        shared.shape = replaced.shape
    elif replaced_dims is not None:
        # A fixed size says more than a name, and a name more than nothing.
        dims = [
            other if isinstance(other, int) or dim is None else dim
            for dim, other in zip(shared_dims, replaced_dims, strict=True)
        ]
        shared.shape = ir.Shape(dims)


def _dims(value: ir.Value) -> tuple[Dim, ...] | None:
    """Return a value's shape as a `Port` would have it, where a size of 0 counts as unknown."""
    if value.shape is None:
        return None
    dims = (dim if isinstance(dim, int) else dim.value for dim in value.shape)
    return tuple(dim or None for dim in dims)


def _describe(value: ir.Value) -> str:
    if isinstance(value.type, ir.TensorType):
        type_text = f"{dtype_text(value.type.dtype.numpy())} {shape_text(_dims(value))}"
    elif value.type is not None:
        type_text = str(value.type)
    else:
        type_text = "maps" if maps.is_hidden(value) else "no type"
    return f"{value.name!r} ({type_text})"
