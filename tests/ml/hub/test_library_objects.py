"""Models of timm, transformers and sentence-transformers that are in memory."""

import numpy as np
import pytest
import timm
import torch
import transformers as tf
from numpy.testing import assert_allclose

import ndspark as nd
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import from_timm, module_copy
from ndspark.spark_ext import Image
from ndspark.spark_ext.types import resizing
from tests.ml.hub import checkpoints
from tests.ml.hub.checkpoints import TEXTS, photo, run


def test_a_timm_model_takes_the_size_that_the_loaders_trained_it_at():
    module = timm.create_model("test_resnet", zero_init_last=False)
    module.fc = torch.nn.Linear(module.num_features, 3)
    stretch = {"crop_pct": 1.0, "crop_mode": "squash", "interpolation": "bilinear"}
    model = nd.export(module, preprocessor={"input_size": (3, 24, 40), **stretch})
    assert (Card.of(model).task_name, Card.of(model).classes) == ("classify", None)

    photos = [photo(70, 50), photo(20, 90), photo(24, 40)]
    files = [Image.from_array(np.asarray(one)).to_bytes() for one in photos]
    loaded = np.stack([resizing.decode_and_measure(file, "", "RGB", (24, 40))[0] for file in files])
    pixels = (loaded / 255 - module.pretrained_cfg["mean"]) / module.pretrained_cfg["std"]
    expected = module.eval()(torch.tensor(pixels).float().permute(0, 3, 1, 2))
    assert_allclose(run(model, photos)["logits"], expected.detach(), atol=1e-3)


def test_a_timm_model_keeps_class_names_only_with_the_head_that_they_name(tmp_path):
    def card(module, example_shape=None):
        return from_timm.of_module(module_copy.for_export(module), None, None, example_shape).card

    checkpoints.timm_model(tmp_path, ["ant", "bee", "cow"])
    module = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    assert card(module).classes == ("ant", "bee", "cow")
    module.reset_classifier(3)
    assert card(module).classes is None
    assert card(timm.create_model("test_resnet", num_classes=1000)).classes is None
    assert card(module, (3, 32, 48)).image.shape == (32, 48)
    assert card(timm.create_model("test_vit", img_size=32)).image.shape == (32, 32)


def test_a_transformers_model_finds_its_tokeniser_and_has_its_present_head(tmp_path):
    checkpoints.bert(tmp_path, tf.BertForMaskedLM)
    module = tf.AutoModelForSequenceClassification.from_pretrained(
        tmp_path, id2label={0: "a", 1: "b"}
    )
    module.classifier = torch.nn.Linear(16, 3)
    settings = module.config.to_dict(), module.config._attn_implementation
    model = nd.export(module.train())
    assert (module.config.to_dict(), module.config._attn_implementation) == settings
    assert (Card.of(model).task_name, Card.of(model).classes) == ("classify", None)
    tokens = checkpoints.tokenizer()(
        TEXTS, padding=True, truncation=True, max_length=40, return_tensors="pt"
    )
    assert_allclose(run(model, TEXTS)["logits"], module.eval()(**tokens).logits.detach(), atol=1e-5)

    module.resize_token_embeddings(100, mean_resizing=False)
    with pytest.raises(nd.UserError, match=r"vocabulary has changed.*preprocessor="):
        nd.export(module)
    with pytest.raises(nd.UserError, match="does not say where its preprocessing is"):
        nd.export(tf.BertModel(tf.BertConfig(vocab_size=9, **checkpoints.SMALL)))


def test_a_sentence_transformer_has_the_settings_that_it_was_given_in_memory(tmp_path):
    module = checkpoints.sentence_model(tmp_path)
    module.max_seq_length = 9
    module.similarity_fn_name = "dot"
    module[1].include_prompt = False
    model = nd.export(module)
    card = Card.of(model)
    assert (card.pooling_skips_prompt, card.prompts, card.similarity) == (True, None, "dot")
    assert_allclose(run(model, TEXTS)["embedding"], module.encode(TEXTS), atol=1e-5)
