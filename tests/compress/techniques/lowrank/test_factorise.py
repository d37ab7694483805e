"""Factorisations and the statistics that they use, against onnxruntime and closed forms."""

import functools

import numpy as np
import pytest
import scipy.linalg

from ndspark.compress.analysis.influence import Influence, PositionWeighting
from ndspark.compress.analysis.moments import Moments, merge_moments
from ndspark.compress.analysis.moments_collector import MomentsCollector
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.editor import apply_edits
from ndspark.compress.graph.footprint import Change
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.patches import Patches, channels_last
from ndspark.compress.graph.prepare import prepare
from ndspark.compress.recover.refit import dense
from ndspark.compress.techniques.lowrank import factorisations
from ndspark.compress.techniques.lowrank.decomposition import Decomposer
from ndspark.compress.techniques.lowrank.factorisations import Factorisation
from ndspark.compress.techniques.lowrank.nodes import write_factors
from ndspark.compress.techniques.lowrank.technique import solve_shape_only
from ndspark.compress.techniques.lowrank.vbmf import vbmf_rank
from ndspark.compress.techniques.lowrank.whitened_layer import WhitenedLayer
from tests.compress import zoo

GEOMETRIES = {
    "plain": ((12, 10, 3, 3), "pads=[1, 1, 1, 1]"),
    "uneven": ((12, 10, 3, 2), "pads=[2, 0, 1, 1], strides=[2, 3], dilations=[2, 1]"),
    "same_upper": ((12, 10, 4, 3), 'auto_pad="SAME_UPPER", strides=[2, 2]'),
    "same_lower": ((12, 10, 2, 4), 'auto_pad="SAME_LOWER"'),
    "valid": ((12, 10, 1, 5), 'auto_pad="VALID"'),
    "pointwise": ((12, 10, 1, 1), "strides=[2, 2], pads=[1, 0, 0, 1]"),
    "grouped": ((24, 8, 3, 3), "group=2, pads=[1, 1, 1, 1]"),
    "1d": ((12, 10, 5), "dilations=[2], pads=[3, 1], strides=[2]"),
    "3d": ((12, 10, 2, 3, 3), "pads=[0, 1, 1, 1, 1, 0], strides=[1, 2, 1]"),
}


def convolution(geometry, weight=None):
    shape, options = GEOMETRIES[geometry]
    axes = ", ".join("DHW"[: len(shape) - 2])
    channels = 16 if "group" in options else 10
    model = zoo.build(
        f"""g (float[N, {channels}, {axes}] x) => (float[N, C, {axes.lower()}] y)
        {{ y = Conv<{options}>(x, w, b) }}""",
        w=shape if weight is None else weight,
        b=shape[:1],
    )
    x = 1 + zoo.normal(24, channels, *(9, 8, 7)[: len(shape) - 2]).cumsum(axis=-1)
    network = prepare(model)
    return network, find_layers(network)[0], {"x": x}


def moments_of(network, layer, tensors, original=None):
    collector = MomentsCollector(network, layer, 10**6, [0])
    collector.add(tensors, np.ones(len(tensors["x"]), bool), original)
    return collector.result()


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_patches_times_the_weight_are_the_convolution(geometry):
    network, layer, feeds = convolution(geometry)
    (y,) = zoo.run(network.to_model(), feeds)
    patches = Patches(layer, network.nodes[0], feeds["x"])
    assert patches.shape == (len(y), *y.shape[2:])
    chosen = np.arange(0, y[:, 0].size, 3)
    matrix = layer.read_weight(network).reshape(layer.groups, layer.outputs, -1)
    found = patches.at(chosen) @ matrix.mT + network.array("b").reshape(layer.groups, 1, -1)
    expected = channels_last(layer, y).reshape(-1, layer.groups, layer.outputs).swapaxes(0, 1)
    np.testing.assert_allclose(found, expected[:, chosen], atol=1e-4)
    means = patches.means(np.ones(patches.shape, bool))
    every = patches.at(np.arange(y[:, 0].size)).reshape(layer.groups, len(y), -1, layer.patch_size)
    np.testing.assert_allclose(means, every.mean(axis=2), atol=1e-5)


