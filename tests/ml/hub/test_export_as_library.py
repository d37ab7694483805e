"""An export gives what the outermost call of its library gives, where that is more than a trace."""

import json

import numpy as np
import pytest
import torch
import transformers as tf
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import ndspark as nd
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import check, from_transformers, pictures, rewrites
from ndspark.ml.hub.exporting.checkpoint import Checkpoint
from ndspark.ml.hub.exporting.samples import feed
from tests.ml.hub import checkpoints
from tests.ml.hub.checkpoints import SMALL, TEXTS, VOCABULARY, run

SIZES = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 64, **SMALL}
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def save(folder, kind, **settings):
    config = kind.config_class(**settings)
    return checkpoints.save(folder, kind, config, checkpoints.tokenizer(model_max_length=64))


def alone(source, texts, output="logits"):
    """Return one of the model's outputs for each text, with no padding."""
    rows = [checkpoints.tokenizer()(text, truncation=True, max_length=64) for text in texts]
    return [source(torch.tensor([row.input_ids]))[output][0] for row in rows]


def run_untraced(folder, texts):
    """Run the function that would be traced on a padded batch. Tracing takes seconds."""
    loaded = from_transformers.load(Checkpoint(folder), None, None)
    rewrites.make_traceable(loaded.model)
    (output,) = check.run_source(loaded, feed(loaded.card, texts)).values()
    return output


def test_big_bird_attends_sparsely_to_the_long_rows_of_a_batch(tmp_path):
    sparse = {"block_size": 4, "num_random_blocks": 2, "sep_token_id": 3, "num_hidden_layers": 2}
    source = save(tmp_path, tf.BigBirdForSequenceClassification, **SIZES | sparse)
    letters = np.random.default_rng(0).choice(list("abcdefgh"), 70)
    texts = [" ".join(letters[:count]) for count in (70, 47, 35, 34, 3)]  # 36 tokens are short.
    expected = alone(source, texts)
    model = nd.export(tmp_path)
    assert_allclose(run(model, texts)["logits"], expected, atol=1e-4)
    assert not Card.of(model).text.never_pad
    assert not np.allclose(alone(source, texts[:1]), expected[:1], atol=1e-2)  # It is now dense.


BART = {"d_model": 16, "init_std": 0.3, "max_position_embeddings": 64}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 2}
WITH_ENDS = ["a cat", "the [SEP] dog [SEP] sat on a mat", "no"]


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (tf.BartForSequenceClassification, BART),
        (tf.MBartForSequenceClassification, BART),
        (tf.T5ForSequenceClassification, T5 | {"decoder_start_token_id": 0}),
    ],
)
def test_rows_with_unequal_numbers_of_end_tokens_are_classified(kind, sizes, tmp_path):
    tokens = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "eos_token_id": 3}
    source = save(tmp_path, kind, **sizes, **tokens)
    if kind is tf.BartForSequenceClassification:
        found = run(nd.export(tmp_path), WITH_ENDS)["logits"]
    else:
        found = run_untraced(tmp_path, WITH_ENDS)
    assert_allclose(found, alone(source, WITH_ENDS), atol=1e-4)


def test_a_decoder_with_no_pad_token_is_classified_by_its_end_token(tmp_path):
    source = save(tmp_path, tf.LlamaForSequenceClassification, **SIZES)
    checkpoints.tokenizer(pad_token=None, eos_token="[SEP]").save_pretrained(tmp_path)
    assert_allclose(run_untraced(tmp_path, TEXTS), alone(source, TEXTS), atol=1e-4)


def test_a_bare_decoder_is_embedded_by_its_last_token(tmp_path):
    source = save(tmp_path, tf.LlamaModel, **SIZES)
    expected = [states[-1] for states in alone(source, TEXTS, "last_hidden_state")]
    assert_allclose(run_untraced(tmp_path, TEXTS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "output"),
    [
        (tf.CLIPTextModelWithProjection, "text_embeds"),
        (tf.CLIPTextModel, "pooler_output"),
        (tf.DPRContextEncoder, "pooler_output"),
        (tf.DPRQuestionEncoder, "pooler_output"),
    ],
)
def test_an_embedding_is_what_the_saved_class_projects_or_pools(kind, output, tmp_path):
    source = save(tmp_path, kind, **SIZES, projection_dim=6, eos_token_id=3)
    assert_allclose(run_untraced(tmp_path, TEXTS), alone(source, TEXTS, output), atol=1e-4)


def test_a_reranker_has_its_prompt_and_its_activation(tmp_path):
    checkpoints.bert(tmp_path / "plain", num_labels=1)
    prompts = {"prompts": {"rank": "rank: "}, "default_prompt_name": "rank"}
    source = CrossEncoder(str(tmp_path / "plain"), max_length=24, **prompts)
    source.save(str(tmp_path / "ranker"))
    found = run(nd.export(tmp_path / "ranker"), PAIRS)["logits"]
    assert_allclose(found[:, 0], source.predict(PAIRS), atol=1e-5)


def test_an_activation_that_is_not_a_torch_layer_is_never_imported(tmp_path):
    checkpoints.bert(tmp_path, sentence_transformers={"activation_fn": "torch.hub.get_dir"})
    with pytest.raises(nd.UserError, match=r"names the activation torch\.hub\.get_dir"):
        nd.export(tmp_path)


def test_an_embedder_whose_pooling_sees_no_text_is_refused(tmp_path):
    save(tmp_path / "decoder", tf.LlamaModel, **SIZES)
    parts = [modules.Transformer(str(tmp_path / "decoder")), modules.Pooling(16, "cls")]
    SentenceTransformer(modules=parts).save(str(tmp_path / "model"), create_model_card=False)
    with pytest.raises(nd.UserError, match="sees nothing that follows"):
        nd.export(tmp_path / "model")


def test_a_model_whose_mask_lets_padding_through_is_never_padded(tmp_path):
    source = save(tmp_path, tf.ConvBertForSequenceClassification, **SIZES, embedding_size=16)
    model = nd.export(tmp_path)
    assert Card.of(model).text.never_pad
    found = [run(model, [text])["logits"][0] for text in TEXTS]
    assert_allclose(found, alone(source, TEXTS), atol=1e-4)


@pytest.mark.parametrize(
    ("branch", "cause"), [(1500, "differ from the source's"), (9000, "past 9,000 tokens")]
)
def test_code_that_changes_its_path_on_long_texts_is_refused(branch, cause, tmp_path, monkeypatch):
    def doubled_when_long(self, input_ids, attention_mask):
        states = self.embeddings.word_embeddings(input_ids) * attention_mask[..., None]
        total = states.sum(1, keepdim=True) * (2 if input_ids.shape[1] > branch else 1)
        return tf.modeling_outputs.BaseModelOutput(last_hidden_state=total)

    monkeypatch.setattr(tf.BertModel, "forward", doubled_when_long)
    config = tf.BertConfig(**SIZES | {"max_position_embeddings": 20_000})
    checkpoints.save(tmp_path, tf.BertModel, config, checkpoints.tokenizer())
    with pytest.raises(nd.UserError, match=cause):
        nd.export(tmp_path)


@pytest.mark.parametrize("setting", ["do_reduce_labels", "reduce_labels", "do_nothing"])
def test_a_processor_says_whether_masks_count_from_1(setting, tmp_path):
    settings = {"image_processor_type": "SegformerImageProcessor", "size": 32, setting: True}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    prep, _ = pictures.of_checkpoint(Checkpoint(tmp_path), channels=3, masked=False)
    assert prep.reduce_labels == (setting != "do_nothing")
