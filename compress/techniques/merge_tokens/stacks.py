"""Find a *stack*: a run of blocks through which tokens can pass in any number and order.

It starts at the residual sum after an attention, and takes in every node that `following` lets
the tokens through. The nodes that it does not, such as a pooling, are the stack's *exits*.
A stack refers to tensors by name, so that it still describes a network that has been cut.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from ndspark.compress.graph.network import Network
from ndspark.compress.graph.structure.positions import selected_position
from ndspark.compress.graph.structure.shapes import ProbedShapes
from ndspark.compress.techniques.merge_tokens import following
from ndspark.compress.techniques.merge_tokens.attention import POSITION_BIAS, Attention
from ndspark.compress.techniques.merge_tokens.following import Obstacle, Tokens
from ndspark.compress.techniques.merge_tokens.pooling import check_pooled
from ndspark.ml.graph.editing.ir_nodes import is_constant, name_of, values_read


class AxisSize(NamedTuple):
    """An axis whose size is the number of tokens times a factor, and perhaps times the rows."""

    axis: int
    factor: int
    times_rows: bool


class TokenTensor(NamedTuple):
    """A tensor of a stack."""

    depth: int  # the number of the stack's blocks whose merge would come before it
    rank: int
    sizes: tuple[AxisSize, ...]
    row_axis: int | None  # It is known for a block's states, and for all that exits read.


class Block(NamedTuple):
    """A place to merge."""

    name: str
    states: str  # the residual sum after its attention
    weights: str | None  # that attention's weights, as (rows, ..., tokens, tokens), if it has them


class StackAttention(NamedTuple):
    """An attention whose keys are the stack's tokens."""

    result: str  # that of its Softmax, or of the fused operator
    rank: int  # that of the scores
    has_row_axis: bool  # The scores' first axis counts only rows, and not heads too.


@dataclass(frozen=True)
class Stack:
    """All that a rewrite has to know of a run of blocks."""

    blocks: Sequence[Block]
    tensors: Mapping[str, TokenTensor]
    attentions: Sequence[StackAttention]
    masking: Mapping[str, int]  # for each node that masks or biases scores, the scores' slot
    masks: Sequence[str]  # the tensors that those nodes, and fused attention, do that with
    exits: Collection[str]  # the first result of each
    read_positions: Sequence[int]  # those of the tokens that exits read alone, as a class token is

    def token_axis(self, states: str) -> int:
        """Return which of the first two axes of a block's states has tokens."""
        return self.tensors[states].sizes[0].axis


@dataclass
class _Flow:
    """The tensors that the tokens reach from a stack's start."""

    lengths: tuple[int, ...]  # the number of tokens in each probe
    rows: tuple[int, ...]
    tokens: dict[ir.Value, Tokens]
    passed: dict[ir.Node, Tokens] = field(default_factory=dict)
    exits: dict[ir.Node, str] = field(default_factory=dict)  # each with its obstacle

    def reads(self, node: ir.Node) -> dict[int, ir.Value]:
        """Return a node's inputs that hold tokens, by slot."""
        inputs = {slot: node.inputs[slot] for slot in following.value_slots(node)}
        return {slot: value for slot, value in inputs.items() if value and value in self.tokens}


