"""Put merges into a network, and make the rest of their stack work on fewer tokens.

The network may have been cut since the stack was found, so any of its tensors may be gone.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from ndspark.compress.graph.editor import NetworkEditor
from ndspark.compress.graph.structure.shapes import shape_slice
from ndspark.compress.techniques.merge_tokens import merging
from ndspark.compress.techniques.merge_tokens.attention import FUSED_FORMS
from ndspark.compress.techniques.merge_tokens.merging import Merger, Places
from ndspark.compress.techniques.merge_tokens.shortcuts import through_ports
from ndspark.compress.techniques.merge_tokens.stacks import (
    Stack,
    StackAttention,
    TokenTensor,
)
from ndspark.compress.techniques.merge_tokens.writing import NodeWriter
from ndspark.ml.graph.editing.ir_nodes import name_of, qualified_op


class Padding(NamedTuple):
    """A tensor with an entry for each token, which has one value unless the token is padding."""

    tensor: str
    real_value: float


@dataclass(frozen=True)
class CheckedStack:
    """A stack, with what running the network has shown of it."""

    stack: Stack
    padding: Padding | None
    least: int  # the number of tokens that any row keeps, if it has as many
    states_type: np.dtype
    scores_type: np.dtype
    biasing: Collection[str] = ()  # those of `stack.masking` that add a bias for each position


def merge_tokens(
    checked: CheckedStack, shares: Mapping[int, float], rule: str, editor: NetworkEditor
) -> None:
    """Leave these shares of the original tokens after these blocks, which are given by index."""
    if checked.padding and checked.padding.tensor not in editor.network.activations:
        return  # All the attention is gone, and with it what tells tokens from padding.
    if present := _falling(checked.stack, shares, editor):
        _Rewrite(checked, rule, min(present), editor).shorten(present)


def simulate_merge(checked: CheckedStack, rule: str, share: float, editor: NetworkEditor) -> None:
    """Give each token of the first block the state of the merged token that it would go into.

    Where scores have a position bias, it gets that token's position too. That changes no shape and
    no mask. A correct rewrite gives the same outputs.
    """
    _Rewrite(checked, rule, 0, editor).simulate(share)


def _falling(stack: Stack, shares: Mapping[int, float], editor: NetworkEditor) -> dict[int, float]:
    """Return, in order, the merges that the network has a place for and that leave fewer tokens."""
    falling: dict[int, float] = {}
    for index, share in sorted(shares.items()):
        has_place = stack.blocks[index].states in editor.network.producers
        if has_place and share < min(falling.values(), default=1):
            falling[index] = share
    return falling


class _Rewrite:
    """One rewrite of a network. New nodes go at the graph's end, which is sorted afterwards."""

    def __init__(self, checked: CheckedStack, rule: str, first: int, editor: NetworkEditor) -> None:
        self._checked, self._stack, self._editor = checked, checked.stack, editor
        self._present = editor.network.producers
        add = self._add = NodeWriter(editor)
        # The uses are listed before any new node reads these tensors too.
        self._uses = {
            name: list(editor.value(name).uses())
            for name in self._stack.tensors
            if name in self._present
        }
        self._merged_states: dict[str, str] = {}
        states = self._stack.blocks[first].states
        axis = self._stack.token_axis(states)
        self._rows, length = add.size(states, 1 - axis), add.size(states, axis)
        shape = add("Concat", self._rows, length, axis=0)
        if padding := checked.padding:
            is_real = add("Equal", add.cast(padding.tensor, np.float32), padding.real_value)
            real = add("Reshape", add.cast(is_real, np.float32), shape)
        else:
            real = add("Expand", 1, shape)
        self._original = merging.first_places(add, length, real, self._stack.read_positions)
        self._merger = Merger(
            add, self._original, merging.RULES[rule], checked.least, bool(padding)
        )

    def simulate(self, share: float) -> None:
        states = self._stack.blocks[0].states
        places = self._merge(0, self._original, share)
        self._redirect(states, self._spread(states, places))
        add, original = self._add, self._original
        merged = add("GatherElements", places.origins, places.owners, axis=1)
        own = add.count_to(original.length)
        positions = add("Where", add("Greater", original.sizes, 0), merged, own)
        for name in self._checked.biasing:
            self._take_bias_at(name, positions)
        self._editor.model.graph.sort()

    def shorten(self, shares: Mapping[int, float]) -> None:
        stack, editor = self._stack, self._editor
        places_at: list[Places | None] = [None]  # by depth, with None before the first merge
        for index in range(len(stack.blocks)):
            places = places_at[-1]
            if index in shares:
                places = self._merge(index, places or self._original, shares[index])
            places_at.append(places)

        shortened = {}  # the places of each tensor that is shorter than it was, for its readers
        for name in self._uses:
            tensor = stack.tensors[name]
            if places := places_at[tensor.depth]:
                self._resize(editor.node(name), tensor, places)
            if places := places_at[tensor.depth + (name in self._merged_states)]:
                shortened[name] = places
        self._replace_masks(shortened)
        for name in shortened:
            self._restore_shapes(name)
        for name, places in shortened.items():
            self._spread_for_exits(name, places)
        editor.model.graph.sort()

    def _replace_masks(self, shortened: Mapping[str, Places]) -> None:
        """Give each attention over merged tokens their sizes, in place of its own masks."""
        editor = self._editor
        places_read = {
            name_of(node.outputs[0]): places
            for name, places in shortened.items()
            for node, _ in self._uses[name]
        }
        for attention in self._stack.attentions:
            if attention.result in places_read:
                node = editor.node(attention.result)
                self._weigh_keys(node, attention, places_read[attention.result])
        for name, slot in self._stack.masking.items():
            if name in shortened and name in self._checked.biasing:
                self._take_bias_at(name, shortened[name].origins)
            elif name in shortened:
                unmasked = editor.node(name).inputs[slot]
                assert unmasked is not None
                editor.value(name).replace_all_uses_with(unmasked)

    def _take_bias_at(self, name: str, positions: str) -> None:
        """Let a node add its bias for the tokens at these positions, as (rows, places)."""
        add, node, tensor = self._add, self._editor.node(name), self._stack.tensors[name]
        slot, axes = 1 - self._stack.masking[name], [size.axis for size in tensor.sizes]
        sizes = [self._original.length if axis in axes else [1] for axis in range(1, tensor.rank)]
        bias = add("Expand", name_of(node.inputs[slot]), add("Concat", self._rows, *sizes, axis=0))
        for axis in axes:
            bias = add.take_along(bias, positions, axis, tensor.rank)
        self._editor.set_input(node, slot, bias)

    def _merge(self, index: int, places: Places, share: float) -> Places:
        """Let a block's readers read its merged states, which keep their layout and type."""
        add, checked, block = self._add, self._checked, self._stack.blocks[index]
        tensor = self._stack.tensors[block.states]
        states, places = through_ports(self._editor, index, "in", block.states, places)
        states = self._convert(self._rows_first(states, tensor), checked.states_type, np.float32)
        weights = None
        if block.weights and block.weights in self._present:
            length = add.size(places.sizes, 1)
            shape = add("Concat", self._rows, [-1], length, length, axis=0)
            weights = self._convert(block.weights, checked.scores_type, np.float32)
            weights = add("Reshape", weights, shape)
        merged, places = self._merger.merge(states, weights, places, share)
        merged = self._convert(merged, np.float32, checked.states_type)
        merged = self._rows_first(merged, tensor, undo=True)
        merged, places = through_ports(self._editor, index, "out", merged, places)
        self._merged_states[block.states] = merged
        self._redirect(block.states, merged)
        return places

    def _convert(self, name: str, source: DTypeLike, target: DTypeLike) -> str:
        return name if np.dtype(source) == target else self._add.cast(name, target)

    def _rows_first(self, name: str, tensor: TokenTensor, *, undo: bool = False) -> str:
        """Bring a tensor into the layout (rows, tokens, ...), or with `undo` back from it."""
        assert tensor.row_axis is not None
        order = list(dict.fromkeys([tensor.row_axis, tensor.sizes[0].axis, *range(tensor.rank)]))
        if order == sorted(order):
            return name
        return self._add("Transpose", name, perm=np.argsort(order).tolist() if undo else order)

    def _redirect(self, states: str, replacement: str) -> None:
        for node, slot in self._uses[states]:
            self._editor.set_input(node, slot, replacement)

    def _spread(self, name: str, places: Places) -> str:
        """Give each original token what a tensor has for the token that it went into."""
        tensor = self._stack.tensors[name]
        merged = self._rows_first(self._merged_states.get(name, name), tensor)
        spread = self._add.take_tokens(merged, places.owners, tensor.rank)
        return self._rows_first(spread, tensor, undo=True)

    def _resize(self, node: ir.Node, tensor: TokenTensor, places: Places) -> None:
        """Give a Reshape the number of tokens, wherever its target took that from."""
        if qualified_op(node) == "Reshape":
            target = self._with_length(name_of(node.inputs[1]), tensor, slice(None), places.length)
            self._editor.set_input(node, 1, target)

    def _with_length(self, sizes: str, tensor: TokenTensor, axes: slice, length: str) -> str:
        """Return a list of the sizes of some of a tensor's axes, for so many tokens."""
        add = self._add
        for axis, factor, times_rows in tensor.sizes:
            is_axis = (np.arange(tensor.rank) == axis)[axes]
            if is_axis.any():
                size = length if factor == 1 else add("Mul", length, [factor])
                size = add("Mul", size, self._rows) if times_rows else size
                sizes = add("Where", is_axis, size, sizes)
        return sizes

    def _weigh_keys(self, node: ir.Node, attention: StackAttention, places: Places) -> None:
        """Make an attention count each key by its size, which also masks the empty places."""
        add, editor = self._add, self._editor
        bias = self._convert(
            self._merger.attention_bias(places), np.float32, self._checked.scores_type
        )
        first_input = name_of(node.inputs[0])
        if form := FUSED_FORMS.get(qualified_op(node)):
            for slot in form.masks[:-1]:
                if slot < len(node.inputs):
                    node.replace_input_with(slot, None)
            # onnxruntime's kernels do not broadcast a bias over the queries.
            shape = add("Concat", [1, 1], add.size(first_input, -2), [1], axis=0)
            expanded = add("Expand", add("Unsqueeze", bias, axes=[1, 2]), shape)
            editor.set_input(node, form.masks[-1], expanded)
        elif attention.has_row_axis:
            spread = add("Unsqueeze", bias, axes=list(range(1, attention.rank - 1)))
            editor.set_input(node, 0, add("Add", first_input, spread))
        else:
            shape = add("Concat", self._rows, [-1], places.length, axis=0)
            biased = add(
                "Add", add("Reshape", first_input, shape), add("Unsqueeze", bias, axes=[1])
            )
            editor.set_input(node, 0, add("Reshape", biased, add("Shape", first_input)))

    def _restore_shapes(self, name: str) -> None:
        """Let a tensor's Shape nodes give its original length, for the nodes outside the stack."""
        tensor, length = self._stack.tensors[name], self._original.length
        for node, _ in self._uses[name]:
            if qualified_op(node) == "Shape":
                uses = list(node.outputs[0].uses())
                sizes = self._with_length(
                    name_of(node.outputs[0]), tensor, shape_slice(node), length
                )
                for reader, slot in uses:
                    self._editor.set_input(reader, slot, sizes)

    def _spread_for_exits(self, name: str, places: Places) -> None:
        """If only exits read a tensor, its spread form takes its name, as it has its shape."""
        uses = [(node, slot) for node, slot in self._uses[name] if qualified_op(node) != "Shape"]
        exits = [(node, slot) for node, slot in uses if node.outputs[0].name in self._stack.exits]
        if not exits:
            return
        spread = self._spread(name, places)
        for node, slot in exits:
            self._editor.set_input(node, slot, spread)
        if exits == uses:
            self._editor.value(name).name, self._editor.value(spread).name = spread, name
