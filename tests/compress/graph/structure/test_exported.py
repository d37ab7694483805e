"""Tiny models of real architectures, as torch's two exporters and tf2onnx write them."""

import io
from collections import Counter

import numpy as np
import onnx
import pytest
import timm
import torch
import transformers

from ndspark.compress.graph.structure import (
    cut_units,
    drop_branch,
    find_branches,
    find_units,
    narrow_sequences,
)
from tests.compress.graph.structure.graphs import (
    assert_same,
    check,
    choose,
    outputs,
    prepare,
    probe,
)

SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 40,
}
RELATIVE = {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 8,
    "share_att_key": True,
    "pooler_hidden_size": 32,
}


class Text(torch.nn.Module):
    def __init__(self, name, **settings):
        super().__init__()
        kind = getattr(transformers, name)
        self.model = kind(kind.config_class(**settings))

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask)[0]


BLOCKS = {("heads", 4): 2, ("neurons", 40): 2}
POOLER = {("neurons", 32): 1}
# How to make it, its sets of units, its branches, and whether it reads one token.
MODELS = {
    "bert": (lambda: Text("BertForSequenceClassification", **SIZES), BLOCKS | POOLER, 4, True),
    "deberta": (
        lambda: Text("DebertaV2ForSequenceClassification", **SIZES, **RELATIVE),
        BLOCKS | POOLER,
        4,
        True,
    ),
    "mpnet": (lambda: Text("MPNetModel", **SIZES), BLOCKS | {("heads", 4): 1}, 4, False),
    "gpt2": (
        lambda: Text(
            "GPT2LMHeadModel",
            vocab_size=32,
            n_embd=32,
            n_layer=2,
            n_head=4,
            n_inner=40,
            use_cache=False,
        ),
        BLOCKS,
        4,
        False,
    ),
    "llama": (
        lambda: Text("LlamaForCausalLM", **SIZES, num_key_value_heads=2, use_cache=False),
        {("heads", 2): 2, ("neurons", 40): 2},
        4,
        False,
    ),
    "vit": (
        lambda: timm.models.VisionTransformer(
            img_size=32, patch_size=8, embed_dim=32, depth=2, num_heads=4, mlp_ratio=1.25
        ),
        BLOCKS,
        4,
        True,
    ),
    "efficientnet": (
        lambda: timm.models.EfficientNet(
            timm.models._efficientnet_builder.decode_arch_def([["ir_r2_k3_s2_e3_c16_se0.25"]]),
            stem_size=8,
            num_features=20,
        ),
        {("channels", count): 1 for count in (8, 24, 2, 16, 48, 4, 20)},
        1,
        False,
    ),
    "densenet": (
        lambda: timm.models.DenseNet(growth_rate=4, block_config=(2, 2)),
        {("channels", 8): 2, ("channels", 16): 4, ("channels", 4): 4},
        0,
        False,
    ),
}


def export(name, opset):
    """Export with the tracing exporter for opset 17, and with dynamo for later ones."""
    torch.manual_seed(0)
    module = MODELS[name][0]().eval()
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    if isinstance(module, Text):
        inputs = {"ids": torch.randint(3, 30, (2, 7)), "mask": torch.ones(2, 7).tril(4).long()}
        axes = {0: "batch", 1: "length"}
    else:
        inputs, axes = {"x": torch.randn(2, 3, 32, 32)}, {0: "batch"}
    arguments, options = tuple(inputs.values()), {"input_names": [*inputs], "opset_version": opset}
    if opset > 17:
        program = torch.onnx.export(
            module, arguments, dynamic_shapes=[axes] * len(inputs), **options
        )
        return prepare(program.model_proto)
    file, free = io.BytesIO(), dict.fromkeys(inputs, axes)
    torch.onnx.export(module, arguments, file, dynamo=False, dynamic_axes=free, **options)
    return prepare(onnx.load_from_string(file.getvalue()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "opset"),
    [
        *((name, 17) for name in MODELS),
        *((name, 18) for name in ("gpt2", "llama", "vit", "efficientnet", "densenet")),
        ("bert", 23),
    ],
)
def test_torch_exports(name, opset):
    _, sets, branches, one_token = MODELS[name]
    model = export(name, opset)
    original = model.clone()
    assert narrow_sequences(model, probe(model)) == one_token
    assert_same(model, original)
    assert Counter(check(model)[0]) == sets

    shapes = probe(model)
    found = find_branches(model, shapes)
    assert len(found) == branches
    cut_units(model, choose(find_units(model, shapes)[0], 1))
    for branch in found[::2]:
        drop_branch(model, branch, np.array(0.5))
        assert not set(branch.layers) & {node.outputs[0].name for node in model.graph}
    assert [one.shape for one in outputs(model)] == [one.shape for one in outputs(original)]


def test_a_tensorflow_export():
    import tensorflow as tf
    import tf2onnx

    random = np.random.default_rng(0)

    def weight(*shape):
        return tf.constant(random.normal(size=shape) / np.prod(shape[:-1]) ** 0.5, tf.float32)

    def dense(x, width):
        return tf.tensordot(x, weight(x.shape[-1], width), 1) + weight(width)

    def network(x):
        x = tf.nn.relu(tf.nn.conv2d(x, weight(3, 3, 3, 6), 1, "SAME") + weight(6))
        x = tf.nn.depthwise_conv2d(x, weight(3, 3, 6, 1), [1, 1, 1, 1], "SAME")
        x *= tf.sigmoid(dense(tf.nn.relu(dense(tf.reduce_mean(x, [1, 2]), 3)), 6))[:, None, None]
        batch = tf.shape(x)[0]
        x = tf.nn.softmax(tf.reshape(dense(x, 8), [batch, 16, 8]))
        q, k, v = (
            tf.transpose(tf.reshape(dense(x, 20), [batch, -1, 5, 4]), [0, 2, 1, 3]) for _ in "qkv"
        )
        mixed = tf.nn.softmax(tf.matmul(q, k, transpose_b=True)) @ v
        x += dense(tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [batch, -1, 20]), 8)
        return (x + dense(tf.nn.relu(dense(x, 12)), 8))[:, 0]

    signature = [tf.TensorSpec([None, 4, 4, 3], name="x")]
    model = prepare(tf2onnx.convert.from_function(tf.function(network), signature, opset=15)[0])
    original = model.clone()
    assert narrow_sequences(model, probe(model))
    assert_same(model, original)
    assert check(model)[0] == [("channels", 6), ("neurons", 3), ("heads", 5), ("neurons", 12)]
    assert [len(one.layers) for one in find_branches(model, probe(model))] == [4, 2]
