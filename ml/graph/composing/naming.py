"""Make names unique, and rename a model's values and nodes."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import onnx

from ndspark.ml.graph.composing import cards
from ndspark.ml.graph.editing.renaming import rename_values, value_names
from ndspark.ml.graph.editing.traversal import model_nodes, nested_graphs, operator_nodes
from ndspark.ml.graph.model.loading import ModelSource, load_outline
from ndspark.ml.graph.model.opsets import reconcile
from ndspark.ml.graph.model.weights import Weights
from ndspark.spark_ext.errors import UserError, unknown

Key = TypeVar("Key", bound=Hashable)
FunctionKey = tuple[str, str, str]  # a local function's domain, name and overload


def unique_names(preferred: Mapping[Key, str], in_use: Iterable[str] = ()) -> dict[Key, str]:
    """Give each key its preferred name, unless that is in use or an earlier key got it.

    Such a key gets the name with a number added, chosen so that it is no other key's preference.
    """
    assigned = set(in_use)
    reserved = assigned | set(preferred.values())
    last_numbers: Counter[str] = Counter()
    names = {}
    for key, stem in preferred.items():
        name = stem
        if stem in assigned:
            while name in reserved:
                last_numbers[stem] += 1
                name = f"{stem}_{last_numbers[stem]}"
        assigned.add(name)
        reserved.add(name)
        names[key] = name
    return names


def separate_functions(models: Sequence[onnx.ModelProto]) -> None:
    """Rename local functions in place, so that once merged, each node still calls what it did.

    A model's functions are renamed if one of them has the name of a different function in an
    earlier model, or of an operator in any model.
    """
    operators = {(node.domain, node.op_type) for model in models for node in operator_nodes(model)}
    earlier: dict[FunctionKey, onnx.FunctionProto] = {}
    for model in models:
        clashes = any(
            earlier.get(key, function) != function or (function.domain, function.name) in operators
            for key, function in _functions_by_key(model).items()
        )
        if clashes:
            names_in_use = [name for _, name, _ in earlier] + [name for _, name in operators]
            _rename_functions(model, names_in_use)
        earlier.update(_functions_by_key(model))


def _functions_by_key(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {
        (function.domain, function.name, function.overload): function
        for function in model.functions
    }


def _rename_functions(model: onnx.ModelProto, names_in_use: Iterable[str]) -> None:
    old_names = {(function.domain, function.name): function.name for function in model.functions}
    new_names = unique_names(old_names, names_in_use)
    for function in model.functions:
        function.name = new_names[function.domain, function.name]
    for node in model_nodes(model):
        node.op_type = new_names.get((node.domain, node.op_type), node.op_type)


def rename(
    model: ModelSource | onnx.GraphProto, names: Mapping[str, str] | None = None
) -> onnx.ModelProto:
    """Return a copy with values and nodes renamed as `{old: new}`, inside subgraphs too.

    Without `names`, inner values and nodes get short names. Inputs and outputs keep theirs.
    """
    weights = Weights()
    result = load_outline(model, weights)
    graphs = [result.graph, *nested_graphs(result.graph)]
    nodes = [node for graph in graphs for node in graph.node]
    if names is None:
        names = _short_value_names(graphs)
        _number_nodes(nodes)
    else:
        names = dict(names)
        _check_new_names(names, graphs, nodes)
        for node in nodes:
            if node.name:
                node.name = names.get(node.name, node.name)
    cards.rename(result, names)
    rename_values(graphs, names)
    if not result.opset_import:
        result = reconcile({"the model": result})["the model"]
    return weights.fill(result)


def _short_value_names(graphs: Sequence[onnx.GraphProto]) -> dict[str, str]:
    """Name each inner value after what makes it: `conv_1`, `relu_1`, `weight_1`."""
    stems = {}
    for graph in graphs:
        stems.update({value.name: "input" for value in graph.input})
        stems.update({tensor.name: "weight" for tensor in graph.initializer})
        stems.update({name: node.op_type.lower() for node in graph.node for name in node.output})
    main = graphs[0]
    initialisers = {tensor.name for tensor in main.initializer}
    unchanged = {value.name for value in main.input if value.name not in initialisers}
    unchanged.update(value.name for value in main.output)
    unchanged.add("")  # This marks an optional value that is left out.
    inner = {name: stem for name, stem in stems.items() if name not in unchanged}
    # The bare stems count as in use, so that even the first of each kind gets a number.
    return unique_names(inner, unchanged | set(inner.values()))


def _number_nodes(nodes: Sequence[onnx.NodeProto]) -> None:
    """Name each node after its operator: `Conv_1`, `Conv_2`."""
    op_types = {index: node.op_type for index, node in enumerate(nodes)}
    for index, name in unique_names(op_types, op_types.values()).items():
        nodes[index].name = name


def _check_new_names(
    names: Mapping[str, str], graphs: Sequence[onnx.GraphProto], nodes: Sequence[onnx.NodeProto]
) -> None:
    """Refuse unknown old names, empty new ones, and two values or two nodes getting one name."""
    values = value_names(graphs)
    node_names = [node.name for node in nodes]
    known = dict.fromkeys(name for name in values + node_names if name)
    for old, new in names.items():
        if old not in known:
            raise unknown("value or node", old, known)
        if not new or not isinstance(new, str):
            raise UserError(f"the new name for {old!r} is {new!r}, expected some text.")
    for namespace in (values, node_names):
        old_by_new: dict[str, str] = {}
        for old in namespace:
            new = names.get(old, old)
            other = old_by_new.setdefault(new, old)
            if other != old:
                raise UserError(
                    f"{other!r} and {old!r} would both be named {new!r}. Choose another name."
                )
