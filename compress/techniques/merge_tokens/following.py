"""Follow tokens through one node: say on which axes of its result they lie.

A node passes if it would treat any number of tokens, in any order, as it treats the original ones.
"""

import math
import string
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.structure import operators
from ndspark.compress.graph.structure.shapes import ProbedShapes
from ndspark.compress.techniques.merge_tokens.attention import FUSED_FORMS, ROTARY, fused_obstacle
from ndspark.ml.graph.editing.ir_nodes import attribute, describe_node, is_used, qualified_op

WINDOWS = "its tokens attend within windows, or are put back on a grid between blocks"

SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
_POINTWISE = operators.ELEMENTWISE | {
    "CastLike",
    "DequantizeLinear",
    "QuantizeLinear",
    *(f"com.microsoft.{name}" for name in SKIP_NORMS),
}
_MASKING = ("Add", "Sub", "Sum", "Where")


class Obstacle(Exception):
    """Tokens cannot be merged here. The message is the reason, for the report."""


class Tokens(NamedTuple):
    """Where the tokens lie in a tensor. Attention's scores have them on two axes."""

    # For each such axis, the size in each probe of what a reshape has joined in after the tokens.
    axes: Mapping[int, tuple[int, ...]]
    role: Literal["states", "scores", "weights"] = "states"  # Scores are weights after the Softmax.
    masks: tuple[int, ...] = ()  # the slots of the node's inputs that mask or bias the scores


def value_slots(node: ir.Node) -> range:
    """Return the slots of the inputs whose values a node reads, and not just the shape or type."""
    return range({"Shape": 0, "CastLike": 1}.get(qualified_op(node), len(node.inputs)))


def follow(
    node: ir.Node, inputs: Mapping[int, Tokens], lengths: tuple[int, ...], shapes: ProbedShapes
) -> Tokens:
    """Return where a node's results have the tokens of these inputs, or raise an `Obstacle`.

    `inputs` are by slot, and `lengths` has the number of tokens in each probe.
    """
    op = qualified_op(node)
    if op.endswith("RotaryEmbedding"):
        raise Obstacle(ROTARY)
    if not shapes.are_known_for(node):
        raise _needs_places(node)
    if op in FUSED_FORMS:
        return _through_fused_attention(node, inputs, shapes)
    if op in ("MatMul", "Gemm", "Einsum", "com.microsoft.MatMulNBits"):
        return _through_product(node, inputs, shapes)
    if op in _POINTWISE:
        return _through_pointwise(node, inputs, shapes)
    if op == "Concat" and len(inputs) == len(node.inputs):
        _check_untouched(node, inputs[0], [attribute(node, "axis")], shapes)
        return inputs[0]._replace(masks=())
    if set(inputs) != {0} or (op != "Split" and any(map(is_used, node.outputs[1:]))):
        raise _needs_places(node)
    tokens = inputs[0]._replace(masks=())
    if op in operators.RESHAPES:
        return _through_reshape(node, tokens, lengths, shapes)
    if op == "Transpose":
        order = operators.permutation(node, shapes.rank(node.inputs[0]))
        return tokens._replace(axes={order.index(axis): one for axis, one in tokens.axes.items()})
    last_axis = shapes.rank(node.inputs[0]) - 1
    touched = _touched_axes(node, shapes)
    if op == "Softmax" and tokens.role == "scores" and touched == [last_axis]:
        return tokens._replace(role="weights")
    _check_untouched(node, tokens, touched, shapes)
    if op in operators.NORMS:
        return _through_pointwise(node, inputs, shapes)
    # A reduction or a Gather may change the number of axes, which moves those behind it.
    change = shapes.rank(node.outputs[0]) - last_axis - 1
    moved = {
        axis
        + change * sum(other % (last_axis + 1) < axis for other in touched) // len(touched): one
        for axis, one in tokens.axes.items()
    }
    return tokens._replace(axes=moved)


def _needs_places(node: ir.Node) -> Obstacle:
    return Obstacle(f"{describe_node(node)} needs each token in its place")


def _touched_axes(node: ir.Node, shapes: ProbedShapes) -> list[int]:
    """Return the axes of its first input that a node works along."""
    op = qualified_op(node)
    if op in operators.MIXING:
        return list(operators.mixed_axes(node, shapes))
    if op in ("Gather", "Split"):
        return [attribute(node, "axis", 0)]
    if op == "Slice":
        count = len(attribute(node, "starts", ())) or shapes.of(node.inputs[1])[0]
        if axes := shapes.integers(node, "axes", 3, range(count)):
            return list(axes)
    raise _needs_places(node)


def _check_untouched(node: ir.Node, tokens: Tokens, axes: list[int], shapes: ProbedShapes) -> None:
    if not axes or any(axis % shapes.rank(node.inputs[0]) in tokens.axes for axis in axes):
        raise _needs_places(node)