def find_stack(
    network: Network, attentions: Sequence[Attention], shapes: ProbedShapes
) -> Stack | None:
    """Return the stack that starts after the first of these attentions, if any other follows it.

    Raise an `Obstacle` if merged tokens could not reach all those that follow.
    """
    first = attentions[0]
    downstream = network.downstream([name_of(first.product.outputs[0])])
    later = [one for one in attentions[1:] if name_of(one.product.outputs[0]) in downstream]
    if not later:
        return None
    start = _residual_sum(network, first, shapes)
    if start is None:
        raise Obstacle("its attention is followed by no residual sum")
    flow = _follow_from(network, start, _token_axis(start, first, shapes), later, shapes)
    check_pooled(network.model.graph, flow.tokens, flow.exits, flow.lengths, shapes)

    inside = [one for one in later if _has_stack_keys(one, flow)]
    sums = {_residual_sum(network, one, shapes): one for one in reversed([first, *inside])}
    points = [
        value
        for value in flow.tokens
        if value in sums and shapes.rank(value) == 3 and _row_axis(value, flow, shapes) in (0, 1)
    ]
    points, depths = _points_in_line(points, flow)
    masking = {node: tokens.masks for node, tokens in flow.passed.items() if tokens.masks}
    positions = [selected_position(node, shapes) for node in flow.exits]
    return Stack(
        blocks=[_block(value, sums[value], flow, shapes) for value in points],
        tensors={
            name_of(value): _describe(value, depths[value], flow, shapes) for value in flow.tokens
        },
        attentions=[_describe_attention(one.softmax, flow, shapes) for one in inside],
        masking={
            name_of(node.outputs[0]): min(flow.reads(node))
            for node in masking
            if flow.passed[node].role == "scores"
        },
        masks=list(
            dict.fromkeys(
                name_of(node.inputs[slot]) for node, slots in masking.items() for slot in slots
            )
        ),
        exits={name_of(node.outputs[0]) for node in flow.exits},
        read_positions=sorted({one.at for one in positions if one and one.lengths == flow.lengths}),
    )


def _residual_sum(network: Network, attention: Attention, shapes: ProbedShapes) -> ir.Value | None:
    """Return the first sum of what an attention gives and of an equally large tensor."""
    reached = {attention.product.outputs[0]}
    for node in network.model.graph:
        operands = [node.inputs[slot] for slot in following.value_slots(node)]
        if reached.isdisjoint(operands):
            continue
        reached.update(node.outputs)
        if node.op_type in ("Add", "Sum", *following.SKIP_NORMS) and shapes.are_known_for(node):
            result = node.outputs[0]
            skips = [one for one in operands[:2] if one not in reached and not is_constant(one)]
            if skips and shapes.in_each_probe(skips[0]) == shapes.in_each_probe(result):
                return result
    return None


def _token_axis(states: ir.Value, attention: Attention, shapes: ProbedShapes) -> int:
    """Return the axis of a block's states that holds the tokens that its attention works on."""
    result = attention.softmax.outputs[0]
    if shapes.rank(states) == 3 and shapes.in_each_probe(result):
        lengths = shapes.lengths(result, -2 if attention.is_fused else -1)
        for axis in (1, 0):
            if shapes.lengths(states, axis) == lengths:
                return axis
    raise Obstacle(following.WINDOWS)


def _follow_from(
    network: Network, start: ir.Value, axis: int, later: Sequence[Attention], shapes: ProbedShapes
) -> _Flow:
    """Follow the tokens as far as they go, and back to where they can be given their places."""
    lengths, rows = shapes.lengths(start, axis), shapes.lengths(start, 1 - axis)
    excluded: dict[ir.Node, str] = {}
    while True:
        flow = _Flow(lengths, rows, {start: Tokens({axis: (1,) * len(lengths)})})
        for node in network.model.graph:
            _pass_node(node, flow, excluded, shapes)
        for attention in later:
            if attention.product not in flow.passed:
                raise Obstacle(_obstacle_before(attention, flow, network))
        misshapen = {
            producer: reason
            for node, reason in flow.exits.items()
            for value in flow.reads(node).values()
            if _row_axis(value, flow, shapes) is None and (producer := value.producer())
        }
        if not misshapen:
            return flow
        excluded |= misshapen


