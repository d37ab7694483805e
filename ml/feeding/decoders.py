"""Recognise a decoder by its key-value cache, and generate its inputs other than the tokens.

A decoder that was exported for generation takes the keys and values of earlier tokens as inputs.
To score a whole text in one run, it is given an empty cache.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ndspark.ml.feeding.batching import is_mask
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.graph.running.batch_axes import CACHE_NAME
from ndspark.ml.graph.running.rows import Rows
from ndspark.spark_ext.errors import UserError

POSITION_IDS = "position_ids"
_ATTENTION_MASK = "attention_mask"
_ENCODER_CACHE_NAME = re.compile("encoder|cross", re.IGNORECASE)


def is_switch(port: Port) -> bool:
    """Say whether an input is a flag, such as `use_cache_branch`, that turns the cache on."""
    return port.dtype == bool and port.shape == (1,) and bool(CACHE_NAME.search(port.name))


def caches(ports: Sequence[Port], inputs: Sequence[Port]) -> list[Port]:
    """Return those of `ports` that hold a key-value cache. `inputs` are all the model's inputs.

    A model that takes no tokens has no such cache, whatever its ports are called.
    """
    if _find_token_input(inputs) is None:
        return []
    return [port for port in ports if _is_tensor(port, "f", 4) and CACHE_NAME.search(port.name)]


@dataclass(frozen=True)
class DecoderInputs:
    """The inputs to generate from the tokens: an empty cache, its flag, a mask and positions."""

    token_input: str
    ports: Sequence[Port]

    @classmethod
    def find(
        cls,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        already_fed: Collection[str],
        causal: bool,
    ) -> "DecoderInputs | None":
        """Return the inputs to generate for a decoder, or None for any other model.

        `already_fed` names the inputs that have another source. If the user feeds the cache,
        nothing is generated. `causal` says that the model's task shows it to be a decoder.
        """
        tokens = _find_token_input(inputs)
        cache_inputs = caches(inputs, inputs)
        if tokens is None or not (cache_inputs or causal or caches(outputs, inputs)):
            return None
        for port in cache_inputs:
            if port.name in already_fed or _empty_cache_shape(port) is None:
                return None
        switches = [port for port in inputs if is_switch(port)]
        if not switches and any(_ENCODER_CACHE_NAME.search(port.name) for port in cache_inputs):
            # Only the cache brings it the encoder's states, so an empty one would give nonsense.
            return None
        if cache_inputs:
            _refuse_fixed_length(tokens)
        per_token = [
            port
            for port in inputs
            if port.name in (POSITION_IDS, _ATTENTION_MASK) and len(port.shape or ()) == 2
        ]
        candidates = [*cache_inputs, *switches, *per_token]
        return cls(tokens.name, [port for port in candidates if port.name not in already_fed])

    @property
    def names(self) -> list[str]:
        return [port.name for port in self.ports]

    def generate(self, cells: Mapping[str, Rows]) -> dict[str, Rows]:
        """Return the cells of the generated inputs, from the cells of the model's other inputs."""
        tokens = cells[self.token_input]
        masks = cells.get(_ATTENTION_MASK)
        if masks is None:
            masks = [np.ones(np.shape(row), np.int64) for row in tokens]
        generated: dict[str, Rows] = {}
        for port in self.ports:
            if port.name == POSITION_IDS:
                generated[port.name] = [_positions(mask) for mask in masks]
            elif is_mask(port):
                generated[port.name] = masks
            else:  # This is an empty cache, or its flag, which is false.
                cell_shape = _empty_cache_shape(port) or ()
                generated[port.name] = np.zeros((len(tokens), *cell_shape), port.dtype)
        return generated


def _is_tensor(port: Port, dtype_kind: str, rank: int) -> bool:
    if port.dtype is None:
        return False
    return port.dtype.kind == dtype_kind and len(port.shape or ()) == rank


def _find_token_input(inputs: Sequence[Port]) -> Port | None:
    """Return `input_ids`, or else the first matrix of integers that could hold tokens."""
    candidates = [
        port
        for port in inputs
        if _is_tensor(port, "i", 2) and not is_mask(port) and port.name != POSITION_IDS
    ]
    for port in candidates:
        if port.name == "input_ids":
            return port
    return candidates[0] if candidates else None


def _empty_cache_shape(port: Port) -> tuple[int, ...] | None:
    """Return the shape of one row's empty cache, or None unless exactly one axis can grow."""
    # transformers may declare a fixed axis as a named one, whose name is its size.
    dims = [str(dim) for dim in (port.shape or ())[1:]]
    shape = tuple(int(dim) if dim.isdecimal() else 0 for dim in dims)
    return shape if shape.count(0) == 1 else None


def _refuse_fixed_length(tokens: Port) -> None:
    length = str((tokens.shape or ())[1])
    if length.isdecimal():
        raise UserError(
            f"the decoder's input {tokens.name!r} has a length of {length}, so it cannot read "
            "a text whole. Export it with a free length (multi_token_decode=True in "
            "transformers.exporters), or give columns for its cache."
        )


def _positions(mask: np.ndarray) -> np.ndarray:
    """Number a row's tokens from 0, without counting any padding on the left."""
    return np.maximum(np.cumsum(mask != 0, axis=-1) - 1, 0)
