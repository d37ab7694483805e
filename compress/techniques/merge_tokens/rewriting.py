"""Put merges into a network, and make the rest of their stack work on fewer tokens.

The network may have been cut since the stack was found, so any of its tensors may be gone.
"""

from collections.abc import Mapping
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
from ndspark.compress.techniques.merge_tokens.stacks import (
    Block,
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


def merge_tokens(
    checked: CheckedStack, shares: Mapping[int, float], rule: str, editor: NetworkEditor
) -> None:
    """Leave these shares of the original tokens after these blocks, which are given by index."""
    if checked.padding and checked.padding.tensor not in editor.network.activations:
        return  # All the attention is gone, and with it what tells tokens from padding.
    if present := _falling(checked.stack, shares, editor):
        _Rewrite(checked, rule, min(present), editor).shorten(present)


def simulate_merge(checked: CheckedStack, share: float, rule: str, editor: NetworkEditor) -> None:
    """Give each token of the first block the state of the merged token that it would go into.

    That changes no shape and no later node. A correct rewrite gives the same outputs.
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
        self._merger = Merger(add, self._original, merging.RULES[rule], checked.least)

    def simulate(self, share: float) -> None:
        block = self._stack.blocks[0]
        merged, places = self._merge(block, self._original, share)
        self._redirect(
            block.states, self._spread(merged, places, self._stack.tensors[block.states])
        )
        self._editor.model.graph.sort()

    def shorten(self, shares: Mapping[int, float]) -> None:
        stack, editor = self._stack, self._editor
        places_at: list[Places | None] = [None]  # by depth
        merged_states = {}
        for index, block in enumerate(stack.blocks):
            places = places_at[-1]
            if index in shares:
                merged, places = self._merge(block, places or self._original, shares[index])
                self._redirect(block.states, merged)
                merged_states[block.states] = merged
            places_at.append(places)

        attentions = {one.result: one for one in stack.attentions}
        shape_readers = []
        spread_states = {}
        for name, its_uses in self._uses.items():
            tensor = stack.tensors[name]
            if places := places_at[tensor.depth]:
                self._resize(editor.node(name), tensor, places)
            if (places := places_at[tensor.depth + (name in merged_states)]) is None:
                continue
            for node, slot in its_uses:
                result = name_of(node.outputs[0])
                if qualified_op(node) == "Shape":
                    shape_readers.append((node, tensor))
                elif result in stack.exits:
                    spread = self._spread(merged_states.get(name, name), places, tensor)
                    editor.set_input(node, slot, spread)
                    spread_states[name] = spread
                elif result in attentions:
                    self._weigh_keys(node, attentions.pop(result), places)
        for name, slot in stack.masking.items():
            if name in self._present and places_at[stack.tensors[name].depth]:
                editor.value(name).replace_all_uses_with(editor.node(name).inputs[slot])
        self._restore_shapes(shape_readers)
        self._hand_over_names(spread_states)
        editor.model.graph.sort()

    def _merge(self, block: Block, places: Places, share: float) -> tuple[str, Places]:
        """Return a block's merged states, in the layout and the type that it has."""
        add, checked = self._add, self._checked
        weights = None
        if block.weights in self._present:
            shape = add("Concat", self._rows, [-1], places.length, places.length, axis=0)
            weights = add(
                "Reshape", self._convert(block.weights, checked.scores_type, np.float32), shape
            )
        tensor = self._stack.tensors[block.states]
        states = self._convert(
            self._rows_first(block.states, tensor), checked.states_type, np.float32
        )
        merged, places = self._merger.merge(states, weights, places, share)
        merged = self._convert(merged, np.float32, checked.states_type)
        return self._rows_first(merged, tensor, undo=True), places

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

    def _spread(self, states: str, places: Places, tensor: TokenTensor) -> str:
        """Give each original token the state of the token that it went into."""
        assert places.owners
        spread = self._add.take_tokens(self._rows_first(states, tensor), places.owners, tensor.rank)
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
            merging.attention_bias(add, places), np.float32, self._checked.scores_type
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

    def _restore_shapes(self, readers: list[tuple[ir.Node, TokenTensor]]) -> None:
        """Let each Shape node give the original length, which nodes outside the stack may need."""
        for node, tensor in readers:
            result = node.outputs[0]
            uses = list(result.uses())
            sizes = self._with_length(
                name_of(result), tensor, shape_slice(node), self._original.length
            )
            for reader, slot in uses:
                self._editor.set_input(reader, slot, sizes)

    def _hand_over_names(self, spread_states: Mapping[str, str]) -> None:
        """Give the last states' name to their spread form, which lines up with the original's."""
        for name, spread in spread_states.items():
            readers = (name_of(node.outputs[0]) for node, _ in self._uses[name])
            if not any(reader in self._stack.tensors for reader in readers):
                self._editor.value(name).name, self._editor.value(spread).name = spread, name
