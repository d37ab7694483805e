"""The losses against torch and scikit-learn, and `attach`."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import mean_pinball_loss
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from ndspark.ml import losses
from ndspark.ml.graph import op
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.model.loading import load_model
from ndspark.ml.graph.running.runtime import make_session
from ndspark.spark_ext.errors import UserError
from tests import outside
from tests.ml.metrics.measuring import parsed

ROOT = Path(__file__).parents[2]
RNG = np.random.default_rng(0)
SCORES, TARGETS, WEIGHT = RNG.normal(size=(7, 4)) * 3, RNG.normal(size=(7, 4)), RNG.random(7)
CLASSES, BITS = RNG.integers(0, 4, 7), RNG.integers(0, 2, (7, 4))
PROBABILITIES = np.vstack([np.eye(4)[:2], RNG.dirichlet(np.ones(4), 5)])


def unreduced(function, **keywords):
    return partial(function, reduction="none", **keywords)


def torch_kl(scores, probabilities):
    return F.kl_div(scores.log_softmax(1), probabilities, reduction="none").sum(1)


def torch_hinge(scores, bits):
    return F.margin_ranking_loss(scores, 0 * scores, 2 * bits - 1, margin=1, reduction="none")


# Each case has a loss, its keywords, labels, and torch's unreduced form of the same loss.
CASES = [
    ("squared", {}, TARGETS, unreduced(F.mse_loss)),
    ("absolute", {}, TARGETS, unreduced(F.l1_loss)),
    ("huber", {"delta": 1.5}, TARGETS, unreduced(F.huber_loss, delta=1.5)),
    ("quantile", {"q": 0.8}, TARGETS, lambda p, y: 0.8 * F.relu(y - p) + 0.2 * F.relu(p - y)),
    ("hinge", {}, BITS * 1.0, torch_hinge),
    ("log_loss", {}, PROBABILITIES, unreduced(F.binary_cross_entropy_with_logits)),
    ("focal", {}, BITS * 1.0, sigmoid_focal_loss),
    (
        "focal",
        {"alpha": None, "gamma": 0.5},
        PROBABILITIES,
        partial(sigmoid_focal_loss, alpha=-1, gamma=0.5),
    ),
    ("cross_entropy", {}, CLASSES, unreduced(F.cross_entropy)),
    ("cross_entropy", {}, PROBABILITIES, unreduced(F.cross_entropy)),
    ("kl", {}, PROBABILITIES, torch_kl),
]
CLASSIFICATION_CASES = [case for case in CASES if case[2] is not TARGETS]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "keywords", "label", "reference"), CASES)
def test_against_torch(name, keywords, label, reference, dtype):
    loss, tolerance = partial(getattr(losses, name), **keywords), 20 * np.finfo(dtype).eps
    scores = SCORES.astype(dtype)
    terms = reference(torch.tensor(scores, dtype=torch.float64), torch.tensor(label)).numpy()
    weights = np.broadcast_to(WEIGHT, terms.T.shape).T
    for actual, expected in [
        (loss(scores, label, reduction="none"), terms),
        (loss(scores, label, reduction="sum"), terms.sum()),
        (loss(scores, label), terms.mean()),
        (loss(scores, label, WEIGHT, reduction="none"), terms * weights),
        (loss(scores, label, weight=WEIGHT), np.average(terms, weights=weights)),
    ]:
        np.testing.assert_allclose(
            actual, expected.astype(dtype), tolerance, tolerance, strict=True
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "keywords", "label", "reference"), CLASSIFICATION_CASES)
def test_extreme_logits(name, keywords, label, reference, dtype):
    scores = np.random.default_rng(1).choice([-1e30, -1e4, -90, 0, 90, 1e4, 1e30], (7, 4))
    actual = getattr(losses, name)(scores.astype(dtype), label, reduction="none", **keywords)
    assert np.isfinite(actual).all()
    expected = reference(torch.tensor(scores), torch.tensor(label))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_other_forms_of_label_and_prediction():
    expected = F.cross_entropy(torch.tensor(SCORES), torch.tensor(CLASSES)).item()
    for label in (
        CLASSES[:, None],
        CLASSES.astype(np.uint8),
        CLASSES * 1.0,
        np.eye(4, dtype=int)[CLASSES],
    ):
        assert losses.cross_entropy(SCORES, label) == pytest.approx(expected)
    probabilities = torch.tensor(SCORES).softmax(1).numpy()
    assert losses.cross_entropy(probabilities, CLASSES, logits=False) == pytest.approx(expected)
    assert losses.cross_entropy(SCORES[None], CLASSES[None], axis=-1) == pytest.approx(expected)
    assert losses.cross_entropy(SCORES.T[None], CLASSES[None]) == pytest.approx(expected)
    assert losses.kl(np.array([[0, -np.inf]]), np.array([[1.0, 0]])) == 0

    binary = F.binary_cross_entropy(torch.tensor(probabilities), torch.tensor(BITS * 1.0)).item()
    assert losses.log_loss(probabilities, BITS > 0, logits=False) == pytest.approx(binary)
    assert np.isfinite(losses.log_loss(BITS * 1.0, 1 - BITS, logits=False))
    focal = sigmoid_focal_loss(torch.tensor(probabilities).logit(), torch.tensor(BITS * 1.0)).mean()
    assert losses.focal(probabilities, BITS, logits=False) == pytest.approx(focal.item())
    assert losses.hinge(SCORES, BITS) == losses.hinge(SCORES, 2 * BITS - 1)

    pinball = mean_pinball_loss(TARGETS[:, 0], SCORES[:, 0], alpha=0.9, sample_weight=WEIGHT)
    assert losses.quantile(SCORES[:, :1], TARGETS[:, 0], WEIGHT, q=0.9) == pytest.approx(pinball)


@pytest.mark.parametrize("label", [-1, 4, 0.5, 2**32, -(2**32)])
def test_a_label_that_is_no_class_fails(label):
    losses.cross_entropy(SCORES[:1], np.array([label * 0]))
    with pytest.raises(UserError, match="failed"):
        losses.cross_entropy(SCORES[:1], np.array([label]))


def test_bad_settings():
    with pytest.raises(UserError, match="no reduction named 'avg'"):
        losses.squared(SCORES, TARGETS, reduction="avg")
    with pytest.raises(UserError, match="q is 2"):
        losses.quantile(SCORES, TARGETS, q=2)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_log_loss_is_finite_at_certainty_and_eps_bounds_it(dtype):
    p, y = np.array([0, 1, 0, 1, 0.25], dtype), np.array([1, 0, 0, 1, 1], dtype)
    tolerance = 4 * np.finfo(dtype).eps
    for eps in (0.0, 1e-15, 1e-2):
        low = max(eps, float(np.finfo(dtype).smallest_normal))
        expected = -np.log([low, low, 1 - eps, 1 - eps, 0.25])
        actual = losses.log_loss(p, y, logits=False, eps=eps, reduction="none")
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    logits = np.array([-np.inf, np.inf, -50, 50, -np.log(3)], dtype)
    actual = losses.log_loss(logits, y, eps=1e-2, reduction="none")
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    with pytest.raises(UserError, match=r"eps is 0\.5"):
        losses.log_loss(p, y, eps=0.5)


MODELS = [ROOT / "jobs/demo/fashion_resnet14.onnx"]
MODELS += outside.params("onnx/cifar*", "onnx/tf-*")


@pytest.mark.parametrize("path", MODELS)
def test_attach_to_real_models(path):
    model = load_model(path)
    (port,) = binding.model_inputs(model)
    x = RNG.normal(size=(port.fixed_batch or 3, *port.shape[1:])).astype(port.dtype)
    scores = torch.tensor(make_session(model).run(None, {port.name: x})[0])
    label, weight = np.full(len(x), scores.shape[1] - 1), np.arange(1, len(x) + 1, dtype=np.float32)
    whole = losses.attach(path, losses.cross_entropy, reduction="none", weighted=True)
    actual = make_session(whole).run(["loss"], {port.name: x, "label": label, "weight": weight})[0]
    expected = F.cross_entropy(scores, torch.tensor(label), reduction="none").numpy() * weight
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
    assert len({port.shape[0] for port in binding.model_inputs(whole)}) == 1


@pytest.mark.parametrize("name", losses.BUILTIN_NAMES)
def test_attach_each_by_name(name):
    label = CLASSES if name == "cross_entropy" else PROBABILITIES
    whole = losses.attach(op.Neg("x").to_onnx({"x": SCORES}), name)
    actual = make_session(whole).run(["loss"], {"x": SCORES, "label": label})[0]
    assert actual == pytest.approx(getattr(losses, name)(-SCORES, label))


def test_attach_a_function_to_one_of_two_outputs():
    def picked(y, scores, power=1):
        return scores[np.arange(len(y)), y] ** power

    model = op.to_onnx({"x": SCORES}, {"a": op.Neg("x"), "b": op.Abs("x")})
    with pytest.raises(UserError, match="outputs a, b"):
        losses.attach(model, "squared")
    with pytest.raises(UserError, match=r"label=np\.int64"):
        losses.attach(model, picked, output="b", prediction="scores")
    whole = losses.attach(
        model, picked, output="b", keep_output=True, prediction="scores", label=np.int64, power=3
    )
    actual = make_session(whole).run(["loss", "a", "b"], {"x": SCORES, "y": CLASSES})[0]
    np.testing.assert_allclose(actual, picked(CLASSES, abs(SCORES), 3))


def test_attach_a_graph():
    model, graph = (
        op.Neg("x").to_onnx({"x": SCORES}),
        losses.huber.to_onnx(SCORES, PROBABILITIES, delta=2),
    )
    (actual,) = make_session(losses.attach(model, graph)).run(
        None, {"x": SCORES, "label": PROBABILITIES}
    )
    assert actual == pytest.approx(
        F.huber_loss(*map(torch.tensor, (-SCORES, PROBABILITIES)), delta=2)
    )
    with pytest.raises(UserError, match="delta cannot be set"):
        losses.attach(model, graph, delta=3)


def ending_in(nodes):
    return parsed(f"(double[N,4] x) => (double[N,4] y) <double one = {{1}}> {{ {nodes} }}")


def attached_loss(model, loss, label, **options):
    session = make_session(losses.attach(model, loss, **options).SerializeToString())
    return session.run(None, {"x": SCORES, "label": label})[0]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Softmax(x)",
        "y = LogSoftmax(x)",
        "p = Softmax(x) q = Cast<to = 11>(p) y = Flatten(q)",
        "t = Transpose(x) p = Softmax<axis = 0>(t) y = Transpose(p)",
        "p = LogSoftmax(x) y = Exp(p)",
        "e = Exp(x) axes = Constant<value_ints = [1]>() s = ReduceSum(e, axes) y = Div(e, s)",
        "y = Identity(x)",
    ],
)
def test_attach_takes_one_softmax_in_all(nodes):
    expected = F.cross_entropy(torch.tensor(SCORES), torch.tensor(CLASSES)).item()
    assert attached_loss(ending_in(nodes), "cross_entropy", CLASSES) == pytest.approx(expected)


@pytest.mark.parametrize(
    "nodes",
    ["y = Sigmoid(x)", "p = Sigmoid(x) y = Log(p)", "n = Neg(x) p = Sigmoid(n) y = Sub(one, p)"],
)
def test_attach_takes_one_sigmoid_in_all(nodes):
    scores, bits = torch.tensor(SCORES), torch.tensor(BITS * 1.0)
    for loss, expected in {
        "log_loss": F.binary_cross_entropy_with_logits(scores, bits),
        "focal": sigmoid_focal_loss(scores, bits, reduction="mean"),
    }.items():
        assert attached_loss(ending_in(nodes), loss, BITS * 1.0) == pytest.approx(expected.item())


def test_a_second_softmax_is_taken_only_on_request():
    model = ending_in("y = Softmax(x)")
    twice = F.cross_entropy(torch.tensor(SCORES).softmax(1), torch.tensor(CLASSES)).item()
    assert attached_loss(model, "cross_entropy", CLASSES, logits=True) == pytest.approx(twice)
    (output,) = binding.model_outputs(model)
    for name in ("cross_entropy", "kl", "log_loss", "focal"):
        losses.attach(model, losses.graph_for(name, output, logits=False))
        with pytest.raises(UserError, match=r"holds probabilities.*logits=False"):
            losses.attach(model, losses.graph_for(name, output))