def _pass_node(
    node: ir.Node, flow: _Flow, excluded: Mapping[ir.Node, str], shapes: ProbedShapes
) -> None:
    if any(value in flow.tokens for value in values_read(node) if value not in node.inputs):
        raise Obstacle(f"its tokens are read inside the body of {node.op_type}")
    inputs = {slot: flow.tokens[value] for slot, value in flow.reads(node).items()}
    if not inputs:
        return
    if node in excluded:
        flow.exits[node] = excluded[node]
        return
    try:
        tokens = flow.passed[node] = following.follow(node, inputs, flow.lengths, shapes)
    except Obstacle as obstacle:
        reads_scores = any(tokens.role == "scores" for tokens in inputs.values())
        flow.exits[node] = POSITION_BIAS if reads_scores else str(obstacle)
        return
    if tokens.axes:
        results = (value for value in node.outputs if shapes.in_each_probe(value))
        flow.tokens.update(dict.fromkeys(results, tokens))


def _obstacle_before(attention: Attention, flow: _Flow, network: Network) -> str:
    """Return the first obstacle on the way to an attention."""
    way = network.nodes_between((), [name_of(attention.product.outputs[0])])
    results = {node.output[0] for node in way}
    reasons = (why for node, why in flow.exits.items() if name_of(node.outputs[0]) in results)
    return next(reasons, "its later blocks attend to other tokens, as a decoder's do")


def _row_axis(value: ir.Value, flow: _Flow, shapes: ProbedShapes) -> int | None:
    """Return the axis of the rows, if they and the tokens each have one to themselves."""
    axis, *others = flow.tokens[value].axes
    if others or shapes.lengths(value, axis) != flow.lengths:
        return None
    axes = (other for other in range(shapes.rank(value)) if other != axis)
    return next((other for other in axes if shapes.lengths(value, other) == flow.rows), None)


def _has_stack_keys(attention: Attention, flow: _Flow) -> bool:
    tokens = flow.passed.get(attention.softmax)
    return tokens is not None and (tokens.role == "weights" or attention.is_fused)


def _points_in_line(
    points: Sequence[ir.Value], flow: _Flow
) -> tuple[list[ir.Value], dict[ir.Value, int]]:
    """Drop the points that some tokens pass by. Also return how many come before each tensor."""
    points = list(points)
    while True:
        depths = {points[0]: 0}
        passed_by: list[ir.Value] = []
        for node in flow.passed:
            read = [depths[value] + (value in points) for value in flow.reads(node).values()]
            depths.update(dict.fromkeys(node.outputs, max(read)))
            passed_by += points[min(read) : max(read)]
        passed_by += [value for index, value in enumerate(points) if depths[value] != index]
        if not passed_by:
            return points, depths
        points.remove(passed_by[0])


def _block(states: ir.Value, attention: Attention, flow: _Flow, shapes: ProbedShapes) -> Block:
    """An exporter may have joined the first axes of attention's weights, which is no obstacle."""
    weights = attention.softmax.outputs[0]
    probes = zip(shapes.in_each_probe(weights), flow.rows, flow.lengths, strict=True)
    has_weights = not attention.is_fused and all(
        shape[-1] == length and not shape[0] % rows and not math.prod(shape) % (rows * length**2)
        for shape, rows, length in probes
    )
    name = name_of(states.producer())
    return Block(name, name_of(states), name_of(weights) if has_weights else None)


def _describe(value: ir.Value, depth: int, flow: _Flow, shapes: ProbedShapes) -> TokenTensor:
    sizes = []
    for axis in flow.tokens[value].axes:
        factors = [
            size // length
            for size, length in zip(shapes.lengths(value, axis), flow.lengths, strict=True)
        ]
        times_rows = len(set(factors)) > 1
        sizes.append(AxisSize(axis, factors[0] // (flow.rows[0] if times_rows else 1), times_rows))
    return TokenTensor(depth, shapes.rank(value), tuple(sizes), _row_axis(value, flow, shapes))


def _describe_attention(softmax: ir.Node, flow: _Flow, shapes: ProbedShapes) -> StackAttention:
    result = softmax.outputs[0]
    has_row_axis = shapes.rank(result) > 2 and shapes.lengths(result, 0) == flow.rows
    return StackAttention(name_of(result), shapes.rank(result), has_row_axis)
