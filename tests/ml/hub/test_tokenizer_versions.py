"""Every supported version of tokenizers gives the tokens of 0.23, or refuses.

The suite runs this on 0.23. The checks of the wheel run it on the oldest and the newest version, so
it must need no extra and no fixture of conftest.py.
"""

import itertools
import json
import random
import subprocess
import sys

import pytest

from ndspark import UserError
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.hub.tokenizer_rows import load_encoder
from ndspark.ml.hub.tokenizer_versions import load_tokenizer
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


@pytest.mark.parametrize("family", cases.OFFSET_FAMILIES)
def test_offsets_are_those_of_version_0_23(family):
    prep = TextPrep(cases.OFFSET_FAMILIES[family], PADS, 9)
    found = [text.row.offsets[text.row.own].tolist() for text in prep.windows(cases.OFFSET_TEXTS)]
    assert found == json.loads(cases.EXPECTED_OFFSETS.read_text())[family]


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


LLAMA_BPE = json.loads(cases.FAMILIES["llama"])["model"]
SPACE_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
WITHOUT_PREFIX_SPACE = {
    "gpt2": cases.FAMILIES["gpt2"],
    "metaspace": cases.definition(cases.unigram(), None, cases.metaspace("never", split=True)),
    "gemma": cases.definition(LLAMA_BPE, SPACE_MARK),
}


def ids_of(prep, *texts):
    return prep.encode(*([text] for text in texts)).cells["input_ids"][0].tolist()


@pytest.mark.parametrize("family", WITHOUT_PREFIX_SPACE)
def test_words_have_the_tokens_of_their_sentence(family):
    prep = TextPrep(WITHOUT_PREFIX_SPACE[family], PADS)
    assert ids_of(prep, ["the", "cat", "sat"]) == ids_of(prep, " the cat sat")
    assert ids_of(prep, ["the", "cat"]) != ids_of(prep, " thecat")


def with_runs():
    """Return a tokeniser whose tokens of "aaaa..." and of digits depend on the run's length."""
    merges = [["a", "a"], ["aa", "aa"], *([a, b] for a in "0123" for b in "0123")]
    vocabulary = cases.numbered(cases.BYTE_LETTERS + ["".join(pair) for pair in merges])
    threes = {"type": "Split", "pattern": {"Regex": r"\p{N}{1,3}"}, "behavior": "Isolated"}
    steps = cases.in_turn(
        threes | {"invert": False}, cases.byte_level(False) | {"use_regex": False}
    )
    return cases.definition({"type": "BPE", "vocab": vocabulary, "merges": merges}, None, steps)


def random_text(alphabet, length):
    return "".join(random.Random(0).choices(alphabet, k=length))


def long_texts(length):
    return {
        "prose": random_text("the cat, sat 12 é東", length),
        "no spaces": random_text("東é🙂", length),
        "a huge word": f"the {random_text('thecas', length)} cat" + " sat" * 9,
        "white space": "a" + random_text(" \t\n", length) + "cat " + " " * length + "the",
        "words far apart": ("cat" + " " * (length // 20)) * 20,
        "swallowed space": "a" + " " * length + "<mask> cat",
        "removed characters": "a, c" + "\0" * length + "at, a",
        "an added token": "x" * length + "xyx" + "y" * length,
    }


def recorded_lengths(prep, monkeypatch):
    """Return a list that will get the length of each text that the library is given."""
    lengths = []
    tokenizer = type(prep.load().tokenizer)
    for name in ("ids", "encode"):

        def record(self, *texts, method=getattr(tokenizer, name)):  # noqa: B008
            lengths.extend(len("".join(text)) for text in texts if text)
            return method(self, *texts)

        monkeypatch.setattr(tokenizer, name, record)
    load_encoder.cache_clear()
    return lengths


def assert_as_if_whole(prep, *texts):
    """Compare with the tokens of the whole row, from the library and its own truncation."""
    whole = load_tokenizer(prep.tokenizer, prep.limit, prep.cut_side)
    expected, cut = whole.encode(*(*texts, None)[:2])
    found = prep.encode(*([text] for text in texts))
    assert found.cells["input_ids"][0].tolist() == expected.ids
    assert found.cells["token_type_ids"][0].tolist() == expected.type_ids
    assert found.cut.tolist() == [cut]
    if not isinstance(texts[0], str):
        assert found.words[0].tolist() == [-1 if w is None else w for w in expected.word_ids]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["bert", "roberta", "t5", "llama"])
def test_a_long_text_has_the_tokens_of_the_whole(family, side):
    definition = json.loads(cases.FAMILIES[family])
    definition["added_tokens"].append(cases.added_token(len(definition["model"]["vocab"]), "xyx"))
    for text in long_texts(8_000).values():
        assert_as_if_whole(TextPrep(json.dumps(definition), PADS, 12, side), text)


@pytest.mark.parametrize("side", ["left", "right"])
def test_long_pairs_and_lists_have_the_tokens_of_the_whole(side):
    prep = TextPrep(cases.FAMILIES["bert"], PADS, 202, side)  # The two texts share 199 tokens.
    gap = " " * 9
    texts = ["a", f"a{gap}" * 1_200, f"cat{gap}" * 1_201, "e" * 12_000, "b, " * 300]
    for first, second in itertools.product(texts, repeat=2):
        assert_as_if_whole(prep, first, second)
    words = ["cat", *[""] * 5_000, "a" * 9_000, " ", "sat", *["the"] * 300, f"b{gap}" * 1_200]
    for row in ([words], [words[:5_004]], [["a", "b"], words], [words, words[:-1]]):
        assert_as_if_whole(prep, *row)


@pytest.mark.parametrize("extra", range(3))
def test_a_run_is_cut_from_the_left_in_step_with_its_start(extra, monkeypatch):
    prep = TextPrep(with_runs(), PADS, 4, "left")
    lengths = recorded_lengths(prep, monkeypatch)
    digits = random_text("0123", 300_000 + extra)
    # The run of each text is as long as that of its short form, but for a multiple of 12.
    for text, short in [("b" + "a" * len(digits), "b" + "a" * (48 + extra)), (digits, None)]:
        assert ids_of(prep, text) == ids_of(prep, short or digits[-48 - extra :])
    assert max(lengths) < 30_000


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["bert", "t5"])
def test_the_library_reads_little_of_a_long_row(family, side, monkeypatch):
    prep = TextPrep(cases.FAMILIES[family], PADS, 12, side)
    lengths = recorded_lengths(prep, monkeypatch)
    for name, text in long_texts(200_000).items():
        for row in ([text], [text, "a cat"], [[text, *["cat"] * 9_000]]):
            lengths.clear()
            prep.encode(*([part] for part in row))
            assert max(lengths) < 40_000, name
