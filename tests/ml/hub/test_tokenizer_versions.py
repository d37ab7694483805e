"""Every supported version of tokenizers gives the tokens of 0.23, or refuses.

The suite runs this on 0.23. The checks of the wheel run it on the oldest and the newest version, so
it must need no extra and no fixture of conftest.py.
"""

import json
import subprocess
import sys

import pytest
import tokenizers

from ndspark import UserError
from ndspark.ml.hub.text import TextPrep
from tests.ml.hub import tokenizer_cases as cases

PADS = {"input_ids": 0, "token_type_ids": 0, "attention_mask": 0}
on_version_1 = pytest.mark.skipif(tokenizers.__version__ < "1", reason="version 0 refuses nothing")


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


@on_version_1
@pytest.mark.parametrize(
    ("family", "character"), [("t5", "\u32ff"), ("bert", "\ua7dd"), ("smollm", "\U00012550")]
)
def test_a_character_that_may_get_other_tokens_is_refused(family, character):
    with pytest.raises(UserError, match=rf"U\+{ord(character):04X}.*tokenizers<1"):
        TextPrep(cases.FAMILIES[family], PADS).encode([f"a {character}"])
    assert TextPrep(cases.FAMILIES["gpt2"], PADS).encode([character]).cells["input_ids"][0].size


@on_version_1
def test_bert_refuses_a_new_combining_mark_only_if_its_vocabulary_has_one():
    mark = "\u0eba"
    [ids] = TextPrep(cases.FAMILIES["bert"], PADS).encode([f"a{mark}"]).cells["input_ids"]
    assert [cases.SPECIAL[index] for index in ids] == ["<s>", "<unk>", "[SEP]"]
    knows_it = cases.definition(cases.word_piece(f"##{mark}"), cases.bert_normalizer(True))
    with pytest.raises(UserError, match=r"U\+0EBA"):
        TextPrep(knows_it, PADS).encode([f"a{mark}"])


@on_version_1
def test_a_tokeniser_that_version_1_cannot_reproduce_is_refused():
    steps = cases.in_turn({"type": "WhitespaceSplit"}, cases.metaspace("first", split=True))
    model = cases.word_piece()
    size = len(model["vocab"])
    definitions = [cases.definition(cases.unigram(), pre_tokenizer=steps)]
    for flag, other in [("rstrip", "  "), ("single_word", "xy"), ("single_word", ">y")]:
        added = [
            cases.added_token(size, "<xy>", **{flag: True}),
            cases.added_token(size + 1, other),
        ]
        definitions.append(cases.definition(model, more_tokens=added))
    for definition in definitions:
        with pytest.raises(UserError, match="tokenizers<1"):
            TextPrep(definition, PADS).encode(["a"])


@on_version_1
def test_the_words_of_a_whole_text_are_refused():
    encoded = TextPrep(cases.FAMILIES["bert"], PADS).encode(["the cat"])
    with pytest.raises(UserError, match="list of words"):
        _ = encoded.words