def composed(layer, choice):
    """Multiply random factors out into one ONNX weight, by another route than the solver's."""
    random = np.random.default_rng(1)
    whole = None
    for factor in factorisations.factor_shapes(layer, choice):
        kernel = [size if axis in factor.axes else 1 for axis, size in enumerate(layer.kernel)]
        part = random.normal(size=(layer.groups, factor.outputs, factor.inputs, *kernel))
        if whole is None:
            whole = part
        elif factor.depthwise:
            whole = whole * part
        else:
            whole = (part[:, :, :, None] * whole[:, None]).sum(axis=2)
    return np.float32(whole.reshape(-1, layer.inputs, *layer.kernel))


def factorise(network, whitened, choice, max_steps):
    """Return the network with one layer factorised, and the error that the fit reports."""
    fitted = Decomposer(whitened.layer, whitened.objective).fit(choice, max_steps)
    edit = functools.partial(write_factors, whitened.layer, choice, whitened.to_weights(fitted))
    return apply_edits(network, edit), fitted.error


CASES = [
    (geometry, method)
    for geometry in GEOMETRIES
    for method in factorisations.methods_for(convolution(geometry)[1])
]


@pytest.mark.parametrize("with_rows", [True, False])
@pytest.mark.parametrize(("geometry", "method"), CASES)
def test_a_planted_factorisation_is_recovered(geometry, method, with_rows):
    choice = Factorisation(method, (3, 4) if method == "tucker2" else (3,))
    network, layer, feeds = convolution(geometry, composed(convolution(geometry)[1], choice))
    moments = moments_of(network, layer, feeds) if with_rows else None
    whitened = WhitenedLayer(layer, layer.read_weight(network), moments, None)
    changed, _ = factorise(network, whitened, choice, max_steps=200)
    (found,) = zoo.run(changed.to_model(), feeds)
    (expected,) = zoo.run(network.to_model(), feeds)
    assert found.shape == expected.shape
    # cp's ridge shrinks its terms by 3e-4, and by more where they are not orthogonal.
    assert zoo.relative_error(found, expected) < (3e-3 if method == "cp" else 2e-5)


@pytest.mark.parametrize(("geometry", "method"), CASES)
def test_predicted_costs_are_those_of_the_rewritten_graph(geometry, method):
    network, layer, feeds = convolution(geometry)
    choice = Factorisation(method, (3, 5) if method == "tucker2" else (3,))
    row = {"x": feeds["x"][:1]}
    changed = apply_edits(network, solve_shape_only(choice, network, layer))
    weights = zoo.parameters(changed.to_model()) - len(network.array("b"))
    assert weights == factorisations.count_parameters(layer, choice)
    costs = Costs.measure(network, row)
    assert costs.layer_macs(layer, Change()) == costs.total_macs
    predicted_macs = costs.layer_macs(layer, factorisations.layer_change(layer, choice))
    assert predicted_macs == Costs.measure(changed, row).total_macs


def matrix_layer():
    model = zoo.build(
        "g (float[N, 12] x) => (float[N, 9] y) { y = Gemm(x, w, b) }", w=zoo.normal(12, 9), b=(9,)
    )
    network = prepare(model)
    mixing = np.eye(12, dtype=np.float32) + zoo.normal(12, 12, seed=1) / 4
    return network, find_layers(network)[0], 3 + zoo.normal(20_000, 12) @ mixing


