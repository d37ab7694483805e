"""Small tokenisers of each family, awkward rows, and the tokens that tokenizers 0.23 gives them.

Run as a script on 0.23, this module writes `tokens_of_0_23.json` and `offsets_of_0_23.json`. It
calls the library directly, so they owe nothing to ndspark. Run it again only after adding a case.
"""

import json
import random
import string
from pathlib import Path

import tokenizers

EXPECTED = Path(__file__).with_name("tokens_of_0_23.json")
EXPECTED_OFFSETS = Path(__file__).with_name("offsets_of_0_23.json")

LIMITS = [(None, "right"), (9, "right"), (10, "left")]
TEXTS = [
    "",
    " \t\n",
    "The cat sat",
    "  it's  12.5%, THE\tend ",
    "Café cafe\u0301 İ ﬁ 東京 🙂",
    "the [SEP] cat</s> <mask> sat<s>",
    "a\u2e43b a\u166db",  # Unicode has made the first of these punctuation, and the second not.
    *("a" + "," * count for count in range(5, 10)),  # just below, at and just above each limit
]
WORD_LISTS = [[], [""], ["The", "", "cats", " ", "sat"], ["a b", "</s>", "é東", "it's"], ["a"] * 11]
# Texts of these lengths make each of a pair the longer one, by little, by much, and not at all.
PAIRS = [
    ("a" + "," * a, "b" + "." * b) for a, b in [(0, 0), (0, 9), (9, 1), (5, 5), (6, 5), (2, 3)]
]
PAIRS += [("", ""), ("", "the cat"), (["the", "cats"], []), (["cats"] * 4, ["", "sat"] * 3)]
ROWS = [(text, None) for text in TEXTS + WORD_LISTS] + PAIRS


def awkward_texts(count, most_parts):
    """Return random texts of many scripts, with accents, emoji and every kind of white space."""
    parts = [
        "the",
        "cat",
        "Paris",
        "Zürich",
        "cafe\u0301",
        "İzmir",
        "ﬁne",
        "東京",
        "한국어",
        "🙂",
        "½",
    ]
    parts += ["a☃b", "…", ",", "it's", "``", "12.5%", "ΟΔΟΣ", "हिन्दी", "\u200b", "|", "#"]
    spaces = [" "] * 8 + ["", "", "  ", "\n", " \n ", "\t", "\u00a0"]
    rng = random.Random(most_parts)
    lengths = [rng.randint(1, most_parts) for _ in range(count)]
    return ["".join(rng.choice(parts) + rng.choice(spaces) for _ in range(n)) for n in lengths]


SPECIAL = ["<s>", "</s>", "<unk>", "<mask>", "[SEP]"]
LETTERS = [*string.ascii_letters, *string.digits, *",.'é東"]
MERGES = [["t", "h"], ["th", "e"], ["a", "t"], ["c", "at"]]
# A byte-level tokeniser writes the 188 printable bytes as themselves, and the others from U+0100.
BYTE_LETTERS = [chr(n) for n in (*range(33, 127), *range(161, 173), *range(174, 256 + 68))]


def numbered(tokens):
    return {token: index for index, token in enumerate(SPECIAL + tokens)}


def word_piece(*more):
    tokens = [*LETTERS, *(f"##{letter}" for letter in LETTERS), "the", "cat", *more]
    return {
        "type": "WordPiece",
        "vocab": numbered(tokens),
        "unk_token": "<unk>",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }


def bpe(alphabet, space, **settings):
    merges = [*MERGES, [space, "cat"]]
    vocabulary = numbered(alphabet + [left + right for left, right in merges])
    return {"type": "BPE", "vocab": vocabulary, "merges": merges, **settings}


def unigram():
    pieces = [*SPECIAL, "▁the", "▁cat", "▁a", "at", "▁", *LETTERS]
    scores = [[piece, -1 - index / 8] for index, piece in enumerate(pieces)]
    return {"type": "Unigram", "vocab": scores, "unk_id": SPECIAL.index("<unk>")}


def template(single, pair):
    """Return a post-processor from patterns such as "<s> A </s> B:1", where ":1" is a type id."""

    def part(word):
        name, _, type_id = word.partition(":")
        kind = "Sequence" if name in ("A", "B") else "SpecialToken"
        return {kind: {"id": name, "type_id": int(type_id or 0)}}

    return {
        "type": "TemplateProcessing",
        "single": [part(word) for word in single.split()],
        "pair": [part(word) for word in pair.split()],
        "special_tokens": {
            name: {"id": name, "ids": [index], "tokens": [name]}
            for index, name in enumerate(SPECIAL)
        },
    }


def bert_normalizer(lowercase):
    settings = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
    return {"type": "BertNormalizer", "lowercase": lowercase, **settings}


def byte_level(prefix_space):
    return {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True}


def metaspace(scheme, split):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def in_turn(*steps):
    return {"type": "Sequence", "pretokenizers": steps}


def added_token(index, content, **settings):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": index, "content": content, "special": True} | flags | settings


