"""Every supported version of tokenizers gives the tokens of 0.23, or refuses.

The suite runs this on 0.23. The checks of the wheel run it on the oldest and the newest version, so
it must need no extra and no fixture of conftest.py.
"""

import json
import subprocess
import sys

import pytest

from ndspark import UserError
from ndspark.ml.hub.text import TextPrep
from tests.ml.hub import tokenizer_cases as cases

PADS = {"input_ids": 0, "token_type_ids": 0, "attention_mask": 0}


@pytest.mark.parametrize(("limit", "side"), cases.LIMITS)
@pytest.mark.parametrize("family", cases.FAMILIES)
def test_tokens_are_those_of_version_0_23(family, limit, side):
    prep = TextPrep(cases.FAMILIES[family], PADS, limit, side)
    expected = json.loads(cases.EXPECTED.read_text())[f"{family} {limit} {side}"]
    for (text, pair), (ids, type_ids, words, cut) in zip(cases.ROWS, expected, strict=True):
        encoded = prep.encode([text], None if pair is None else [pair])
        row = {name: cells[0].tolist() for name, cells in encoded.cells.items()}
        mask = [1] * len(ids)
        assert row == {"input_ids": ids, "token_type_ids": type_ids, "attention_mask": mask}, text
        assert encoded.cut.tolist() == [cut], text
        if words is not None:
            assert encoded.words[0].tolist() == words, text


def test_the_vocabulary_counts_added_tokens():
    model = cases.word_piece()
    size = len(model["vocab"])
    definition = cases.definition(model, more_tokens=[cases.added_token(size, "<new>")])
    assert TextPrep(definition, PADS).vocabulary == size + 1


def test_padding_and_truncation_in_the_definition_are_ignored():
    definition = json.loads(cases.FAMILIES["bert"])
    definition["truncation"] = {
        "max_length": 3,
        "strategy": "LongestFirst",
        "direction": "Right",
        "stride": 0,
    }
    definition["padding"] = {
        "strategy": {"Fixed": 20},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "<s>",
    }
    [ids] = TextPrep(json.dumps(definition), PADS).encode(["a a a a"]).cells["input_ids"]
    assert len(ids) == 6


def test_a_damaged_tokeniser_is_refused():
    with pytest.raises(UserError, match="the model's tokeniser"):
        TextPrep('{"model": {"type": "New"}}', PADS).encode(["a"])


def test_a_long_text_starts_no_thread():
    """It runs in a new process, since an earlier test may have started the library's threads."""
    program = """
import os, sys
from ndspark.ml.hub.text import TextPrep
before = set(os.listdir("/proc/self/task"))
TextPrep(sys.argv[1], {"input_ids": 0}).encode(["the cat sat " * 20_000] * 2)
assert set(os.listdir("/proc/self/task")) <= before
"""
    subprocess.run([sys.executable, "-c", program, cases.FAMILIES["gpt2"]], check=True)
