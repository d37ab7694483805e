"""The card, and its tokens and pixels against those of the source libraries."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import PIL.Image
import pytest
import timm
import transformers as tf

from ndspark import UserError
from ndspark.ml.hub.card import KEY, Card
from ndspark.ml.hub.exporting import pictures, tokens
from ndspark.ml.hub.pixels import ImagePrep
from tests.ml.hub import checkpoints

FROZEN = Path(__file__).parent / "frozen" / "card_v1.json"
SIZES = np.random.default_rng(0).integers(20, 300, (25, 2)).tolist()


def carrying(text):
    model = onnx.ModelProto()
    model.metadata_props.add(key=KEY, value=text)
    return model


def test_a_card_of_version_1_opens():
    card = Card.of(carrying(FROZEN.read_text()))
    assert (card.task_name, card.classes) == ("classify", ("no", "yes"))
    assert card.text.encode(["The cat"]).cells["input_ids"][0].tolist() == [2, 7, 8, 3]
    assert card.image.prepare(checkpoints.photo(20, 30))["pixel_values"].shape == (3, 8, 8)
    model = carrying("replaced")
    pickle.loads(pickle.dumps(card)).write(model)
    assert Card.of(model) == card


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"version": 3}', "Upgrade"), ("[", "damaged"), ('{"version": 1, "task": "x"}', "damaged")],
)
def test_a_newer_or_damaged_card_is_refused(text, cause):
    with pytest.raises(UserError, match=cause):
        Card.of(carrying(text))


def test_cuts_are_counted_and_tokens_know_their_words():
    source = checkpoints.tokenizer()
    prep = tokens.describe(source, tokens.caller(source, 6), inputs=["input_ids"], limit=6)
    assert prep.encode(["a " * n for n in (0, 3, 4, 5, 900)]).cut.tolist() == [0, 0, 0, 1, 1]
    assert prep.encode(["a", "a a"], ["b b", "b b"]).cut.tolist() == [False, True]
    assert prep.encode([["the", "dog"]]).words[0].tolist() == [-1, 0, 1, 1, 1, -1]


def assert_same_pixels(prep, process):
    for size in SIZES:
        photo = checkpoints.photo(*size)
        for name, ours in prep.prepare(photo).items():
            gap = np.abs(ours - np.asarray(process(photo)[name][0])) * min(prep.std) / prep.scale
            assert gap.max() < 1e-3, size


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(3, 64, 64), (3, 48, 80)])
def test_pixels_are_timms(mode, size):
    settings = {"crop_mode": mode, "input_size": size, "crop_pct": 0.9}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=settings)
    assert_same_pixels(*pictures.of_timm(model))


@pytest.mark.parametrize("kind", ["ViT", "ConvNext", "CLIP", "Bit", "DeiT", "MobileViT", "Detr"])
def test_pixels_are_transformers(kind):
    small = {"size": {"shortest_edge": 80, "longest_edge": 133}} if kind == "Detr" else {}
    processor = getattr(tf, f"{kind}ImageProcessorPil")(**small)
    assert_same_pixels(*pictures.of_transformers(processor, 3, kind == "Detr"))


def test_a_thin_strip_is_not_enlarged_whole():
    strip = np.zeros((1, 1_000_000, 3), np.uint8)  # at 224 rows it would take 150 GB
    strip[:, 499_990:500_010] = 255
    prep = ImagePrep("shortest", (224, 224), crop=(224, 224))
    np.testing.assert_allclose(prep.prepare(PIL.Image.fromarray(strip))["pixel_values"], 1)


def test_a_setting_that_cannot_be_reproduced_is_named():
    with pytest.raises(UserError, match="keep_aspect_ratio"):
        pictures.of_transformers(tf.DPTImageProcessorPil(keep_aspect_ratio=True), 3, False)
