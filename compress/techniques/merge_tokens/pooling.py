"""Tell the outputs that are pooled, or read from one token, from those with a value for each."""

import math
from collections.abc import Collection

import onnx_ir as ir

from ndspark.compress.graph.structure.operators import POOLS, REDUCTIONS, layer_weight
from ndspark.compress.graph.structure.shapes import ProbedShapes
from ndspark.compress.techniques.merge_tokens.following import Obstacle, value_slots
from ndspark.ml.graph.editing.ir_nodes import qualified_op

_SELECTIONS = {"Gather", "GatherElements", "GatherND", "Slice"}
_POOLING = POOLS | REDUCTIONS | _SELECTIONS | {"Attention", "Einsum", "MatMul", "GRU", "LSTM"}
_MOST_SPECIAL_TOKENS = 8  # An axis still counts tokens without its class token and registers.


def check_pooled(
    graph: ir.Graph,
    tokens: Collection[ir.Value],
    exits: Collection[ir.Node],
    lengths: tuple[int, ...],
    shapes: ProbedShapes,
) -> None:
    """Raise an `Obstacle` if an output has something for each token.

    `tokens` are a stack's tensors, and `lengths` has the number of tokens in each probe.
    """
    per_token = set(tokens)
    for node in graph:
        reads = (node.inputs[slot] for slot in value_slots(node))
        sources = [value for value in reads if value and value in per_token]
        is_outside = node in exits or not any(value in tokens for value in sources)
        if sources and is_outside and not _pools(node, sources[-1], lengths, shapes):
            per_token.update(node.outputs)
    for output in graph.outputs:
        if output in per_token:
            raise Obstacle(
                f"its output {output.name!r} has values for each token, "
                "and merging needs outputs that are pooled or read from one token"
            )


def _pools(node: ir.Node, source: ir.Value, lengths: tuple[int, ...], shapes: ProbedShapes) -> bool:
    """Say whether a node does away with the tokens of an input, where they may lie on a grid."""
    if qualified_op(node) not in _POOLING or layer_weight(node) or not shapes.are_known_for(node):
        return False
    result = node.outputs[0]
    if token_axes := _count_token_axes(source, lengths, shapes):
        return _count_token_axes(result, lengths, shapes) < token_axes
    return math.prod(shapes.of(result)) * min(lengths) <= 2 * math.prod(shapes.of(source))


def _count_token_axes(value: ir.Value, lengths: tuple[int, ...], shapes: ProbedShapes) -> int:
    count = 0
    for axis in range(shapes.rank(value)):
        pairs = zip(lengths, shapes.lengths(value, axis), strict=True)
        missing, *other = {length - size for length, size in pairs}
        if not other and 0 <= missing <= min(_MOST_SPECIAL_TOKENS, min(lengths) // 2):
            count += 1
    return count