def definition(model, normalizer=None, pre_tokenizer=None, post_processor=None, more_tokens=()):
    """Return the text of a tokenizer.json."""
    added = [added_token(i, name, lstrip=name == "<mask>") for i, name in enumerate(SPECIAL)]
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [*added, *more_tokens],
            "normalizer": normalizer,
            "pre_tokenizer": pre_tokenizer,
            "post_processor": post_processor,
            "model": model,
        }
    )


BERT_SPLIT = {"type": "BertPreTokenizer"}
ROBERTA_TEMPLATE = {
    "type": "RobertaProcessing",
    "cls": ["<s>", 0],
    "sep": ["</s>", 1],
    "trim_offsets": True,
    "add_prefix_space": False,
}
FALLBACK_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
FAMILIES = {
    "bert": definition(
        word_piece(),
        bert_normalizer(lowercase=True),
        BERT_SPLIT,
        template("<s> A [SEP]", "<s> A [SEP] B:1 [SEP]:1"),
    ),
    "mpnet": definition(
        word_piece(), bert_normalizer(lowercase=False), BERT_SPLIT, ROBERTA_TEMPLATE
    ),
    "roberta": definition(bpe(BYTE_LETTERS, "Ġ"), None, byte_level(True), ROBERTA_TEMPLATE),
    "gpt2": definition(bpe(BYTE_LETTERS, "Ġ"), None, byte_level(False), byte_level(True)),
    "smollm": definition(
        bpe(BYTE_LETTERS, "Ġ"),
        pre_tokenizer=in_turn(
            {"type": "Punctuation", "behavior": "Contiguous"},
            {"type": "Digits", "individual_digits": True},
            byte_level(False),
        ),
    ),
    "t5": definition(
        unigram(),
        {"type": "NFKC"},
        in_turn({"type": "WhitespaceSplit"}, metaspace("always", split=True)),
        template("A </s>", "A </s> B </s>"),
    ),
    "llama": definition(
        bpe([*LETTERS, "▁", *FALLBACK_BYTES], "▁", byte_fallback=True, unk_token="<unk>"),
        pre_tokenizer=metaspace("first", split=False),
        post_processor=template("<s> A", "<s> A <s>:1 B:1"),
    ),
}


def replacing(pattern, content, *steps):
    replace = {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}
    return {"type": "Sequence", "normalizers": [replace, *steps]}


# The further tokenisers here differ from those above only in how they normalise and split a text.
OFFSET_FAMILIES = FAMILIES | {
    "deberta": definition(
        unigram(), replacing(r"\s{2,}|[\n\t]", " ", {"type": "NFC"}), metaspace("always", True)
    ),
    "albert": definition(
        unigram(),
        replacing("``", '"', {"type": "NFKD"}, {"type": "StripAccents"}, {"type": "Lowercase"}),
        in_turn({"type": "WhitespaceSplit"}, metaspace("always", split=True)),
    ),
    "llama 2": definition(
        json.loads(FAMILIES["llama"])["model"],
        replacing(" ", "▁", {"type": "Prepend", "prepend": "▁"}),
    ),
    "whole words": definition(
        {"type": "WordLevel", "vocab": numbered(["the", "cat", ","]), "unk_token": "<unk>"},
        pre_tokenizer={"type": "Whitespace"},
    ),
}
OFFSET_TEXTS = [*TEXTS[:5], "\n<unk> ``a  ☃b \n 한국어, ½"]


def offsets_of_the_library(family, text):
    tokenizer = tokenizers.Tokenizer.from_str(OFFSET_FAMILIES[family])
    return tokenizer.encode(text, add_special_tokens=False).offsets


# These read the space before a word, and add none themselves.
READ_SPACES = ("gpt2", "smollm")


def after_spaces(words):
    """Return words as a byte-level tokeniser reads them with `add_prefix_space`."""
    return [word if word in ("", " ", *SPECIAL) else f" {word}" for word in words]


def tokens_of_the_library(family, limit, side):
    """Return, for each of `ROWS`, its ids, its type ids, its word ids and whether it was cut."""
    whole = tokenizers.Tokenizer.from_str(FAMILIES[family])
    limited = tokenizers.Tokenizer.from_str(FAMILIES[family])
    if limit:
        limited.enable_truncation(limit, direction=side)
    results = []
    for text, pair in ROWS:
        is_words = isinstance(text, list)
        if is_words and family in READ_SPACES:
            text, pair = after_spaces(text), pair and after_spaces(pair)
        row = limited.encode(text, pair, is_pretokenized=is_words)
        cut = len(row) < len(whole.encode(text, pair, is_pretokenized=is_words))
        words = [-1 if word is None else word for word in row.word_ids] if is_words else None
        results.append([row.ids, row.type_ids, words, cut])
    return results


if __name__ == "__main__":
    assert tokenizers.__version__.startswith("0.23.")
    lines = []
    for family in FAMILIES:
        for limit, side in LIMITS:
            results = json.dumps(tokens_of_the_library(family, limit, side), separators=(",", ":"))
            lines.append(f'"{family} {limit} {side}": {results}')
    EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    lines = []
    for family in OFFSET_FAMILIES:
        offsets = [offsets_of_the_library(family, text) for text in OFFSET_TEXTS]
        lines.append(f'"{family}": {json.dumps(offsets, separators=(",", ":"))}')
    EXPECTED_OFFSETS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
