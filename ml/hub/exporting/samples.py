"""The texts and pictures that an export is traced and checked on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image

from ndspark.ml.hub.card import Card
from ndspark.spark_ext.numeric.padding import stack_padded

Row = str | tuple[str, ...]  # a text, or a pair of texts

# They differ in length, and the third and fifth show how a tokeniser treats unusual characters
# and the names of special tokens.
TEXTS = (
    "A small dog runs across the green field, and the children laugh.",
    "Good.",
    "  Ünïcode, CAPITALS\tand 12.5% of 東京 🙂 \n",
    "It wasn't the film that I had hoped for",
    "the [SEP] and </s> are special tokens",
)
WORDS = ("one", "more", "day", "of", "rain", "in", "the", "old", "town", "Ada", "runs", "home")
LONG_LENGTH = 1024  # A model that takes this many tokens is always tried on them.
SIZES = ((375, 500), (333, 251), (97, 130), (200, 641), (256, 256))  # height, width
_NOISE = 40  # the most that noise changes a sample picture's pixel by


def long_text(word_count: int) -> str:
    """Return a repeatable text. Its words are in random order, so no stretch stands for another."""
    return " ".join(np.random.default_rng(0).choice(WORDS, word_count))


def picture(height: int, width: int) -> PIL.Image.Image:
    """Return a repeatable picture of smooth patches of colour, with noise on each pixel.

    The noise makes a shift by one pixel, or another resampling filter, change the result.
    """
    random = np.random.default_rng([height, width])
    # The colours leave room for the noise, so that the sum stays within a uint8.
    patches = PIL.Image.fromarray(random.integers(_NOISE, 256 - _NOISE, (6, 6, 3), np.uint8))
    smooth = np.asarray(patches.resize((width, height), PIL.Image.Resampling.BILINEAR))
    noise = random.integers(-_NOISE, _NOISE, smooth.shape)
    return PIL.Image.fromarray((smooth + noise).astype(np.uint8))


def feed(card: Card, rows: Sequence[Any]) -> dict[str, np.ndarray]:
    """Return a model's inputs for one padded batch of texts, pairs of texts or pictures."""
    if card.text:
        are_pairs = isinstance(rows[0], tuple)
        columns = zip(*rows, strict=True) if are_pairs else [rows]
        cells = card.text.encode(*columns).cells
        return {name: stack_padded(cells[name], value) for name, value in card.text.pads.items()}
    assert card.image
    prepared = [card.image.prepare(row) for row in rows]
    return {name: stack_padded([row[name] for row in prepared]) for name in card.inputs}
