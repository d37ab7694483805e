"""Describe a library's tokeniser as a `TextPrep`, and check on samples that the two agree."""

import json
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import samples
from ndspark.ml.hub.exporting.checkpoint import NO_CODE, Checkpoint
from ndspark.ml.hub.exporting.samples import Row
from ndspark.ml.hub.text import FIELDS, TextPrep
from ndspark.spark_ext.errors import UserError

Tokenize = Callable[[Any], Any]  # a library's function from one `Row` to model inputs by name

_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model", "*.spm")
_NO_LIMIT = 10**9  # transformers gives a model with no length limit a limit above this.
_MAX_SAMPLE_WORDS = 2**14


def present(checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint has a tokeniser."""
    if checkpoint.tokenizer is not None or (checkpoint.card and checkpoint.card.text):
        return True
    return any(any(checkpoint.folder.glob(pattern)) for pattern in _TOKENIZER_FILES)


def load(checkpoint: Checkpoint) -> Any:
    """Load the checkpoint's tokeniser with transformers, running none of the checkpoint's code."""
    import transformers

    if checkpoint.tokenizer is not None:
        return checkpoint.tokenizer
    # With no files, transformers would silently make a tokeniser with an empty vocabulary.
    if not present(checkpoint):
        raise UserError(
            f"{checkpoint.name} has no tokeniser. "
            "Name a hub model or a folder that has it with --preprocessor, or preprocessor=."
        )
    settings = checkpoint.read("tokenizer_config.json")
    if settings.get("auto_map") and not hasattr(transformers, settings.get("tokenizer_class", "")):
        raise UserError(f"its tokeniser needs the repository's own code, {NO_CODE}.")
    return transformers.AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)


def positions(model: Any) -> int | None:
    """Return how many tokens a torch model has position embeddings for, or None if unknown."""
    if table := _offset_position_table(model):
        return len(table.weight) - first_position(model)
    return getattr(config_of(model), "max_position_embeddings", None)


def config_of(model: Any) -> Any:
    """Return the settings of the outermost transformers model in a torch module, if it has one."""
    configs = (getattr(module, "config", None) for module in model.modules())
    return next((config for config in configs if hasattr(config, "get_text_config")), None)


def first_position(model: Any) -> int:
    """Return the position that a torch model gives a text's first token."""
    table = _offset_position_table(model)
    return int(table.padding_idx) + 1 if table else 0


def _offset_position_table(model: Any) -> Any:
    """Return the table of a model such as RoBERTa, whose positions follow the padding index."""
    for name, module in model.named_modules():
        is_table = name.endswith("position_embeddings") and hasattr(module, "weight")
        if is_table and getattr(module, "padding_idx", None) is not None:
            return module
    return None


def limit(*limits: int | None) -> int | None:
    """Return the lowest of several length limits, ignoring the values that mean "no limit"."""
    return min((int(n) for n in limits if n and 0 < n < _NO_LIMIT), default=None)


def for_model(
    source: Checkpoint, position_count: int | None, accepted: Collection[str]
) -> tuple[TextPrep, Tokenize]:
    """Describe the source's tokeniser for a torch model, and return its own call beside that.

    The model has this many positions, if that is known, and takes the inputs `accepted`.
    """
    if source.card and source.card.text:
        import torch

        stored = source.card.text
        pads = {"attention_mask": 0} | stored.pads
        pads = {name: pads[name] for name in FIELDS if name in pads and name in accepted}
        prep = replace(stored, pads=pads, never_pad=False)
        card = Card(None, text=with_limit(prep, limit(stored.limit, position_count)))

        def by_card(row: Row) -> Any:
            return {name: torch.tensor(ids) for name, ids in samples.feed(card, [row]).items()}

        assert card.text
        return card.text, by_card
    tokenizer = load(source)
    length = limit(tokenizer.model_max_length, position_count)
    tokenize = caller(tokenizer, length)
    inputs = {*tokenize("a"), "attention_mask"} & set(accepted)
    return describe(tokenizer, tokenize, inputs=inputs, limit=length), tokenize


def with_limit(prep: TextPrep, length: int | None) -> TextPrep:
    """Return `prep` with this limit, and with a tokenizer.json that cuts texts and pads batches.

    ndspark reads only `limit` and `pads`. Their copies are for those who serve without ndspark.
    If padding would change the model's outputs, the tokeniser does not pad.
    """
    truncation = None
    if length is not None:
        truncation = {
            "direction": prep.cut_side.capitalize(),
            "max_length": length,
            "strategy": "LongestFirst",
            "stride": 0,
        }
    definition = json.loads(prep.tokenizer)
    added_tokens = {token["id"]: token["content"] for token in definition.get("added_tokens", ())}
    padding = {
        "strategy": "BatchLongest",
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": prep.pads["input_ids"],
        "pad_type_id": prep.pads.get("token_type_ids", 0),
        "pad_token": added_tokens.get(prep.pads["input_ids"], "[PAD]"),
    }
    can_pad = "attention_mask" in prep.inputs and not prep.never_pad
    definition |= {"padding": padding if can_pad else None, "truncation": truncation}
    tokenizer = json.dumps(definition, separators=(",", ":"), ensure_ascii=False)
    return replace(prep, tokenizer=tokenizer, limit=length)


def describe(
    tokenizer: Any,
    tokenize: Tokenize,
    *,
    inputs: Collection[str],
    limit: int | None,
    prompt: str = "",
    pairs: bool = True,
) -> TextPrep:
    """Return a `TextPrep` that gives the model `inputs` the same tokens as `tokenize` does.

    `tokenizer` is the transformers tokeniser behind `tokenize`. `pairs` says whether `tokenize`
    takes pairs of texts, which are then checked too.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(
            f"its tokeniser, {type(tokenizer).__name__}, is written in Python, and an export "
            "can carry only those of the tokenizers library."
        )
    pads = {
        "input_ids": _pad_id(tokenizer),
        "attention_mask": 0,
        "token_type_ids": tokenizer.pad_token_type_id,
    }
    described = TextPrep(
        tokenizer=tokenizer.backend_tokenizer.to_str(),
        pads={name: pads[name] for name in FIELDS if name in inputs},
        cut_side=tokenizer.truncation_side,
        prompt=prompt,
    )
    base = with_limit(described, limit)
    long = samples.long_text(min(limit or _NO_LIMIT, _MAX_SAMPLE_WORDS) + 1)
    rows: list[Row] = [*samples.TEXTS, long]
    if pairs:
        rows += [samples.TEXTS[:2], (samples.TEXTS[3], long), (long, samples.TEXTS[3])]
    expected = [tokenize(row) for row in rows]
    # A library may strip a text or lower its case before the tokeniser sees it, so try each way.
    for strip, lower in ((False, False), (True, False), (False, True), (True, True)):
        prep = replace(base, strip=strip, lower=lower)
        if all(_agrees(prep, row, tokens) for row, tokens in zip(rows, expected, strict=True)):
            return prep
    raise UserError(
        f"its tokeniser, {type(tokenizer).__name__}, does more than its tokenizer.json says (a "
        "chat template, split_special_tokens or code of its own), so an export would get other "
        "tokens."
    )


def check_words(prep: TextPrep, tokenize: Tokenize) -> None:
    """Refuse a tokeniser under which a list of words gets other tokens than its sentence does.

    The sentence may start with a space, as it does when RoBERTa is trained on lists of words.
    """
    sentence = " ".join(samples.WORDS)
    ids = prep.encode([list(samples.WORDS)]).cells["input_ids"][0]
    expected = [np.ravel(tokenize(lead + sentence)["input_ids"]) for lead in ("", " ")]
    if not any(np.array_equal(ids, one) for one in expected):
        raise UserError(
            "its tokeniser gives a list of words other tokens than the sentence that they make, "
            "so its labels would not line up with words. Name another with --preprocessor."
        )


def caller(tokenizer: Any, limit: int | None, prompt: str = "", lower: bool = False) -> Tokenize:
    """Return the function with which transformers tokenises a text or a pair after a prompt."""

    def tokenize(row: Row) -> Any:
        first, *second = _texts_of(row)
        texts = [text.lower() if lower else text for text in (prompt + first, *second)]
        return tokenizer(*texts, truncation=bool(limit), max_length=limit, return_tensors="pt")

    return tokenize


def _pad_id(tokenizer: Any) -> int:
    """Return the token to pad with. Decoders such as GPT-2 have none, and use their end token."""
    for token_id in (tokenizer.pad_token_id, tokenizer.eos_token_id):
        if token_id is not None:
            return token_id
    return 0


def _texts_of(row: Row) -> tuple[str, ...]:
    return row if isinstance(row, tuple) else (row,)


def _agrees(prep: TextPrep, row: Row, expected: Any) -> bool:
    """Return whether `prep` gives a row the `expected` tokens, for each input that both have."""
    columns = [[text] for text in _texts_of(row)]
    cells = prep.encode(*columns).cells
    return all(
        np.array_equal(cells[name][0], np.ravel(expected[name]))
        for name in cells
        if name in expected
    )
