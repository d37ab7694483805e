"""Build one model from several parts and the links between them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from ndspark.ml.graph.composing import cards
from ndspark.ml.graph.composing.checking import check_outline
from ndspark.ml.graph.composing.links import PartLink, align_axes, merge_input_types
from ndspark.ml.graph.composing.naming import unique_names
from ndspark.ml.graph.composing.parts import ModelPart, invalid_model_error
from ndspark.ml.graph.model import maps
from ndspark.spark_ext.errors import UserError

Sources = Mapping[ir.Value, ir.Value]  # for each link's target, the value that takes its place


@dataclass(frozen=True)
class AssemblyOptions:
    """The keywords of `concat`, which explains them. The other functions offer only `complete`."""

    complete: bool = True
    rename_nodes: bool = True
    rename_io: bool = False
    rename_edges: bool = False


def assemble(
    parts: Sequence[ModelPart],
    links: Sequence[PartLink],
    consumed_outputs: Collection[ir.Value],
    options: AssemblyOptions,
    label: str = "the result",
) -> onnx.ModelProto:
    """Return the outline of the combined model. The parts are taken apart to make it.

    The parts' outputs become the model's, except for `consumed_outputs`.
    """
    align_axes(parts, links)
    all_values = [value for part in parts for value in part.all_values()]
    preferred_names = _numbered_names(parts, options)
    sources = _connect(links)
    nodes = [node for part in parts for node in _empty_graph(part.model.graph)]

    inputs = [value for part in parts for value in part.inputs.values() if value not in sources]
    dangling = [value for part in parts for value in part.dangling.values() if value not in sources]
    if dangling and options.complete:
        names = ", ".join(repr(value.name) for value in dangling)
        raise UserError(
            f"nothing gives a value to {names} in {label}. "
            "Declare it as an input or match it. In Python, complete=False allows a partial graph."
        )
    outputs = [value for part in parts for value in part.outputs.values()]
    outputs = [value for value in outputs if value not in consumed_outputs]
    for index, value in enumerate(outputs):
        if _is_replaced(value, sources):  # The part gave one of its inputs as an output.
            nodes.append(_identity_in_place_of(value, sources[value]))
            outputs[index] = nodes[-1].outputs[0]
            preferred_names[outputs[index]] = preferred_names.get(value, str(value.name))

    # Where two values want one name, the earlier in this list gets it.
    feeding = set(sources.values())
    by_priority = [
        *dangling,
        *inputs,
        *(value for value in outputs if value not in feeding),
        *(value for value in outputs if value in feeding),
        *(value for value in all_values if not _is_replaced(value, sources)),
    ]
    _rename_values(by_priority, preferred_names)

    edges = [value for part in parts for value in part.edges.values() if value not in sources]
    graph = ir.Graph(
        inputs,
        outputs,
        nodes=nodes,
        initializers=[value for value in edges if value.const_value is not None],
        opset_imports=dict(parts[0].model.opset_imports),
        name="+".join(dict.fromkeys(part.model.graph.name or "graph" for part in parts)),
    )
    _name_nodes(graph, options)
    _sort_nodes(graph, label)
    outline = _serialise(_build_model(parts, graph, sources), label)
    if options.complete:
        check_outline(outline, label)
    return outline


def _numbered_names(parts: Sequence[ModelPart], options: AssemblyOptions) -> dict[ir.Value, str]:
    """Return the names that `rename_io` and `rename_edges` ask for, with each part's number."""
    names = {}
    for number, part in enumerate(parts, 1):
        for name, value in part.edges.items():
            is_input_or_output = name in part.inputs or name in part.outputs
            is_renamed = options.rename_io if is_input_or_output else options.rename_edges
            if is_renamed and name not in part.dangling:
                names[value] = f"{name}_{number}"
    return names


def _connect(links: Sequence[PartLink]) -> Sources:
    """Make the readers of each link's target read its source."""
    sources: dict[ir.Value, ir.Value] = {}
    for link in links:
        first_source = sources.setdefault(link.target, link.source)
        if first_source is not link.source:
            raise UserError(
                f"{link.target.name!r} of {link.target_part.label} is matched twice, with "
                f"{first_source.name!r} and {link.source.name!r}. Keep one."
            )
    for link in links:
        source = sources.get(link.source, link.source)  # A source may itself have been replaced.
        sources[link.target] = source
        is_input = source.producer() is None and source.const_value is None
        if is_input:
            merge_input_types(source, link.target)
        for node, slot in link.target.uses():
            node.replace_input_with(slot, source)
    return sources


def _is_replaced(value: ir.Value, sources: Sources) -> bool:
    """Say whether a value is gone from the result. A target that a node computes still exists."""
    return value in sources and value.producer() is None


def _empty_graph(graph: ir.Graph) -> list[ir.Node]:
    """Detach a graph's nodes and values, which can belong to only one graph. Return the nodes."""
    nodes = list(graph)
    graph.remove(nodes)
    graph.inputs.clear()
    graph.outputs.clear()
    graph.initializers.clear()
    return nodes


def _identity_in_place_of(value: ir.Value, source: ir.Value) -> ir.Node:
    """Return a node that copies `source` to a new value that is declared just as `value` is."""
    output = ir.Value(name=value.name, type=value.type, shape=value.shape)
    output.metadata_props.update(value.metadata_props)
    return ir.Node("", "Identity", [source], outputs=[output])


def _rename_values(values: Sequence[ir.Value], preferred_names: Mapping[ir.Value, str]) -> None:
    names = unique_names({value: preferred_names.get(value, str(value.name)) for value in values})
    ir.convenience.rename_values(list(names), list(names.values()))


def _name_nodes(graph: ir.Graph, options: AssemblyOptions) -> None:
    """Make the nodes' names unique or, if they must stay, check that they are."""
    if options.rename_nodes:
        names = unique_names({node: node.name for node in graph.all_nodes() if node.name})
        for node, name in names.items():
            node.name = name
    elif options.complete:
        seen = set()
        for node in graph:
            if node.name and node.name in seen:
                raise UserError(
                    f"two nodes are named {node.name!r}, which onnxruntime refuses. "
                    "Leave rename_nodes on."
                )
            seen.add(node.name)


def _sort_nodes(graph: ir.Graph, label: str) -> None:
    try:
        graph.sort()
    except ValueError:
        raise UserError(
            f"the nodes of {label} feed each other in a cycle. Rename an edge."
        ) from None


def _build_model(parts: Sequence[ModelPart], graph: ir.Graph, sources: Sources) -> ir.Model:
    """Return a model with all the parts' functions and metadata, of which later parts' win."""
    functions = {}
    metadata: dict[str, str] = {}
    for part in parts:
        functions.update(part.model.functions)
        metadata.update(part.model.metadata_props)
        graph.metadata_props.update(part.model.graph.metadata_props)
    card = cards.merged(parts, graph, sources)
    if card is None:
        metadata.pop(cards.KEY, None)
    else:
        metadata[cards.KEY] = card
    doc_strings = [part.model.doc_string for part in parts if part.model.doc_string]
    return ir.Model(
        graph,
        ir_version=parts[0].model.ir_version,
        producer_name="ndspark",
        functions=list(functions.values()),
        doc_string="\n".join(dict.fromkeys(doc_strings)),
        metadata_props=metadata,
    )


def _serialise(model: ir.Model, label: str) -> onnx.ModelProto:
    try:
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise invalid_model_error(label, error) from None
    maps.restore(proto)
    return proto
