"""Find a graph's attention: a Softmax whose result multiplies values, or one fused operator."""

from typing import NamedTuple

import onnx_ir as ir

from ndspark.compress.graph.structure.operators import ELEMENTWISE, RESHAPES
from ndspark.ml.graph.editing.ir_nodes import (
    attribute,
    is_constant,
    is_used,
    optional_input,
    qualified_op,
)

CAUSAL = "its attention is causal, and merged tokens have no order"
POSITION_BIAS = "its attention has a bias for each position that is not just added to its scores"
ROTARY = "its blocks give each token its position again, as rotary positions do"


class FusedForm(NamedTuple):
    """The slots of a fused attention operator's inputs."""

    queries: int
    keys_and_values: tuple[int, ...]
    masks: tuple[int, ...]  # The last one is added to the scores.
    weights: tuple[int, ...] = ()


FUSED_FORMS = {
    "Attention": FusedForm(0, (1, 2), masks=(3,)),
    "com.microsoft.MultiHeadAttention": FusedForm(0, (1, 2), masks=(4, 5), weights=(3,)),
    "com.microsoft.Attention": FusedForm(0, (0,), masks=(3, 5), weights=(1, 2)),
}


class Attention(NamedTuple):
    """One attention. If it is fused, both nodes are the same."""

    softmax: ir.Node
    product: ir.Node  # It gives the weighted sums of the values.

    @property
    def is_fused(self) -> bool:
        return self.softmax is self.product


def find_attention(graph: ir.Graph) -> list[Attention]:
    """Return each attention, in running order."""
    found = []
    for node in graph:
        if node.op_type.endswith("Attention"):
            found.append(Attention(node, node))
        elif qualified_op(node) == "Softmax" and (product := _product_after(node)):
            found.append(Attention(node, product))
    return found


def _product_after(softmax: ir.Node) -> ir.Node | None:
    """Return the product with another activation that the weights go to, past casts and dropout."""
    pending = list(softmax.outputs[0].consumers())
    seen = set(pending)
    while pending:
        node = pending.pop(0)
        op = qualified_op(node)
        if op in ("MatMul", "Einsum") and not any(map(is_constant, node.inputs)):
            return node
        if op in ELEMENTWISE or op in RESHAPES:
            readers = [reader for reader in node.outputs[0].consumers() if reader not in seen]
            seen.update(readers)
            pending += readers
    return None


def fused_obstacle(node: ir.Node) -> str | None:
    """Say why a fused attention needs its tokens in their places, if it does."""
    form = FUSED_FORMS[qualified_op(node)]
    if attribute(node, "is_causal") or attribute(node, "unidirectional"):
        return CAUSAL
    if attribute(node, "do_rotary"):
        return ROTARY
    known = {form.queries, *form.keys_and_values, *form.masks, *form.weights}
    others = (optional_input(node, slot) for slot in range(len(node.inputs)) if slot not in known)
    if any(value is not None for value in others) or any(map(is_used, node.outputs[1:])):
        return "its attention keeps a cache of keys and values"
    return None
