"""Each task's export gives what its library gives, on other inputs than the export's own check."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import timm
import tokenizers
import torch
import transformers as tf
from numpy.testing import assert_allclose

import ndspark as nd
from ndspark.ml import graph
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.sources import resolve
from tests.ml.answering.columns import assert_same_masks, assert_same_objects
from tests.ml.hub import checkpoints
from tests.ml.hub.checkpoints import SMALL, TEXTS, VOCABULARY, photo, run


@pytest.fixture(autouse=True)
def own_cache_and_no_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("NDSPARK_CACHE", str(tmp_path / "cache"))
    with torch.no_grad():
        yield


def tokens(*texts, limit=40):
    settings = {"padding": True, "truncation": True, "return_tensors": "pt"}
    return checkpoints.tokenizer()(*texts, max_length=limit, **settings)


def test_a_classifier_is_exported_once_and_reads_texts_and_pairs(tmp_path, cli):
    folder, out = tmp_path / "bert", tmp_path / "model.onnx"
    source = checkpoints.bert(folder, id2label={0: "bad", 1: "good", 2: "so-so"})
    facts = cli("export", folder, "--out", out, "--json").json
    assert (facts["task"], facts["classes"]) == ("classify", ["bad", "good", "so-so"])
    assert "classes    3 (bad; good; so-so)" in cli("inspect", out).out
    model = onnx.load(out)
    onnx.checker.check_model(model, full_check=True)
    assert b"site-packages" not in out.read_bytes()
    assert "IsNaN" not in facts["operators"]
    assert_allclose(run(model, TEXTS)["logits"], source(**tokens(TEXTS)).logits, atol=1e-5)
    paired = run(model, list(zip(TEXTS, TEXTS[::-1], strict=True)))["logits"]
    assert_allclose(paired, source(**tokens(TEXTS, TEXTS[::-1])).logits, atol=1e-5)

    code = "import sys; from ndspark.ml.hub.sources import resolve\n"
    code += "print(resolve(sys.argv[1]), 'torch' in sys.modules)"
    copy = shutil.copytree(folder, tmp_path / "copy")
    hit = subprocess.check_output([sys.executable, "-c", code, copy], text=True)
    assert hit.split() == [resolve(folder), "False"]

    assert cli("inspect", folder, "--json").json["classes"] == facts["classes"]
    onnx.save(
        graph.op.Softmax("x").to_onnx({"x": np.ones((2, 3), np.float32)}), tmp_path / "s.onnx"
    )
    assert cli("merge", folder, tmp_path / "s.onnx", "--out", tmp_path / "merged.onnx").code == 0
    (shares,) = run(onnx.load(tmp_path / "merged.onnx"), TEXTS).values()
    assert_allclose(shares, source(**tokens(TEXTS)).logits.softmax(-1), atol=1e-5)
    joined = cli("loss", "cross_entropy", "--model", folder, "--out", tmp_path / "l.onnx", "--json")
    assert {"input_ids", "label"} < {port["name"] for port in joined.json["inputs"]}

    card = Card.of(model)
    stored = tokenizers.Tokenizer.from_str(card.text.tokenizer)
    assert stored.encode(TEXTS[3]).ids == tokens(TEXTS[3]).input_ids[0].tolist()
    assert card.text.encode(TEXTS).cut.tolist() == [False, False, False, True]
    del model.metadata_props[:]
    assert Card.of(nd.export(model, preprocessor=folder)) == card
    assert Card.of(nd.export(model, preprocessor=out)) == card
    assert Card.of(model) is None
    with pytest.raises(nd.UserError, match="needs one output with 3 axes"):
        nd.export(model, task="tokens")


def test_token_labels_stop_at_the_positions_that_the_model_has(tmp_path):
    config = tf.RobertaConfig(vocab_size=len(VOCABULARY), max_position_embeddings=42, **SMALL)
    source = checkpoints.save(tmp_path / "ner", tf.RobertaForTokenClassification, config)
    checkpoints.tokenizer(model_input_names=["input_ids", "attention_mask"]).save_pretrained(
        tmp_path / "words"
    )
    model = nd.export(tmp_path / "ner", preprocessor=tmp_path / "words")
    card = Card.of(model)
    assert (card.task_name, card.text.limit, card.classes) == ("tokens", 40, None)
    assert_allclose(run(model, TEXTS)["logits"], source(**tokens(TEXTS)).logits, atol=1e-5)


def test_a_language_model_gives_logits_for_each_position(tmp_path):
    config = tf.LlamaConfig(vocab_size=len(VOCABULARY), max_position_embeddings=40, **SMALL)
    source = checkpoints.save(tmp_path / "lm", tf.LlamaForCausalLM, config, checkpoints.tokenizer())
    model = nd.export(tmp_path / "lm")
    assert Card.of(model).task_name == "language"
    for text, logits in zip(TEXTS, run(model, TEXTS)["logits"], strict=True):
        alone = source(tokens([text]).input_ids).logits[0]
        assert_allclose(logits[: len(alone)], alone, atol=1e-4)


def test_embeddings_have_the_sources_prompt_limit_and_pooling(tmp_path):
    expected = checkpoints.sentence_model(tmp_path).encode(TEXTS)
    assert_allclose(run(nd.export(tmp_path / "model"), TEXTS)["embedding"], expected, atol=1e-5)

    first = nd.export(tmp_path / "encoder")
    states = tf.BertModel.from_pretrained(tmp_path / "encoder")(**tokens(TEXTS)).last_hidden_state
    assert_allclose(run(first, TEXTS)["embedding"], states[:, 0], atol=1e-5)

    # ONNX from elsewhere ends at the hidden states.
    hidden = first.graph.node.pop().input[0]
    first.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(hidden, 1, ["b", "n", 16]))
    del first.metadata_props[:]
    bare = graph.rename(first, {hidden: "last_hidden_state"})
    pooled = nd.export(bare, task="embed", preprocessor=tmp_path / "model")
    assert_allclose(run(pooled, TEXTS)["embedding"], expected, atol=1e-5)
    assert Card.of(pooled).prompts == Card.of(nd.export(tmp_path / "model")).prompts == {"q": "q: "}
    with pytest.raises(nd.UserError, match="nothing says how they are pooled"):
        nd.export(bare, task="embed", preprocessor=tmp_path / "encoder")

    (tmp_path / "model/2_Dense/model.safetensors").rename(
        tmp_path / "model/2_Dense/pytorch_model.bin"
    )
    with pytest.raises(nd.UserError, match="2_Dense has no weights in safetensors"):
        nd.export(tmp_path / "model")


def test_a_timm_model_keeps_its_transform_and_names(tmp_path):
    source = checkpoints.timm_model(tmp_path / "net", ["ant", "bee", "cow"])
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(source))
    photos = [photo(201, 333), photo(90, 61), photo(160, 160)]
    model = nd.export(tmp_path / "net")
    assert Card.of(model).classes == ("ant", "bee", "cow")
    expected = source(torch.stack([transform(one) for one in photos]))
    assert_allclose(run(model, photos)["logits"], expected, atol=1e-4)


def test_a_segmenter_gives_a_map_of_logits(tmp_path):
    sizes = {"depths": [1], "sr_ratios": [2], "hidden_sizes": [8], "patch_sizes": [7]}
    sizes |= {"strides": [4], "num_attention_heads": [1], "mlp_ratios": [1]}
    config = tf.SegformerConfig(num_encoder_blocks=1, decoder_hidden_size=8, num_labels=3, **sizes)
    processor = tf.SegformerImageProcessorPil(size={"height": 32, "width": 48})
    source = checkpoints.save(
        tmp_path / "m", tf.SegformerForSemanticSegmentation, config, processor
    )
    photos = [photo(70, 50), photo(33, 90), photo(32, 48)]
    model = nd.export(tmp_path / "m")
    assert Card.of(model).task_name == "segment"
    expected = source(**processor(photos, return_tensors="pt")).logits
    assert_allclose(run(model, photos)["logits"], expected, atol=1e-5)
    assert_same_masks(model, source, processor, photos)


def test_a_detector_gives_its_processors_boxes_for_photos_of_any_size(tmp_path):
    backbone = tf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = tf.DetrConfig(backbone_config=backbone, d_model=32, num_queries=5, **sizes)
    processor = tf.DetrImageProcessorPil(size={"shortest_edge": 40, "longest_edge": 64})
    source = checkpoints.save(tmp_path / "m", tf.DetrForObjectDetection, config, processor)
    photos = [photo(70, 50), photo(33, 90), photo(40, 40)]
    model = nd.export(tmp_path / "m")
    found = run(model, photos)
    outputs = source(**processor(photos, return_tensors="pt"))
    for name, values in found.items():
        expected = [row[name] for row in processor.post_process_object_detection(outputs, 0.0)]
        assert_allclose(values, np.stack(expected), atol=1e-5)
    assert list(found) == ["boxes", "scores", "labels"]
    with pytest.raises(nd.UserError, match="has 3 names, and the model scores 2"):
        nd.export(source, preprocessor=processor, classes=["none", "cat", "dog"])
    assert_same_objects(model, source, processor, photos)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_modules(folder):
    (folder / "modules.json").write_text('[{"name": "0", "path": "", "type": "own.Module"}]')


FAULTS = {
    "does not unpickle": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    "repository's own code": lambda f: edit(
        f / "config.json", model_type="own", auto_map={"AutoModel": "own.Model"}
    ),
    "names the class own.Module": write_modules,
    "has no tokeniser": lambda f: (f / "tokenizer.json").unlink(),
    "config.json is not JSON": lambda f: (f / "config.json").write_text("{"),
    "does none of the tasks": lambda f: edit(
        f / "config.json", architectures=["BertForQuestionAnswering"]
    ),
    "SafetensorError": lambda f: (f / "model.safetensors").write_bytes(b"cut"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_what_cannot_be_exported_gets_one_line(cause, tmp_path, cli):
    checkpoints.bert(tmp_path / "m")
    FAULTS[cause](tmp_path / "m")
    outcome = cli("export", tmp_path / "m", "--out", tmp_path / "m.onnx")
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert cause in outcome.err
    assert not (tmp_path / "m.onnx").exists()


@pytest.mark.parametrize(
    ("kind", "task", "cause"),
    [
        (tf.BertModel, "classify", "no weights for classifier.bias"),
        (tf.BertForSequenceClassification, "tokens", "trained as a BertForSequence"),
        (tf.BertForMaskedLM, "language", "no causal language model"),
        (tf.BertModel, "clasify", "Did you mean 'classify'"),
    ],
)
def test_a_task_that_the_model_was_not_trained_for_is_refused(kind, task, cause, tmp_path):
    checkpoints.bert(tmp_path / "m", kind)
    with pytest.raises(nd.UserError, match=cause):
        nd.export(tmp_path / "m", task=task)


def test_a_trace_that_loses_the_mask_is_refused(tmp_path, monkeypatch):
    forward = tf.BertModel.forward

    def unmasked_when_traced(self, input_ids=None, attention_mask=None, **rest):
        if torch.compiler.is_exporting():
            attention_mask = torch.ones_like(attention_mask)
        return forward(self, input_ids, attention_mask, **rest)

    monkeypatch.setattr(tf.BertModel, "forward", unmasked_when_traced)
    checkpoints.bert(tmp_path / "m")
    with pytest.raises(nd.UserError, match="differ from the source's"):
        nd.export(tmp_path / "m")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    checkpoints.bert(tmp_path / "m")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(nd.UserError, match=r"needs transformers.*\[hub\]"):
        nd.export(tmp_path / "m")
