"""ONNX from elsewhere gets the positions, the limit and the pooling of the model it came from."""

import numpy as np
import onnx
import pytest
import torch
import transformers as tf
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import ndspark as nd
from ndspark.ml.hub.card import Card
from tests.ml.hub import checkpoints
from tests.ml.hub.checkpoints import SMALL, TEXTS, VOCABULARY, run

WORDS = np.random.default_rng(0).normal(size=(len(VOCABULARY), 16)).astype(np.float32)
POSITIONS = np.random.default_rng(1).normal(size=(42, 16)).astype(np.float32)
PROMPT = {"prompts": {"q": "the cat: "}, "default_prompt_name": "q"}
INPUTS = "int64[N, T] input_ids, int64[N, T] attention_mask"


def parse(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> g {text}')
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def encoder(output="last_hidden_state"):
    """Return ONNX that adds each token's vector to that of its position."""
    return parse(
        f"""({INPUTS}, int64[N, T] position_ids) => (float[N, T, 16] {output}) {{
          a = Gather(words, input_ids) b = Gather(positions, position_ids)
          {output} = Add(a, b) }}""",
        words=WORDS,
        positions=POSITIONS,
    )


def replace_weights(folder, graph, name="model.onnx"):
    (folder / "model.safetensors").unlink()
    (folder / "onnx").mkdir()
    onnx.save(graph, folder / "onnx" / name)


def test_a_sentence_folder_with_only_onnx_embeds_as_it_did_with_weights(tmp_path):
    checkpoints.bert(tmp_path / "encoder", tf.BertModel)
    parts = [
        modules.Transformer(str(tmp_path / "encoder"), max_seq_length=24),
        modules.Pooling(16, ("weightedmean", "lasttoken"), include_prompt=False),
        modules.Dense(32, 6),
        modules.Normalize(),
    ]
    source = SentenceTransformer(modules=parts, truncate_dim=4, **PROMPT)
    source.save(str(tmp_path / "model"), create_model_card=False)
    lent = nd.export(tmp_path / "encoder", preprocessor=tmp_path / "model")
    assert_allclose(run(lent, TEXTS)["embedding"], source.encode(TEXTS), atol=1e-5)

    def same_as_the_graph(module, inputs, outputs):
        ids = inputs[0]["input_ids"]
        outputs["token_embeddings"] = torch.tensor(WORDS[ids] + POSITIONS[: ids.shape[1]])

    source[0].register_forward_hook(same_as_the_graph)
    replace_weights(tmp_path / "model", encoder())
    model = nd.export(tmp_path / "model")
    assert_allclose(run(model, TEXTS)["embedding"], source.encode(TEXTS), atol=1e-5)


def test_a_reranker_folder_with_only_onnx_has_its_prompt_and_its_sigmoid(tmp_path):
    checkpoints.bert(tmp_path / "plain", num_labels=1)
    CrossEncoder(str(tmp_path / "plain"), **PROMPT).save(str(tmp_path / "ranker"))
    graph = parse(
        f"""({INPUTS}) => (float[N, 1] logits) {{
          a = Gather(scores, input_ids) logits = ReduceSum(a, axes) }}""",
        scores=WORDS[:, 0],
        axes=[1],
    )
    replace_weights(tmp_path / "ranker", graph, "model_quantized.onnx")
    total = WORDS[checkpoints.tokenizer()("the cat: a", "b c").input_ids, 0].sum()
    found = run(nd.export(tmp_path / "ranker"), [("a", "b c")])["logits"]
    assert_allclose(found, [[1 / (1 + np.exp(-total))]], atol=1e-6)

    onnx.save(graph, tmp_path / "ranker/model_O3.onnx")
    with pytest.raises(nd.UserError, match="several ONNX files, pass one"):
        nd.export(tmp_path / "ranker")
    chosen = nd.export(tmp_path / "ranker/model_O3.onnx", preprocessor=tmp_path / "ranker")
    assert_allclose(run(chosen, [("a", "b c")])["logits"], found)


def test_roberta_counts_positions_from_after_its_pad_token(tmp_path):
    config = tf.RobertaConfig(vocab_size=len(VOCABULARY), max_position_embeddings=42, **SMALL)
    config.save_pretrained(tmp_path)
    checkpoints.tokenizer().save_pretrained(tmp_path)
    model = nd.export(encoder(), preprocessor=tmp_path)
    onnx.checker.check_model(model, full_check=True)
    for text, states in zip(TEXTS, run(model, TEXTS)["last_hidden_state"], strict=True):
        ids = checkpoints.tokenizer()(text, truncation=True, max_length=40).input_ids
        assert_allclose(states[: len(ids)], WORDS[ids] + POSITIONS[2 : 2 + len(ids)])


def test_the_graph_shows_its_limit_where_no_settings_do(tmp_path):
    checkpoints.tokenizer().save_pretrained(tmp_path)
    assert Card.of(nd.export(encoder(), preprocessor=tmp_path)).text.limit == len(POSITIONS)


def test_a_model_of_two_encoders_is_refused_with_the_way_out(tmp_path):
    text, vision = {"vocab_size": len(VOCABULARY), **SMALL}, {"image_size": 32, **SMALL}
    tf.CLIPModel(tf.CLIPConfig(text_config=text, vision_config=vision)).save_pretrained(tmp_path)
    checkpoints.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(nd.UserError, match="Load one of its two encoders"):
        nd.export(tmp_path)


def test_a_projection_is_preferred_to_the_hidden_states():
    model = parse(
        """(float[N, 3, 4] x) => (float[N, 3, 4] last_hidden_state, float[N, 12] text_embeds) {
          last_hidden_state = Neg(x) text_embeds = Flatten(x) }"""
    )
    outputs = nd.export(model, task="embed").graph.output
    assert [output.name for output in outputs] == ["last_hidden_state", "embedding"]


@pytest.mark.parametrize(
    ("task", "output", "cause"),
    [
        ("embed", "states", "nothing says how they are pooled"),
        ("embed", "logits", "needs one output with 2 axes"),
        ("tokens", "last_hidden_state", "an encoder with no head"),
    ],
)
def test_no_output_is_guessed(task, output, cause):
    with pytest.raises(nd.UserError, match=cause):
        nd.export(encoder(output), task=task)


def test_an_exported_file_cannot_say_where_positions_start(tmp_path):
    checkpoints.tokenizer().save_pretrained(tmp_path)
    onnx.save(nd.export(encoder(), preprocessor=tmp_path), tmp_path / "exported.onnx")
    with pytest.raises(nd.UserError, match="does not say where they start"):
        nd.export(encoder(), preprocessor=tmp_path / "exported.onnx")
