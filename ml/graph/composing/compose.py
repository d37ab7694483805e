"""Join ONNX graphs. An edge is drawn only where it is asked for, never by equal names alone.

Each function takes models, bare graphs or paths, changes none of them, and returns a new model.
"""

from collections.abc import Iterable, Mapping, Sequence

import onnx
import onnx_ir as ir

from ndspark.ml.graph.composing.assemble import AssemblyOptions, assemble
from ndspark.ml.graph.composing.links import (
    Match,
    PartLink,
    links_by_name,
    name_pairs,
    only_wiring,
    possible_wirings,
)
from ndspark.ml.graph.composing.parts import ModelPart, Source, load_parts
from ndspark.ml.graph.model.weights import Weights
from ndspark.spark_ext.errors import unknown


def merge(
    parent: Source,
    child: Source,
    io_match: Match | None = None,
    *,
    keep_outputs: Iterable[str] = (),
    complete: bool = True,
) -> onnx.ModelProto:
    """Feed outputs of `parent` to inputs of `child`.

    `io_match` lists `(parent output, child input)` pairs, and may be left out when only one pair
    fits. A matched output is no longer an output, unless `keep_outputs` names it.
    `complete=False` allows a partial result, and leaves out the check that it is a valid model.
    """
    weights = Weights()
    sources = {"the parent": parent, "the child": child}
    return weights.fill(merge_outline(sources, io_match, keep_outputs, weights, complete))


def merge_outline(
    sources: Mapping[str, Source],
    match: Match | None,
    keep_outputs: Iterable[str],
    weights: Weights,
    complete: bool = True,
) -> onnx.ModelProto:
    """Merge a parent and a child, given by their labels, and leave large tensors in `weights`."""
    parent, child = load_parts(sources, weights)
    links = only_wiring(possible_wirings(parent, child, match), [parent], child)
    consumed = _consumed_outputs([parent], links, keep_outputs)
    return assemble([parent, child], links, consumed, AssemblyOptions(complete))


def check_usable(source: Source, label: str) -> None:
    """Refuse a model that could not be merged. Unlike `check`, allow what onnxruntime allows."""
    assemble(load_parts({label: source}, Weights()), [], (), AssemblyOptions(), label)


def split(
    parent: Source,
    child1: Source,
    child2: Source,
    match1: Match | None = None,
    match2: Match | None = None,
    *,
    keep_outputs: Iterable[str] = (),
    complete: bool = True,
) -> onnx.ModelProto:
    """Feed two children from one parent. The matches and the options are as in `merge`."""
    weights = Weights()
    sources = {"the parent": parent, "the first child": child1, "the second child": child2}
    parts = load_parts(sources, weights)
    parent_part, first, second = parts
    links = []
    for child, match, keyword in ((first, match1, "match1"), (second, match2, "match2")):
        wirings = possible_wirings(parent_part, child, match)
        links += only_wiring(wirings, [parent_part], child, [keyword])
    consumed = _consumed_outputs([parent_part], links, keep_outputs)
    return weights.fill(assemble(parts, links, consumed, AssemblyOptions(complete)))


def join(
    parent1: Source,
    parent2: Source,
    child: Source,
    match1: Match | None = None,
    match2: Match | None = None,
    *,
    share_inputs: Iterable[str | tuple[str, str]] = (),
    keep_outputs: Iterable[str] = (),
    complete: bool = True,
) -> onnx.ModelProto:
    """Feed one child from two parents. The matches and the options are as in `merge`.

    `share_inputs` lists the inputs that both parents read: a name that both have, or a pair of
    the first's name and the second's.
    """
    weights = Weights()
    sources = {"the first parent": parent1, "the second parent": parent2, "the child": child}
    parts = load_parts(sources, weights)
    first, second, child_part = parts
    first_wirings = possible_wirings(first, child_part, match1)
    second_wirings = possible_wirings(second, child_part, match2)
    wirings = [one + other for one in first_wirings for other in second_wirings]
    if len(wirings) > 1:  # Leave out those in which both parents would feed the same input.
        wirings = [links for links in wirings if len({link.target for link in links}) == len(links)]
    links = only_wiring(wirings, [first, second], child_part, ["match1", "match2"])
    consumed = _consumed_outputs([first, second], links, keep_outputs)
    links = _shared_input_links(first, second, share_inputs) + links
    return weights.fill(assemble(parts, links, consumed, AssemblyOptions(complete)))


def _shared_input_links(
    first: ModelPart, second: ModelPart, shared: Iterable[str | tuple[str, str]]
) -> list[PartLink]:
    if isinstance(shared, str):
        shared = [shared]
    elif isinstance(shared, Mapping):
        shared = shared.items()
    match = [(entry, entry) if isinstance(entry, str) else entry for entry in shared]
    return [
        PartLink(first, first.input(first_name), second, second.input(second_name))
        for first_name, second_name in name_pairs(match)
    ]


def concat(
    first: Source,
    second: Source,
    *,
    complete: bool = False,
    io_match: Match | None = None,
    edge_match: Match | None = None,
    rename_nodes: bool = True,
    rename_io: bool = False,
    rename_edges: bool = False,
    keep_outputs: Iterable[str] = (),
) -> onnx.ModelProto:
    """Put two graphs, which may be partial, into one. With no match they lie side by side.

    `edge_match` pairs any edge of the first with the edge of the second whose readers it takes
    over. A name that one graph reads but never defines connects to that name in the other.
    `complete` checks that the result is a whole, valid model. `rename_nodes=False` leaves equal
    node names as they are. `rename_io` and `rename_edges` end every such name in `_1` or `_2`.
    """
    weights = Weights()
    sources = {"the first graph": first, "the second graph": second}
    parts = load_parts(sources, weights, infer_edges=edge_match is not None)
    first_part, second_part = parts
    links = links_by_name(first_part, second_part, io_match)
    consumed = _consumed_outputs([first_part], links, keep_outputs)
    for first_name, second_name in name_pairs(edge_match):
        source, target = first_part.edge(first_name), second_part.edge(second_name)
        links.append(PartLink(first_part, source, second_part, target))
    links += _dangling_links(first_part, second_part, matched={link.target for link in links})
    options = AssemblyOptions(complete, rename_nodes, rename_io, rename_edges)
    return weights.fill(assemble(parts, links, consumed, options))


def _dangling_links(first: ModelPart, second: ModelPart, matched: set[ir.Value]) -> list[PartLink]:
    """Link each name that one part reads but does not define to that name in the other part.

    `matched` holds the values of the second part that the user has already linked.
    """
    links = []
    for name, value in second.dangling.items():
        if name in first.edges and value not in matched:
            links.append(PartLink(first, first.edges[name], second, value))
    for name, value in first.dangling.items():
        is_defined = name in second.edges and name not in second.dangling
        if is_defined and second.edges[name] not in matched:
            links.append(PartLink(second, second.edges[name], first, value))
    return links


def _consumed_outputs(
    parents: Sequence[ModelPart], links: Sequence[PartLink], keep_outputs: Iterable[str]
) -> set[ir.Value]:
    """Return the outputs that stop being outputs: those that feed a child and are not kept."""
    output_names = dict.fromkeys(name for parent in parents for name in parent.outputs)
    kept = [keep_outputs] if isinstance(keep_outputs, str) else list(keep_outputs)
    for name in kept:
        if name not in output_names:
            raise unknown("output to keep", name, output_names)
    return {link.source for link in links if link.source.name not in kept}
