"""Bring the card of a model that an older release exported up to date, before it is saved again."""

import json
from dataclasses import replace

import onnx

from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting.tokens import with_limit
from ndspark.spark_ext.errors import UserError


def with_truncation(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model if its stored tokeniser cuts long texts, and else a copy in which it does.

    Release 0.2 stored the limit only beside the tokeniser, where other programs do not look for it.
    """
    card = Card.of(model)
    if card is None or card.text is None or card.text.limit is None:
        return model
    try:
        if json.loads(card.text.tokenizer).get("truncation"):
            return model
    except (ValueError, AttributeError, RecursionError):
        raise UserError("the model's tokeniser is damaged. Export the model again.") from None
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    replace(card, text=with_limit(card.text, card.text.limit)).write(copy)
    return copy
