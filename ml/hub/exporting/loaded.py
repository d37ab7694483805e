"""The form in which every library's loader hands a model over to be traced and checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ndspark.ml.hub.card import Card

Tensors = dict[str, Any]
"""Torch tensors by name."""


@dataclass(frozen=True)
class ExportableModel:
    """A torch model that is ready to be exported."""

    card: Card

    model: torch.nn.Module
    """The module that holds the weights."""

    run: Callable[[Tensors], Tensors]
    """The function to trace. It takes the export's inputs, and returns its outputs."""

    reference: Callable[[Any], Tensors]
    """Returns the same outputs for one raw text, pair or picture, by the call that a user of the
    library makes. It is called only before `rewrites` changes the model."""

    missing_weights: tuple[str, ...] = ()
    """The weights that the checkpoint lacks. They are set to NaN, so that any use of them shows."""

    pairs_only: bool = False
    """Whether `reference` takes pairs of texts and no single text, as a reranker does."""
