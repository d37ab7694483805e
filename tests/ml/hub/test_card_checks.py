"""A card with an impossible value is refused by name, and no picture is enlarged past reason."""

import json
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest

from ndspark import UserError
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.pixels import ImagePrep
from tests.ml.feeding import models

VALUES = [None, True, -1, 0.5, float("nan"), 10**400, "\ud800", [], [[]], [-1, -1], {"a": 1}]


def with_field(model, section, name, value):
    (entry,) = model.metadata_props
    card = json.loads(entry.value)
    (card[section] if section else card)[name] = value
    entry.value = json.dumps(card)
    return model


@pytest.mark.parametrize(
    ("section", "name", "value"),
    [
        ("", "version", "1"),
        ("", "version", 0),
        ("", "classes", "ab"),
        ("", "classes", [1, 2]),
        ("text", "limit", True),
        ("text", "limit", 2**64),
        ("text", "pads", {"attention_mask": 0}),
        ("text", "pads", {"input_ids": -1}),
        ("text", "pads", {"input_ids": 0, "attention_mask": 1}),
        ("text", "lower", "false"),
        ("image", "size", [10**5, 10**5]),
        ("image", "crop", [4.5, 4]),
        ("image", "pad_to", [2, 2]),
        ("image", "scale", 0),
        ("image", "std", [1, 1]),
        ("image", "std", [1e-300] * 3),
        ("image", "mean", [0, float("inf"), 0]),
        ("image", "fill", [0, 0, 256]),
        ("image", "mask", "pixel_values"),
    ],
)
def test_an_impossible_value_is_named(section, name, value):
    model = models.detector() if section == "image" else models.text("embed")
    with pytest.raises(UserError, match=f"damaged.*{name}"):
        Card.of(with_field(model, section, name, value))


@pytest.mark.parametrize("section", ["", "text", "image"])
def test_no_value_of_any_field_gives_another_error(section):
    def build():
        return models.detector() if section == "image" else models.text("embed")

    cell = PIL.Image.new("RGB", (5, 3)) if section == "image" else "w1 w2"
    card = json.loads(build().metadata_props[0].value)
    refused = 0
    for name in card[section] if section else card:
        for value in VALUES:
            try:
                Feeder(with_field(build(), section, name, value), ["c"]).batches({"c": [cell]})
            except UserError:
                refused += 1
    assert refused > 0.8 * len(VALUES) * len(card[section] if section else card)


def test_deep_nesting_is_refused():
    model = models.detector()
    model.metadata_props[0].value = "[" * 100_000 + "]" * 100_000
    with pytest.raises(UserError, match="damaged"):
        Card.of(model)


@pytest.mark.parametrize(
    ("section", "name", "value", "cause"),
    [
        ("text", "tokenizer", "{}", "cannot read the model's tokeniser"),
        ("text", "limit", 1, "leaves no room"),
        ("text", "pads", {"input_ids": 22}, "up to 22, and the model embeds only 22"),
        ("image", "size", [5, 4], r"pixels \[batch, 3, 5, 4\]"),
    ],
)
def test_a_card_that_does_not_fit_is_refused_before_any_row(section, name, value, cause):
    model = models.detector() if section == "image" else models.text("embed")
    with pytest.raises(UserError, match=cause):
        Feeder(with_field(model, section, name, value), ["c"])


def test_pictures_are_not_fed_raw_because_the_card_names_another_input():
    model = with_field(models.detector(), "image", "input", "pixels")
    with pytest.raises(UserError, match="'pixels', which is no input"):
        Feeder(model, ["c"]).batches({"c": [PIL.Image.new("RGB", (4, 4))]})


def test_a_scale_that_makes_all_pixels_equal_is_refused():
    with pytest.raises(UserError, match="cannot tell apart"):
        Card.of(with_field(models.detector(), "image", "scale", 1e-60))


def test_a_fixed_length_too_large_to_pad_to_is_refused():
    with pytest.raises(UserError, match="1,048,576 tokens"):
        Feeder(models.text("embed", f"N,{2**24}"), ["c"])


def test_only_a_card_that_sets_a_new_field_has_version_2():
    model = models.detector()
    card = Card.of(model)
    assert "reduce_labels" not in model.metadata_props[0].value
    assert json.loads(model.metadata_props[0].value)["version"] == 1
    card = replace(card, image=replace(card.image, reduce_labels=True))
    card.write(model)
    assert json.loads(model.metadata_props[0].value)["version"] == 2
    assert Card.of(model) == card


@pytest.mark.parametrize(
    ("prep", "cause"),
    [
        (ImagePrep("shortest", (224, 224)), "the limit is 1 to 80,000,000"),
        (ImagePrep("cover", (224, 224), pad_to=(300, 300)), "the limit is 1 to 80,000,000"),
        (ImagePrep(pad_to=(300, 300)), "pads to only 300"),
    ],
)
def test_a_thin_strip_that_cannot_be_prepared_is_a_bad_row(prep, cause):
    with pytest.raises(UserError, match=cause):
        prep.prepare(PIL.Image.new("RGB", (1_700, 1)))


def test_a_thin_strip_within_a_larger_crop_is_not_enlarged_whole():
    strip = np.zeros((1, 1_000_000), np.uint8)  # at 200 rows it would take 40 GB
    strip[:, 499_990:500_010] = 255
    prep = ImagePrep("shortest", (200, 200), crop=(224, 224), mean=(0,), std=(1,))
    (pixels,) = prep.prepare(PIL.Image.fromarray(strip))["pixel_values"]
    np.testing.assert_allclose(pixels, np.pad(np.ones((200, 224)), [(12, 12), (0, 0)]))


def test_a_tall_strip_is_not_widened_before_it_is_shortened():
    strip = PIL.Image.new("L", (1, 1_000_000), 255)  # at 2,000 columns it would take 2 GB
    prep = ImagePrep("exact", (4, 2_000), mean=(0,), std=(1,))
    np.testing.assert_allclose(prep.prepare(strip)["pixel_values"], np.ones((1, 4, 2_000)))
