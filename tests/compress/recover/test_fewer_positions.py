"""Distilling a student that has a smaller picture, or fewer tokens, than its teacher."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ndspark.compress.analysis.score import ScoredTensor
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.prepare import flatten
from ndspark.compress.recover.distill import mirroring, optimiser, teaching, training
from ndspark.compress.recover.distill.hidden_states import choose_hidden_states
from ndspark.compress.recover.distill.pairing import matchable_states, paired_vectors
from ndspark.compress.recover.distill.targets import DistillationTargets, HiddenState
from ndspark.ml.tasks.probabilities import softmax_divergence
from ndspark.ml.tasks.smooth_losses import SquaredError
from tests.compress import zoo
from tests.compress.recover.test_crops import pictures

MASKED_MEAN = """
    sizes = Shape(hidden) column = Unsqueeze(real, last) weights = Expand(column, sizes)
    kept = Mul(hidden, weights) total = ReduceSum<keepdims=0>(kept, one)
    count = ReduceSum<keepdims=0>(weights, one) embedding = Div(total, count)"""


def encoder(ending=MASKED_MEAN):
    """Return three blocks of attention with two heads, and a feed-forward branch in each."""
    blocks, shapes = "", {"table": (100, 16)}
    for n in range(3):
        for part, order in (("q", "0, 2, 1, 3"), ("k", "0, 2, 3, 1"), ("v", "0, 2, 1, 3")):
            blocks += f"""{part}{n} = MatMul(x{n}, w{part}{n})
                {part}s{n} = Reshape({part}{n}, heads)
                {part}t{n} = Transpose<perm=[{order}]>({part}s{n}) """
        blocks += f"""scores{n} = MatMul(qt{n}, kt{n}) masked{n} = Add(scores{n}, penalty)
            p{n} = Softmax(masked{n}) mixed{n} = MatMul(p{n}, vt{n})
            back{n} = Transpose<perm=[0, 2, 1, 3]>(mixed{n}) joined{n} = Reshape(back{n}, whole)
            o{n} = MatMul(joined{n}, wo{n}) y{n} = Add(o{n}, x{n})
            u{n} = MatMul(y{n}, wu{n}) t{n} = Tanh(u{n}) d{n} = MatMul(t{n}, wd{n})
            x{n + 1} = Add(d{n}, y{n}) """
        shapes |= {f"w{part}{n}": (16, 16) for part in "qkvo"}
        shapes |= {f"wu{n}": (16, 256), f"wd{n}": (256, 16)}
    weights = {
        name: zoo.normal(*shape, seed=seed) / (1 if name == "table" else (3 * shape[0]) ** 0.5)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    graph = f"""g (int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, 16] embedding)
        <int64[1] one = {{1}}, int64[1] last = {{2}}, int64[2] inner = {{1, 2}},
         int64[4] heads = {{0, 0, 2, 8}}, int64[3] whole = {{0, 0, 16}}, int64 first = {{0}},
         float big = {{1e9}}, float unit = {{1}}> {{
        x0 = Gather(table, input_ids) real = Cast<to=1>(attention_mask) below = Sub(real, unit)
        low = Mul(below, big) penalty = Unsqueeze(low, inner)
        {blocks} hidden = LayerNormalization(x3, gain) {ending} }}"""
    return zoo.build(graph, 18, gain=np.ones(16, np.float32), **weights)


def texts(count, seed=0):
    random = np.random.default_rng(seed)
    ids = [random.integers(1, 100, random.choice([9, 60, 61, 80])) for _ in range(count)]
    return {"input_ids": ids, "attention_mask": [np.ones_like(row) for row in ids]}


def classifier(symmetric=False):
    """Return a small ResNet. With symmetric filters, a mirror image gives the same logits."""
    graph = """g (float[N, 3, 32, 32] x) => (float[N, 6] logits) {
        stem = Conv<pads=[1, 1, 1, 1]>(x, u, b) a = Relu(stem)
        inner = Conv<pads=[1, 1, 1, 1]>(a, v) summed = Add(inner, a) map = Relu(summed)
        pooled = GlobalAveragePool(map) flat = Flatten(pooled) logits = Gemm(flat, w, c) }"""
    filters = {"u": zoo.normal(8, 3, 3, 3) / 3, "v": zoo.normal(8, 8, 3, 3, seed=1) / 6}
    sign = 1 if symmetric else -1
    filters = {name: (one + sign * one[..., ::-1]) / 2 for name, one in filters.items()}
    return zoo.build(graph, 18, b=(8,), w=3 * zoo.normal(8, 6, seed=2), c=(6,), **filters)


def stored(tensor, channel_axis):
    """Return what is stored of a hidden state, with all its channels."""
    channels = tensor.shape[channel_axis]
    state = HiddenState("h", channel_axis, np.zeros(channels), np.eye(channels))
    return DistillationTargets([], [state]).extract({"h": tensor}, np.ones(len(tensor), bool))


@pytest.mark.parametrize("seed", range(8))
def test_a_smaller_map_is_read_as_a_bilinear_resize_would_read_it(seed):
    height, width, own_height, own_width = np.random.default_rng(seed).integers(1, 10, 4).tolist()
    student = torch.from_numpy(zoo.normal(3, 5, own_height, own_width, seed=seed))
    teacher = F.interpolate(student, (height, width), mode="bilinear").numpy()
    found, expected = paired_vectors(student, 1, stored(teacher, 1), 0)
    assert len(found) == 3 * min(height * width, 32)
    np.testing.assert_allclose(found, expected, rtol=2**-10, atol=1e-5)  # It is stored in float16.


def test_fewer_tokens_are_not_matched():
    teacher = zoo.normal(2, 9, 4)
    pair = paired_vectors(torch.from_numpy(teacher[:, :6]), -1, stored(teacher, -1), 0)
    assert [tuple(one.shape) for one in pair] == [(0, 4), (0, 4)]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (classifier(), [("map", 1)]),
        (encoder(), [("kept", -1)]),
        (encoder("embedding = Gather<axis=1>(hidden, first)"), []),
        (  # The tokens reach the output by a second path.
            encoder(
                """mean = ReduceMean(hidden, one) gated = Mul(hidden, mean)
                embedding = Gather<axis=1>(gated, first)"""
            ),
            [],
        ),
    ],
)
def test_what_the_last_pooling_reads_is_matched(model, expected):
    network, ids = flatten(model), np.ones((1, 7), np.int64)
    feeds = {"x": pictures(1, side=32), "input_ids": ids, "attention_mask": ids}
    shapes = Costs.measure(network, {port.name: feeds[port.name] for port in network.input_ports})
    chosen = choose_hidden_states(network, network.outputs, shapes.shapes, {})
    assert [(one.name, one.channel_axis) for one in chosen if one.is_pooled] == expected


def test_merged_tokens_are_trained_through_in_float_and_in_int8():
    model, ids = encoder(), np.random.default_rng(1).integers(1, 100, (60, 70))
    new = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    options = {"keep": 0.6, "budget": "macs", "methods": ["merge-tokens"], "data": texts(112)}
    before = zoo.even_if_failed(model, rows=32, held_out=32, **options)
    result = zoo.even_if_failed(model, rows=32, held_out=32, distill=640, int8=True, **options)
    phases = result.report["distillation"]["phases"]
    assert [phase["precision"] for phase in phases] == ["float", "int8"]
    assert "TopK" in {node.op_type for node in result.model.graph.node}
    (expected,) = zoo.run(model, new)
    errors = [zoo.relative_error(zoo.run(one.model, new)[0], expected) for one in (before, result)]
    assert errors[1] < 0.95 * errors[0]

    # Only the sums before the first merge, and what is pooled, have the teacher's positions.
    states = [HiddenState(name, -1, 0, 0, name == "kept") for name in ("x0", "x3", "kept")]
    targets = DistillationTargets([ScoredTensor("embedding", 1, SquaredError())], states)
    matched = matchable_states(targets, flatten(result.model))
    assert [state.tensor for state in matched] == ["x0", "kept"]


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_small_picture_learns_from_the_full_one_and_from_mirror_images_if_safe(
    symmetric, monkeypatch
):
    mirrored = []
    monkeypatch.setattr(teaching, "_HEAVY_MACS", 0)
    monkeypatch.setattr(
        training, "mirror", lambda feeds: mirrored.append(feeds) or mirroring.mirror(feeds)
    )
    model, rows = classifier(symmetric), pictures(400, side=32)
    rows += np.linspace(-1, 1, 32) * 16 * zoo.normal(400, 3, 1, 1) * (not symmetric)
    options = {"keep": 0.3, "budget": "macs", "methods": ["resolution"], "data": rows[:320]}
    result = zoo.even_if_failed(model, rows=4, held_out=64, distill=1024, **options)
    facts = result.report["distillation"]
    assert facts["views"] == 2  # for four epochs
    assert bool(mirrored) == symmetric
    expected, found = (zoo.run(one, {"x": rows[320:]})[0] for one in (model, result.model))
    assert softmax_divergence(expected, found, 2).mean() < 0.9 * facts["score_before"]


def test_a_mirrored_map_is_turned_back_in_either_layout():
    first = zoo.normal(2, 3, 16, 20)
    feeds = {"first": first, "last": first.transpose(0, 2, 3, 1)}
    mirrored = {name: torch.from_numpy(one) for name, one in mirroring.mirror(feeds).items()}
    np.testing.assert_array_equal(mirrored["first"], first[..., ::-1])
    np.testing.assert_array_equal(mirrored["last"], first[..., ::-1].transpose(0, 2, 3, 1))
    states = [HiddenState("first", 1, 0, 0), HiddenState("last", -1, 0, 0)]
    for name, tensor in mirroring.mirror_back(mirrored, states).items():
        np.testing.assert_array_equal(tensor, feeds[name])


def test_a_large_kernel_is_rotated_along_its_outputs_its_inputs_and_its_taps(monkeypatch):
    """The fourth step is the first in the eigenbasis. Its rotation is a Kronecker product."""
    monkeypatch.setattr(optimiser, "_MAX_ROTATED_SIZE", 8)
    gradients = zoo.normal(4, 3, 5, 2, 2).astype(float)
    kernel = torch.ones(3, 5, 2, 2).double().contiguous(memory_format=torch.channels_last)
    soap = optimiser.SoapOptimiser(kernel)
    for step, gradient in enumerate(gradients):
        soap.step(torch.from_numpy(gradient), learning_rate=float(step == 3))

    by_tap, rotation = gradients.reshape(4, 3, 5, 4), np.ones((1, 1))
    for equation in ("s,sait,sbit->ab", "s,soat,sobt->ab", "s,soia,soib->ab"):
        covariance = np.einsum(equation, 0.95 ** np.arange(3, -1, -1), by_tap, by_tap)
        rotation = np.kron(rotation, np.linalg.eigh(covariance).eigenvectors)
    flat, ages = gradients.reshape(4, -1), np.arange(3, -1, -1)
    mean = 0.1 * 0.9**ages @ flat @ rotation / (1 - 0.9**4)
    squares = np.vstack([flat[:3] ** 2 @ rotation**2, (flat[3] @ rotation) ** 2])
    update = rotation @ (mean / np.sqrt(0.01 * 0.99**ages @ squares / (1 - 0.99**4)))
    np.testing.assert_allclose(1 - kernel.numpy().ravel(), update, atol=1e-9)
