"""Make names unique, and rename a model's values and nodes."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import onnx

from ndspark.ml.graph.composing import cards
from ndspark.ml.graph.editing.traversal import model_nodes, nested_graphs
from ndspark.ml.graph.model.loading import ModelSource, load_outline
from ndspark.ml.graph.model.opsets import reconcile
from ndspark.ml.graph.model.weights import Weights
from ndspark.spark_ext.errors import UserError, unknown

Key = TypeVar("Key", bound=Hashable)


def unique(wishes: Mapping[Key, str], taken: Iterable[str] = ()) -> dict[Key, str]:
    """Grant each name to the first that wishes for it. The others get a number that none wants."""
    granted = set(taken)
    reserved = granted | set(wishes.values())
    counts: Counter[str] = Counter()
    names = {}
    for key, wish in wishes.items():
        name = wish
        if wish in granted:
            while name in reserved:
                counts[wish] += 1
                name = f"{wish}_{counts[wish]}"
        granted.add(name)
        reserved.add(name)
        names[key] = name
    return names


def separate_functions(models: Sequence[onnx.ModelProto]) -> None:
    """Rename local functions, so that no model calls another's unless the two are the same."""
    calls = [model_nodes(model) for model in models]
    operators: set[tuple[str, str]] = set()
    for model, nodes in zip(models, calls, strict=True):
        local = {(function.domain, function.name) for function in model.functions}
        operators |= {(node.domain, node.op_type) for node in nodes} - local
    seen: dict[tuple[str, str, str], onnx.FunctionProto] = {}
    for model, nodes in zip(models, calls, strict=True):
        own = {(f.domain, f.name, f.overload): f for f in model.functions}
        if any(seen.get(key, f) != f or key[:2] in operators for key, f in own.items()):
            taken = [key[1] for key in (*seen, *operators)]
            names = unique({key[:2]: key[1] for key in own}, taken)
            for function in model.functions:
                function.name = names[function.domain, function.name]
            for node in nodes:
                node.op_type = names.get((node.domain, node.op_type), node.op_type)
        seen.update({(f.domain, f.name, f.overload): f for f in model.functions})


def _short_names(graphs: Sequence[onnx.GraphProto]) -> dict[str, str]:
    """Name each inner value after what makes it: `conv_1`, `relu_1`, `weight_1`."""
    main = graphs[0]
    kinds = {}
    for graph in graphs:
        kinds.update({value.name: "input" for value in graph.input})
        kinds.update({tensor.name: "weight" for tensor in graph.initializer})
        kinds.update({name: node.op_type.lower() for node in graph.node for name in node.output})
    weights = {tensor.name for tensor in main.initializer}
    public = {value.name for value in main.input} - weights | {v.name for v in main.output} | {""}
    inner = {name: kind for name, kind in kinds.items() if name not in public}
    return unique(inner, public | set(inner.values()))


def _check(names: Mapping[str, str], values: Sequence[str], nodes: Sequence[str]) -> None:
    known = dict.fromkeys(filter(None, (*values, *nodes)))
    for old, new in names.items():
        if old not in known:
            raise unknown("value or node", old, known)
        if not new or not isinstance(new, str):
            raise UserError(f"the new name for {old!r} is {new!r}, expected some text.")
    for group in (values, nodes):
        owners: dict[str, str] = {}
        for old in group:
            new = names.get(old, old)
            if owners.setdefault(new, old) != old:
                raise UserError(
                    f"{owners[new]!r} and {old!r} would both be named {new!r}. Choose another name."
                )


def rename(
    model: ModelSource | onnx.GraphProto, names: Mapping[str, str] | None = None
) -> onnx.ModelProto:
    """Return a copy with values and nodes renamed as `{old: new}`, inside subgraphs too.

    Without `names`, inner values and nodes get short names. Inputs and outputs keep theirs.
    """
    held = Weights()
    result = load_outline(model, held)
    graphs = [result.graph, *nested_graphs(result.graph)]
    nodes = [node for graph in graphs for node in graph.node]
    named: list[Any] = [
        item for g in graphs for item in (*g.input, *g.output, *g.value_info, *g.initializer)
    ]
    named += [sparse.values for graph in graphs for sparse in graph.sparse_initializer]
    if names is None:
        names = _short_names(graphs)
        kinds = {index: node.op_type for index, node in enumerate(nodes)}
        for index, name in unique(kinds, kinds.values()).items():
            nodes[index].name = name
    else:
        names = dict(names)
        edges = [name for node in nodes for name in (*node.input, *node.output)]
        _check(names, [*(item.name for item in named), *edges], [node.name for node in nodes])
        named += [node for node in nodes if node.name]
    cards.rename(result, names)
    for item in named:
        item.name = names.get(item.name, item.name)
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for note in (note for graph in graphs for note in graph.quantization_annotation):
        note.tensor_name = names.get(note.tensor_name, note.tensor_name)
        for entry in note.quant_parameter_tensor_names:
            entry.value = names.get(entry.value, entry.value)
    if not result.opset_import:
        result = reconcile({"the model": result})["the model"]
    return held.fill(result)
