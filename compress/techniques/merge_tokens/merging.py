"""Write the nodes that merge tokens. They work on float32 states of (rows, tokens, width).

How many tokens a row keeps depends on its own length alone. A batch has room for what a row with
no padding would keep, and the places that a row leaves empty have a size of 0, as padding has. So
no shape depends on any row's values.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ndspark.compress.techniques.merge_tokens.writing import NodeWriter

_LEAST_FACTOR = 1e-4  # Each factor of an importance is kept above this, so that it has a power.
_HIGHEST_CLAIM = 1e9  # that of a token which must stay as it is
_TIE_BREAK = 2.0**-21  # It is a few of float32's least steps.
_MASKED = -1e4  # the bias of an empty place, which float16 can hold


class Rule(NamedTuple):
    """How tokens are compared and ranked.

    A token's importance is its size, times a power of the attention that it gets for its size,
    times a power of its novelty, which is its mean cosine distance to the row's tokens.
    """

    is_centred: bool  # Tokens are compared without the direction that the row's have in common.
    hears_all_queries: bool  # Their mean attention counts, besides that of the protected tokens.
    attention_power: float
    novelty_power: float


RULES = {
    "attention": Rule(
        is_centred=True, hears_all_queries=True, attention_power=1.0, novelty_power=0.0
    ),
    "novelty": Rule(
        is_centred=False, hears_all_queries=False, attention_power=0.5, novelty_power=3.0
    ),
}


class Places(NamedTuple):
    """Names the tensors that say what the tokens stand for, at one depth of the network."""

    length: str  # (1,): the number of places in the batch
    sizes: str  # (rows, places)
    protected: str  # (rows, places): 1 for a token that nothing is merged with
    owners: str = ""  # (rows, original tokens): the place that each has gone into, after a merge
    origins: str = ""  # (rows, places): where the token that stayed there began, after a merge


def kept_count(length: int, share: float, least: int) -> int:
    """Return how many tokens stay of a row that began with `length`."""
    return max(min(length, least), math.ceil(np.float32(length) * np.float32(share)))


def _add_kept_count(add: NodeWriter, length: str, share: float, least: int) -> str:
    return add("Max", add("Min", length, least), add("Ceil", add("Mul", length, share)))


def first_places(add: NodeWriter, length: str, real: str, read_positions: Sequence[int]) -> Places:
    """Describe the original tokens. `real` is 1 for each, and 0 for padding.

    The tokens that are read alone are protected. If there are none, the first one is.
    """
    if read_positions:
        wanted = add("Mod", [[position] for position in read_positions], length)
        is_wanted = add.cast(add("Equal", wanted, add.count_to(length)), np.float32)
        protected = add("ReduceMax", is_wanted, axes=[0])
    else:
        protected = add.cast(add("Less", add("CumSum", real, np.array(1)), 1.5), np.float32)
    return Places(length, real, add("Mul", protected, real))


class Merger:
    """Writes the merges of one network."""

    def __init__(
        self, add: NodeWriter, original: Places, rule: Rule, least: int, has_padding: bool
    ) -> None:
        self._add, self._original, self._rule, self._least = add, original, rule, least
        self._has_padding = has_padding
        self._row_lengths = add("ReduceSum", original.sizes, axes=[1])  # (rows, 1)

    def attention_bias(self, places: Places) -> str:
        """Return what to add to each key's scores, as (rows, places)."""
        return self._add("Max", self._add_in_float64("Log", places.sizes), _MASKED)

    def merge(
        self, states: str, weights: str | None, places: Places, share: float
    ) -> tuple[str, Places]:
        """Leave a share of the original tokens. `weights` are attention's, if they are at hand."""
        add = self._add
        batch_length = add.cast(self._original.length, np.float32)
        length = add.cast(_add_kept_count(add, batch_length, share, self._least), np.int64)
        slots = add.count_to(length)
        row_counts = _add_kept_count(add, self._row_lengths, share, self._least)
        is_filled = add("Less", add.cast(slots, np.float32), row_counts)  # (rows, kept)

        norms = add.lengths(states)
        directions = self._centred(add("Div", states, norms), places)
        similarity = add("MatMul", directions, add("Transpose", directions, perm=[0, 2, 1]))
        importance = self._importance(directions, weights, places)
        kept = add.largest(self._claims(similarity, importance, places), length)
        protected = add("GatherElements", places.protected, kept, axis=1)
        owners = self._owners(similarity, kept, slots, is_filled, protected)

        owned = add("Equal", add("Unsqueeze", slots, axes=[1]), add("Unsqueeze", owners, axes=[1]))
        members = add.cast(owned, np.float32)  # (rows, kept, places)
        sizes = add("MatMul", members, add("Unsqueeze", places.sizes, axes=[2]))
        merged = self._means(states, norms, members, importance)
        origins = kept
        if places.owners:
            owners = add("GatherElements", owners, places.owners, axis=1)
            origins = add("GatherElements", places.origins, kept, axis=1)
        return merged, Places(length, add("Squeeze", sizes, axes=[2]), protected, owners, origins)

    def _add_in_float64(self, op_type: str, *operands: str, **attributes: Any) -> str:
        """Add an operator in float64 if rows are padded, since padding changes its rounding.

        In int8, a change in the last bit can move a rounding, and that can change what a later
        merge keeps. The digits in which float64's results differ are lost in float32.
        """
        add = self._add
        if not self._has_padding:
            return add(op_type, *operands, **attributes)
        result = add(
            op_type, *(add.cast(operand, np.float64) for operand in operands), **attributes
        )
        return add.cast(result, np.float32)

    def _centred(self, directions: str, places: Places) -> str:
        """Sizes do not count in the centre, or a large background would stand for the whole row."""
        add = self._add
        if not self._rule.is_centred:
            return directions
        filled = add("Unsqueeze", add("Min", places.sizes, 1), axes=[1])
        parts = add("Div", filled, add("Max", add("ReduceSum", filled, axes=[2]), 1))
        directions = add("Sub", directions, self._add_in_float64("MatMul", parts, directions))
        return add("Div", directions, add.lengths(directions))

    def _importance(self, directions: str, weights: str | None, places: Places) -> str:
        """Return each token's importance, as (rows, places). Where it is empty, that is 0."""
        add, rule = self._add, self._rule
        parts = add("Div", places.sizes, add("Max", self._row_lengths, 1))
        parts = add("Unsqueeze", parts, axes=[1])
        importance = places.sizes
        if novelty_power := rule.novelty_power + (0 if weights else 1):
            mean = add(
                "Transpose", self._add_in_float64("MatMul", parts, directions), perm=[0, 2, 1]
            )
            cosines = add("Squeeze", self._add_in_float64("MatMul", directions, mean), axes=[2])
            novelty = add("Max", add("Sub", 1, cosines), _LEAST_FACTOR ** (1 / novelty_power))
            importance = add("Mul", importance, add("Pow", novelty, novelty_power))
        if weights:
            # A token that gets just its share of the attention has a factor of about 1.
            received = add("Mul", self._received(weights, parts, places), self._row_lengths)
            factor = add("Max", add("Div", received, add("Max", places.sizes, 1)), _LEAST_FACTOR)
            importance = add("Mul", importance, add("Pow", factor, rule.attention_power))
        return importance

    def _received(self, weights: str, parts: str, places: Places) -> str:
        """Return the attention that each token gets, as the mean over the heads."""
        add = self._add
        queries = add("Unsqueeze", places.protected, axes=[1, 2])
        if self._rule.hears_all_queries:
            queries = add("Add", queries, add("Unsqueeze", parts, axes=[1]))
            by_head = self._add_in_float64("MatMul", queries, weights)
        else:
            by_head = add("MatMul", queries, weights)  # All its terms are 0 but for a few.
        return self._add_in_float64("ReduceMean", by_head, axes=[1, 2], keepdims=0)

    def _means(self, states: str, norms: str, members: str, importance: str) -> str:
        """Return the mean of each kept token's members, weighted by their importance.

        A mean of vectors that differ is shorter than they are, so it gets the mean of their norms.
        """
        add = self._add
        weighted = add("Mul", members, add("Unsqueeze", importance, axes=[1]))
        sums = add("MatMul", weighted, states)
        totals = self._add_in_float64("MatMul", members, add("Unsqueeze", importance, axes=[2]))
        weighted_norms = add("Mul", norms, add("Unsqueeze", importance, axes=[2]))
        norm_sums = self._add_in_float64("MatMul", members, weighted_norms)
        mean_norms = add("Div", norm_sums, add("Max", totals, 1e-20))
        return add("Mul", sums, add("Div", mean_norms, add.lengths(sums)))

    def _claims(self, similarity: str, importance: str, places: Places) -> str:
        """Return each token's importance times its distance to the nearest more important one.

        Of equally important tokens, the earlier counts as the more important. A protected token
        takes in no other, and so is nobody's nearest.
        """
        add = self._add
        lateness = add("Mul", add("CumSum", places.sizes, np.array(1)), _TIE_BREAK)
        rank = add("Mul", importance, add("Sub", add("Sub", 1, lateness), places.protected))
        is_above = add("Less", add("Unsqueeze", rank, axes=[2]), add("Unsqueeze", rank, axes=[1]))
        above = add("Mul", similarity, add.cast(is_above, np.float32))
        distances = add("Sub", 1, add("ReduceMax", above, axes=[2], keepdims=0))
        claims = add(
            "Add", add("Mul", rank, distances), add("Mul", places.protected, _HIGHEST_CLAIM)
        )
        return add("Where", add("Greater", places.sizes, 0), claims, -_HIGHEST_CLAIM)

    def _owners(
        self, similarity: str, kept: str, slots: str, is_filled: str, protected: str
    ) -> str:
        """Return the new place of each token: its own if it is kept, or else the most similar."""
        add = self._add
        # A cosine is at least -1, so these penalties keep tokens from protected and empty places.
        penalties = add("Where", is_filled, add("Mul", protected, 4), 8)
        appeal = add(
            "Sub", add.take_tokens(similarity, kept), add("Unsqueeze", penalties, axes=[2])
        )
        nearest = add("ArgMax", appeal, axis=1, keepdims=0)
        own = add("Where", is_filled, slots, add("GatherElements", nearest, kept, axis=1))
        return add("ScatterElements", nearest, kept, own, axis=1)