def _through_pointwise(node: ir.Node, inputs: Mapping[int, Tokens], shapes: ProbedShapes) -> Tokens:
    """An operand from elsewhere must be the same for every token, unless it masks the scores."""
    rank = shapes.rank(node.outputs[0])
    axes = {
        axis + rank - shapes.rank(node.inputs[slot]): inner
        for slot, tokens in inputs.items()
        for axis, inner in tokens.axes.items()
    }
    aligned = {
        slot for axis in axes for slot, _ in operators.aligned_input_axes(node, axis, shapes)
    }
    by_position = tuple(sorted(aligned.intersection(value_slots(node)).difference(inputs)))
    role = inputs[min(inputs)].role
    is_masking = role == "scores" and node.op_type in _MASKING and len(inputs) == 1
    if by_position and not is_masking:
        raise Obstacle(ROTARY) if role == "states" else _needs_places(node)
    return Tokens(axes, role, by_position)


def _through_reshape(
    node: ir.Node, tokens: Tokens, lengths: tuple[int, ...], shapes: ProbedShapes
) -> Tokens:
    """Find the result's axis that holds all the tokens, by the stride from one to the next."""

    def size_from(value: ir.Value | None, axis: int) -> np.ndarray:
        return np.array([math.prod(shape[axis:]) or 1 for shape in shapes.in_each_probe(value)])

    result = node.outputs[0]
    axes = {}
    for source_axis, inner in tokens.axes.items():
        stride = size_from(node.inputs[0], source_axis + 1) * inner
        for axis in range(shapes.rank(result)):
            behind, through = size_from(result, axis + 1), size_from(result, axis)
            if not (stride % behind).any() and not (through % (stride * lengths)).any():
                axes[axis] = tuple((stride // behind).tolist())
                break
    if len(axes) != len(tokens.axes):
        raise Obstacle(WINDOWS)
    return tokens._replace(axes=axes)


def _through_product(node: ir.Node, inputs: Mapping[int, Tokens], shapes: ProbedShapes) -> Tokens:
    """Only attention's weights may be summed over tokens, and only with the tokens' own values."""
    operands, result = _product_labels(node, shapes)
    if not set(inputs) <= set(range(len(operands))):
        raise _needs_places(node)
    has_weights = any(tokens.role == "weights" for tokens in inputs.values())
    axes = {}
    for slot, tokens in inputs.items():
        for axis, inner in tokens.axes.items():
            label = operands[slot][axis]
            for other, labels in enumerate(operands):
                if (
                    label not in labels
                    or max(shapes.lengths(node.inputs[other], labels.index(label))) == 1
                ):
                    continue
                if other not in inputs or labels.index(label) not in inputs[other].axes:
                    raise _needs_places(node)
            if label in result:
                axes[result.index(label)] = inner
            elif not has_weights:
                raise _needs_places(node)
    are_scores = len(result) - 1 in axes and not has_weights
    return Tokens(axes, "scores" if are_scores else "states")


def _product_labels(node: ir.Node, shapes: ProbedShapes) -> tuple[list[str], str]:
    """Return a letter for each axis of a product's operands and of its result, as Einsum has."""
    equation = "...ij,...jk->...ik"
    if node.op_type == "Einsum":
        equation = attribute(node, "equation").replace(" ", "")
    elif node.op_type == "MatMulNBits":
        equation = "...j->...k"
    elif node.op_type == "Gemm":
        left = "ji" if attribute(node, "transA") else "ij"
        equation = f"{left},{'kj' if attribute(node, 'transB') else 'jk'}->ik"
    terms, arrow, result = equation.partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)

    def spelt_out(term: str, value: ir.Value | None) -> str:
        count = shapes.rank(value) - len(term.replace("...", ""))
        if count < 0 or not arrow:
            raise _needs_places(node)
        return term.replace("...", spare[len(spare) - count :])

    operands = [spelt_out(*pair) for pair in zip(terms.split(","), node.inputs, strict=False)]
    return operands, spelt_out(result, node.outputs[0])


def _through_fused_attention(
    node: ir.Node, inputs: Mapping[int, Tokens], shapes: ProbedShapes
) -> Tokens:
    """The queries may come from elsewhere, as they do where only one token is read."""
    if reason := fused_obstacle(node):
        raise Obstacle(reason)
    form = FUSED_FORMS[qualified_op(node)]
    if set(inputs) | {form.queries} != {form.queries, *form.keys_and_values}:
        raise _needs_places(node)
    for slot, tokens in inputs.items():
        if set(tokens.axes) != {shapes.rank(node.inputs[slot]) - 2}:
            raise _needs_places(node)
    masks = tuple(slot for slot in form.masks if slot < len(node.inputs) and node.inputs[slot])
    return Tokens(inputs[form.queries].axes if form.queries in inputs else {}, masks=masks)
