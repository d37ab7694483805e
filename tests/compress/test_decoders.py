"""Decoders with a key-value cache are fed from tokens alone, and still generate through it."""

import numpy as np
import onnx
import pytest
import torch
from numpy.testing import assert_allclose

import ndspark as nd
from ndspark.compress import compress
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.prepare import prepare
from ndspark.ml.feeding.feeder import Feeder
from tests.compress import decoders, zoo
from tests.compress.decoders import Generator
from tests.ml.hub import checkpoints

PROMPT = np.stack([row[:6] for row in decoders.texts(3, seed=1)])
DATA = {"input_ids": decoders.texts(48)}
pytestmark = pytest.mark.filterwarnings("ignore:::torch", "ignore:::transformers")


@pytest.fixture(scope="module")
def source():
    return decoders.llama()


@pytest.fixture(scope="module")
def flat(source):
    return decoders.by_torch(source)


@pytest.fixture(scope="module")
def switched(source, flat):
    return decoders.merged(flat, decoders.by_torch(source, cached=False))


def generated(model, source):
    """Check each step against the whole text with no cache, and return the error from torch's."""
    generator = Generator(model)
    ids, logits = generator.generate(PROMPT, 8)
    uncached = generator.step(ids)[0]
    # The last bit of a sum may flip an activation's rounding, at a few positions.
    errors = np.linalg.norm(logits - uncached, axis=-1) / np.linalg.norm(uncached, axis=-1)
    assert np.median(errors[:, len(PROMPT[0]) :]) < 1e-5 and errors.max() < 0.05
    return zoo.relative_error(logits, source(torch.from_numpy(ids)).logits.detach())


@pytest.mark.parametrize(("make", "layers"), [(decoders.llama, 15), (decoders.gpt2, 10)])
def test_all_products_of_both_branches_come_out_of_the_if_and_no_output_changes(make, layers):
    source = make()
    network = prepare(decoders.merged(*(decoders.by_torch(source, c) for c in (True, False))))
    assert [layer.skip_reason for layer in find_layers(network)] == [None] * layers
    assert generated(network.to_model(), source) < 1e-6


def test_a_decoder_with_a_switch_is_cut_and_quantised(switched, source):
    result = compress(switched, keep=0.8, methods=["prune"], precision=["int4"], data=DATA)
    report = result.report
    assert report["after"]["parameters"] <= 0.8 * report["before"]["parameters"]
    assert (report["output"], report["score"], report["no_gradient"]) == ("logits", "kl", [])
    assert any(
        "part of the output" in one["reason"] or "If" in one["reason"] for one in report["left"]
    )
    assert result.model.graph.input == switched.graph.input
    assert result.model.graph.output == switched.graph.output
    assert generated(result.model, source) < 0.4


def test_a_decoder_is_factorised_and_gets_int8(flat, source):
    table, _, keys, values, *_ = (layer.name for layer in find_layers(prepare(flat)))
    result = compress(flat, only=[table, values], force={keys: 0.9}, int8=True, data=DATA)
    layers = zoo.layers(result)
    assert layers[keys]["method"] == "svd" and layers[values]["precision"] == "int8"
    assert generated(result.model, source) < 0.4


def test_the_copy_that_transformers_makes_of_a_tied_table_is_stored_once(source):
    model = decoders.by_transformers(source)
    assert sum(a.size == decoders.TOKENS * 64 for a in zoo.stored(model).values()) == 8
    result = compress(model, precision=["int4"], data=DATA)
    packed = [a for a in zoo.stored(result.model).values() if a.ndim == 3 and a.dtype == np.uint8]
    assert len(packed) == 15 == sum(n.op_type == "MatMulNBits" for n in result.model.graph.node)
    assert generated(result.model, source) < 0.2


def test_texts_of_several_lengths_share_a_batch_and_give_torchs_logits(flat, source, tmp_path):
    source.config.save_pretrained(tmp_path)
    (tokenizer := checkpoints.tokenizer()).save_pretrained(tmp_path)
    model, texts = nd.export(flat, task="language", preprocessor=tmp_path), checkpoints.TEXTS[:3]
    feeder = Feeder(model, ["text"])
    (batch,) = feeder.batches({"text": texts}, 16)
    found = feeder.gather([batch], [{"logits": zoo.run(model, batch.feeds)[0]}])["logits"]
    for text, logits in zip(texts, found, strict=True):
        expected = source(torch.tensor([tokenizer(text).input_ids])).logits[0]
        assert_allclose(logits, expected.detach(), atol=1e-5)


def test_positions_skip_padding_on_the_left(flat):
    cells = {"input_ids": np.array([[0, 0, 5, 6]]), "attention_mask": np.array([[0, 0, 1, 1]])}
    (batch,) = Feeder(flat, list(cells)).batches(cells)
    assert_allclose(batch.feeds["position_ids"], [[0, 0, 0, 1]])
    assert batch.feeds["past_key_values.1.value"].shape == (1, decoders.HEADS, 0, decoders.SIZE)


def test_max_drop_says_how_a_bare_decoder_gets_its_perplexity(flat):
    with pytest.raises(nd.UserError, match="export MODEL --task language"):
        compress(flat, max_drop=5, data=DATA)


def test_a_decoder_that_takes_one_token_a_step_is_refused(flat):
    model = onnx.ModelProto.FromString(flat.SerializeToString())
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1
    with pytest.raises(nd.UserError, match=r"length of 1.*multi_token_decode"):
        compress(model, precision=["int4"], data=DATA)