@pytest.mark.parametrize("rank", [1, 4])
def test_svd_reaches_the_least_weighted_output_error(rank):
    network, layer, x = matrix_layer()
    basis = np.linalg.qr(zoo.normal(9, 9, seed=2))[0]
    values = np.float32(np.arange(1, 10))
    influence = Influence((basis * values @ basis.T)[None], 1.0, 1.0, PositionWeighting())
    whitened = WhitenedLayer(
        layer, layer.read_weight(network), moments_of(network, layer, {"x": x}), influence
    )
    changed, error = factorise(network, whitened, Factorisation("svd", (rank,)), max_steps=0)
    (found,) = zoo.run(changed.to_model(), {"x": x})
    (y,) = zoo.run(network.to_model(), {"x": x})
    root = scipy.linalg.sqrtm(np.float64(basis * values @ basis.T))
    least = (scipy.linalg.svdvals((y - y.mean(axis=0)) @ root)[rank:] ** 2).sum()
    np.testing.assert_allclose((((found - y) @ root) ** 2).sum(), least, rtol=1e-4)
    estimate = error * whitened.whole_loss
    np.testing.assert_allclose(estimate, least / len(x), rtol=2e-3)


def test_a_refit_undoes_a_linear_distortion_of_the_inputs():
    network, layer, x = matrix_layer()
    (original,) = zoo.run(network.to_model(), {"x": x})
    distorted = {"x": x @ (np.eye(12, dtype=np.float32) + zoo.normal(12, 12, seed=5) / 20) + 0.3}
    (now,) = zoo.run(network.to_model(), distorted)
    moments = moments_of(network, layer, {**distorted, "y": now}, original)
    changed = apply_edits(network, dense(network, layer, moments, None))
    assert zoo.relative_error(now, original) > 0.1
    assert zoo.relative_error(zoo.run(changed.to_model(), distorted)[0], original) < 1e-3


def test_merged_moments_keep_their_precision_far_from_zero():
    rows, drifts = 1000 + zoo.normal(1, 900, 5), zoo.normal(1, 900, 3, seed=1)
    total = None
    for part in (slice(0, 7), slice(7, 500), slice(500, 900)):
        total = merge_moments(
            total,
            Moments.from_patches(rows[:, part].copy(), drifts[:, part], np.ones(900, "f4")[part]),
        )
    expected = np.cov(np.float64(np.concatenate([rows[0], drifts[0]], axis=1)).T, bias=True)
    np.testing.assert_allclose(total.scatter[0] / 900, expected[:5, :5], atol=1e-4)
    np.testing.assert_allclose(total.drift_scatter[0] / 900, expected[5:, :5], atol=1e-4)


@pytest.mark.parametrize("rank", [0, 1, 5, 12])
def test_vbmf_finds_a_planted_rank(rank):
    matrix = zoo.normal(40, rank, seed=1) @ zoo.normal(rank, 90, seed=2) + 0.3 * zoo.normal(40, 90)
    assert vbmf_rank(matrix) == vbmf_rank(matrix.T) == rank


def test_batch_norm_is_folded_without_changing_the_outputs():
    model, feeds = zoo.resnet(), {"x": zoo.normal(3, 3, 8, 8)}
    folded = prepare(model).to_model()
    assert "BatchNormalization" not in {node.op_type for node in folded.graph.node}
    np.testing.assert_allclose(zoo.run(folded, feeds)[0], zoo.run(model, feeds)[0], atol=1e-5)


@pytest.mark.parametrize("layer", ["MatMul(x, w)", "Gemm<alpha=0.5, beta=2.0>(x, w, b)"])
def test_batch_norm_is_folded_into_a_matrix(layer):
    norm = {name: 1 + zoo.weight((9,), seed) for seed, name in enumerate("ghmv")}
    model = zoo.build(
        f"g (float[N, 12] x) => (float[N, 9] y) "
        f"{{ z = {layer} y = BatchNormalization(z, g, h, m, v) }}",
        **{"w": (12, 9), "b": (9,), **norm},
    )
    folded, feeds = prepare(model).to_model(), {"x": zoo.normal(5, 12)}
    assert [node.op_type for node in folded.graph.node] == ["Gemm"]
    np.testing.assert_allclose(zoo.run(folded, feeds)[0], zoo.run(model, feeds)[0], atol=1e-5)
