"""What ndspark refuses on tokenizers 1, where it cannot give the tokens of 0.23.

The development environment has 0.23, so the suite does not collect this file. The check of the
wheel runs it on the newest version.
"""

import pytest

from ndspark import UserError
from ndspark.ml.hub.text import TextPrep
from tests.ml.hub import tokenizer_cases as cases
from tests.ml.hub.test_tokenizer_versions import PADS


@pytest.mark.parametrize(
    ("family", "character"), [("t5", "\u32ff"), ("bert", "\ua7dd"), ("smollm", "\U00012550")]
)
def test_a_character_that_may_get_other_tokens_is_refused(family, character):
    with pytest.raises(UserError, match=rf"U\+{ord(character):04X}.*tokenizers<1"):
        TextPrep(cases.FAMILIES[family], PADS).encode([f"a {character}"])
    assert TextPrep(cases.FAMILIES["gpt2"], PADS).encode([character]).cells["input_ids"][0].size


def test_bert_refuses_a_new_combining_mark_only_if_its_vocabulary_has_one():
    mark = "\u0eba"
    [ids] = TextPrep(cases.FAMILIES["bert"], PADS).encode([f"a{mark}"]).cells["input_ids"]
    assert [cases.SPECIAL[index] for index in ids] == ["<s>", "<unk>", "[SEP]"]
    knows_it = cases.definition(cases.word_piece(f"##{mark}"), cases.bert_normalizer(True))
    with pytest.raises(UserError, match=r"U\+0EBA"):
        TextPrep(knows_it, PADS).encode([f"a{mark}"])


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


def test_the_words_of_a_whole_text_are_refused():
    encoded = TextPrep(cases.FAMILIES["bert"], PADS).encode(["the cat"])
    with pytest.raises(UserError, match="list of words"):
        _ = encoded.words
