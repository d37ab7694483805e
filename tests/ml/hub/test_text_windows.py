"""A long text's windows fit the model, cover the text, and are joined where they agree."""

import itertools
import random

import numpy as np
import pytest

from ndspark import UserError
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.hub.tokenizer_offsets import TokenAligner
from ndspark.ml.hub.tokenizer_versions import load_tokenizer
from tests.ml.hub import tokenizer_cases as cases

PADS = {"input_ids": 0, "token_type_ids": 0, "attention_mask": 0}


@pytest.mark.parametrize("family", cases.FAMILIES)
def test_windows_fit_and_cover_and_one_is_the_cut_row(family):
    rng = random.Random(0)
    for text in cases.awkward_texts(25, most_parts=40):
        limit, side = rng.choice([9, 12, 50]), rng.choice(["left", "right"])
        prompt = rng.choice(["", "", "a: "])
        cell = text if prompt or rng.random() < 0.7 else text.split(" ")
        prep = TextPrep(cases.FAMILIES[family], PADS, limit, side, prompt)
        (windowed,) = prep.windows([cell])
        for name, (expected,) in prep.encode([cell]).cells.items():
            assert windowed.windows[windowed.cut_row].cells[name].tolist() == expected.tolist()
        assert max(len(window.positions) for window in windowed.windows) <= limit
        # If a window's output for each token is its position, the joined outputs count upwards.
        scored = windowed.scored([window.positions for window in windowed.windows])
        assert scored.scores.tolist() == list(windowed.row.own)


def test_windows_break_between_words_and_overlap_by_an_eighth():
    prep = TextPrep(cases.FAMILIES["bert"], PADS, 258, prompt="a: ")
    (windowed,) = prep.windows(["some words of several tokens " * 60])
    words, ids = windowed.row.words, windowed.row.cells["input_ids"]
    assert len(windowed.windows) == 7
    for before, window in itertools.pairwise(windowed.windows):
        assert words[window.stretch.start] != words[window.stretch.start - 1]
        assert 31 <= before.stretch.stop - window.stretch.start < 31 + len("several")
        assert window.cells["input_ids"][[0, 1, 2, -1]].tolist() == ids[[0, 1, 2, -1]].tolist()


def test_a_seam_avoids_the_words_on_which_two_windows_differ():
    (windowed,) = TextPrep(cases.FAMILIES["bert"], PADS, 42).windows(["a " * 60])
    first, second = windowed.windows
    assert (first.stretch, second.stretch) == (range(1, 41), range(25, 61))
    outside, begins, inside = np.eye(3)
    earlier, later = np.tile(outside, (61 + 1, 1)), np.tile(outside, (61 + 1, 1))
    # One entity lies across the middle of the overlap, and the later window starts it a word late.
    earlier[32:35] = [begins, inside, inside]
    later[33:35] = [begins, inside]
    scored = windowed.scored([earlier[first.positions], later[second.positions]])
    assert scored.scores.argmax(1).tolist().count(1) == 1


def test_a_prefix_that_leaves_no_room_is_refused():
    with pytest.raises(UserError, match="shorter prefix"):
        TextPrep(cases.FAMILIES["bert"], PADS, 5, prompt="a b c ").windows(["the cat"])


@pytest.mark.parametrize("family", cases.OFFSET_FAMILIES)
def test_offsets_that_are_found_from_ids_alone_are_the_librarys(family):
    """On tokenizers 1 they are found that way. Here the library has its own to compare with."""
    definition = cases.OFFSET_FAMILIES[family]
    tokenizer = load_tokenizer(definition, None, "right")
    aligner = TokenAligner(
        definition, tokenizer.token, lambda part: load_tokenizer(part, None, "right").ids
    )
    for text in cases.awkward_texts(100, most_parts=5):
        expected = cases.offsets_of_the_library(family, text)
        assert aligner.offsets(text, tokenizer.ids(text)) == expected, text
