"""Let a batch of short rows pass by the merges, which would leave its rows whole anyway.

A merge is written as plain nodes, so that it can be counted, calibrated and trained through. Its
inputs and results go through Identity nodes, its *ports*, by whose names it is found again in the
finished network. Its nodes then move into a branch of an `If`.
"""

from collections.abc import Sequence

import onnx_ir as ir

from ndspark.compress.graph.editor import NetworkEditor
from ndspark.compress.techniques.merge_tokens.merging import Places
from ndspark.compress.techniques.merge_tokens.writing import SCOPE, NodeWriter
from ndspark.ml.graph.editing.ir_nodes import name_of

_PARTS = ("states", *Places._fields)


def _port(block: int, side: str, part: str) -> str:
    return f"{SCOPE}/{block}/{side}/{part}"


def through_ports(
    editor: NetworkEditor, block: int, side: str, states: str, places: Places
) -> tuple[str, Places]:
    """Pass what a merge reads or gives through the ports on one side, "in" or "out"."""
    ports = [
        editor.add_node("Identity", [name], _port(block, side, part)) if name else ""
        for part, name in zip(_PARTS, (states, *places), strict=True)
    ]
    return ports[0], Places(*ports[1:])


def add_shortcuts(blocks: Sequence[int], least: int, editor: NetworkEditor) -> None:
    """Skip the merge after each of these blocks, in a batch of at most `least` places."""
    for block in blocks:
        parts = [part for part in _PARTS if _port(block, "out", part) in editor.network.producers]
        if parts:
            _add_shortcut(editor, block, parts, least)


def _add_shortcut(editor: NetworkEditor, block: int, parts: Sequence[str], least: int) -> None:
    add = NodeWriter(editor)
    sizes = _port(block, "in", "sizes")
    length = add.size(sizes, 1)
    is_long = add("Greater", length, [least])
    whole = {part: _port(block, "in", part) for part in parts} | {"length": length}
    for part in ("owners", "origins"):
        if whole.get(part) not in editor.network.producers:  # Each token is still in its own place.
            whole[part] = add("Expand", add.count_to(length), add("Shape", sizes))
    unmerged = [
        editor.value(editor.add_node("Identity", [whole[part]], _port(block, "whole", part)))
        for part in parts
    ]
    merged = [editor.value(_port(block, "out", part)) for part in parts]

    results = [ir.Value(name=_port(block, "chosen", part)) for part in parts]
    choice = ir.node("If", [editor.value(is_long)], outputs=results, name=f"{SCOPE}/{block}/If")
    editor.model.graph.append(choice)
    for value, result in zip(merged, results, strict=True):
        value.replace_all_uses_with(result)
    for name, outputs in (("then_branch", merged), ("else_branch", unmerged)):
        branch = _move_to_branch(editor.model.graph, outputs, f"{choice.name}/{name}")
        choice.attributes[name] = ir.AttrGraph(name, branch)
    # onnxruntime logs a warning for a port that it cannot remove because a branch reads it.
    for part in _PARTS:
        if _port(block, "in", part) in editor.network.producers:
            editor.bypass(_port(block, "in", part))
    editor.model.graph.sort()


def _move_to_branch(graph: ir.Graph, outputs: Sequence[ir.Value], name: str) -> ir.Graph:
    """Take out of a graph the added nodes that only these values need, as a graph of their own."""
    moved = dict.fromkeys(node for node in graph if node.outputs[0] in outputs)
    for node in reversed(graph):
        readers = [reader for value in node.outputs for reader in value.consumers()]
        if name_of(node).startswith(f"{SCOPE}/") and readers and moved.keys() >= set(readers):
            moved[node] = None
    nodes = [node for node in graph if node in moved]
    graph.remove(nodes)
    return ir.Graph([], outputs, nodes=nodes, name=name)
