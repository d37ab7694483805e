"""Bring the card of a model that an older release exported up to date, before it is saved again."""

import json
from dataclasses import replace

import onnx

from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting.tokens import with_limit
from ndspark.spark_ext.errors import UserError


def with_current_card(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model if its stored tokeniser cuts and pads, and else a copy in which it does.

    Release 0.2 stored those settings only beside the tokeniser, where other programs do not look.
    """
    card = Card.of(model)
    if card is None or card.text is None:
        return model
    try:
        text = with_limit(card.text, card.text.limit)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise UserError("the model's tokeniser is damaged. Export the model again.") from None
    if json.loads(text.tokenizer) == json.loads(card.text.tokenizer):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    replace(card, text=text).write(copy)
    return copy
