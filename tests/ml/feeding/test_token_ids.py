"""Rows of token ids, with and without padding, masks and token types."""

import json
from dataclasses import replace

import pytest

from ndspark import UserError
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.hub.card import Card
from tests.ml.feeding import models
from tests.ml.feeding.models import parsed
from tests.ml.feeding.test_feeder import feed_and_run

TEXT = Card.of(models.text("tokens")).text


def counter(*inputs, task="tokens", text=TEXT):
    """Return a model that gives each token its position, and the sum of each of its `inputs`."""
    ports = ", ".join(f"int64[N,T] {name}" for name in ("input_ids", *inputs))
    sums = ", ".join(f"int64[N] sum_{name}" for name in ("input_ids", *inputs))
    nodes = [f"sum_{n} = ReduceSum<keepdims = 0>({n}, one)" for n in ("input_ids", *inputs)]
    model = parsed(
        f"""({ports}) => (int64[N,T] position, {sums}) {{ {" ".join(nodes)}
        all = Equal(input_ids, input_ids) ones = Cast<to = 7>(all)
        position = CumSum(ones, axis) }}""",
        one=[1],
        axis=1,
    )
    pads = {"input_ids": text.pads["input_ids"]} | dict.fromkeys(inputs, 0)
    Card(task, text=replace(text, pads=pads)).write(model)
    return model


@pytest.mark.parametrize("inputs", [None, "input_ids", {"input_ids": "input_ids"}])
@pytest.mark.parametrize("has_mask", [False, True])
def test_columns_beside_token_ids_are_used(inputs, has_mask):
    cells = {"input_ids": [[1, 5, 6, 7]], "token_type_ids": [[0, 0, 1, 1]], "text": ["w1"]}
    if has_mask:
        cells["attention_mask"] = [[1, 1, 1, 0]]
    outputs, _ = feed_and_run(counter("attention_mask", "token_type_ids"), cells, inputs)
    assert outputs["sum_token_type_ids"].tolist() == [2]
    assert outputs["sum_attention_mask"].tolist() == [3 if has_mask else 4]


def test_a_text_takes_no_mask_from_the_table_and_a_short_mask_is_refused():
    model = counter("attention_mask")
    cells = {"input_ids": [[1, 5]], "attention_mask": [[1]], "sentence": ["w1 w2 w3"]}
    assert Feeder(model, list(cells), "sentence").columns == {"text": "sentence"}
    with pytest.raises(UserError, match=r"'attention_mask' holds a cell of shape \[1\] beside 2"):
        feed_and_run(model, cells, "input_ids")


@pytest.mark.parametrize("task", ["tokens", "language"])
@pytest.mark.parametrize("inputs", [(), ("attention_mask",)])
def test_padding_on_either_side_moves_no_real_token(inputs, task):
    rows = [[1, 5, 0, 6, 0, 0], [0, 0, 1, 5, 0, 6], [0, 1, 5, 0, 6, 0]]
    outputs, batches = feed_and_run(counter(*inputs, task=task), {"ids": rows})
    for row, positions, facts in zip(rows, outputs["position"], Feeder.facts(batches), strict=True):
        assert facts.tokens.tolist() == row
        assert facts.tokens[facts.real].tolist() == [1, 5, 0, 6]
        assert positions[facts.real].tolist() == [1, 2, 3, 4]
    assert sum(batch.mask.sum() for batch in batches) == 12


@pytest.mark.parametrize(
    ("row", "real"),
    [([5, 6, 9, 9], [5, 6]), ([9, 9, 5, 6], [5, 6]), ([9, 5, 9, 6, 9], [9, 5, 9, 6, 9])],
)
def test_an_end_token_that_also_pads_is_real_where_it_stands_alone(row, real):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    end_token = {"id": 9, "content": "w7", "special": True} | flags
    definition = json.loads(TEXT.tokenizer) | {"post_processor": None, "added_tokens": [end_token]}
    text = replace(TEXT, tokenizer=json.dumps(definition), pads={"input_ids": 9})
    _, batches = feed_and_run(counter("attention_mask", task="language", text=text), {"ids": [row]})
    (facts,) = Feeder.facts(batches)
    assert facts.tokens[facts.real].tolist() == real
