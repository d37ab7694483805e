"""A job that only quantises keeps the model's quality, whatever goes wrong in rounding."""

import functools
import json
import warnings

import numpy as np
import pytest

from ndspark.compress import compress
from ndspark.compress.graph.editor import apply_edits, set_constants
from ndspark.compress.result import ResultWarning
from ndspark.compress.stages import load
from ndspark.compress.techniques.applying import Fitter
from ndspark.compress.techniques.quantize import technique
from ndspark.spark_ext.errors import UserError
from tests.compress import zoo
from tests.compress.zoo import build, normal

X, FRESH = normal(900, 32), normal(2000, 32, seed=9)


def noisy(weight):
    return weight + 0.5 * weight.std() * normal(*weight.shape, seed=77)


def chain(output="logits", card=None, layers=8):
    """Residual layers `h1` and so on, with the weights `w1` and so on, and then a head."""
    nodes = " ".join(
        f"h{n} = MatMul(s{n - 1}, w{n}) t{n} = Tanh(h{n}) s{n} = Add(s{n - 1}, t{n})"
        for n in range(1, layers + 1)
    )
    model = build(
        f"g (float[N, 32] s0) => (float[N, 10] {output}) "
        f"{{ {nodes} {output} = MatMul(s{layers}, head) }}",
        head=normal(32, 10) / 4,
        **{f"w{n}": normal(32, 32, seed=n) / 8 for n in range(1, layers + 1)},
    )
    if card:
        model.metadata_props.add(key="ndspark.card", value=json.dumps({"version": 1, **card}))
    return model


def outputs(result, model, index=0):
    name = model.graph.input[0].name
    return [zoo.run(one, {name: FRESH})[index] for one in (result.model, model)]


def test_a_model_that_takes_int8_well_is_built_once_and_keeps_every_layer(monkeypatch):
    finish, calls = Fitter.finish, []
    monkeypatch.setattr(Fitter, "finish", lambda *given: calls.append(1) or finish(*given))
    report = compress(chain(), data=X, int8=True).report
    assert len(calls) == 1 and report["returned_to_float"] == []
    assert {layer["precision"] for layer in report["layers"]} == {"int8"}


@pytest.mark.parametrize(
    ("output", "card"),
    [
        ("logits", {"task": "classify"}),
        ("logits", {"task": "classify", "problem": "multi_label"}),
        ("logits", {"task": "classify", "problem": "regression"}),
        ("embedding", {"task": "embed"}),
        ("y", None),
    ],
)
def test_only_the_harmful_layers_return_to_float(spoil, output, card):
    spoil(lambda weight: normal(*weight.shape, seed=77) / 4, "w3", "w7")
    model = chain(output, card)
    result = compress(model, data=X, int8=True)
    assert result.report["returned_to_float"] == ["h3", "h7"]
    assert sum(layer["precision"] == "int8" for layer in result.report["layers"]) == 7
    assert zoo.relative_error(*outputs(result, model)) < 0.05
    assert "2 layers were returned to float" in " ".join(result.report["notes"])


@pytest.mark.parametrize("is_harmed", [False, True])
def test_a_plan_that_fears_too_much_gives_way_to_a_bolder_one_that_is_measured(
    is_harmed, spoil, monkeypatch
):
    """With a thousandth of the usual worth, no layer's estimated loss is small enough."""
    monkeypatch.setattr(technique, "_WORTH", technique._WORTH / 1000)
    spoil(np.negative, *["w2"] * is_harmed)
    model = chain(layers=3)
    with warnings.catch_warnings(action="ignore"):
        result = compress(model, data=X, int8=True)
    choices = " ".join(site["choice"] or "float" for site in result.report["sites"])
    assert ("float" in choices) == is_harmed
    assert zoo.relative_error(*outputs(result, model)) < 0.05


def test_a_large_bias_does_not_hide_what_a_regressor_loses(spoil):
    spoil(noisy, "wb")
    model = two_heads("c = Constant<value_float=0.3>() y = Add(b, c)")  # `b` varies by 0.0003.
    result = compress(model, data=X, int8=True)
    found, expected = outputs(result, model, 1)
    assert ((found - expected) ** 2).mean() < 0.01 * expected.var(0).min()


def two_heads(second="y = Identity(b)", kind="float[N, 4]"):
    return build(
        f"""g (float[N, 32] x) => (float[N, 10] logits, {kind} y) {{
            h = MatMul(x, w) t = Tanh(h) logits = MatMul(t, wa) b = MatMul(t, wb) {second} }}""",
        w=normal(32, 32) / 8,
        wa=normal(32, 10),
        wb=normal(32, 4) / 1e4,
    )


@pytest.mark.parametrize("precision", ["int8", "float16"])
@pytest.mark.parametrize("fault", [noisy, np.zeros_like])
def test_a_second_output_counts_however_small_its_values_are(spoil, precision, fault):
    spoil(fault, "wb")
    result = compress(two_heads(), data=X, precision=[precision])
    assert result.report["returned_to_float"] == ["b"]
    assert zoo.relative_error(*outputs(result, two_heads(), 1)) < 0.05


def test_an_output_that_gives_only_its_class_counts(spoil):
    spoil(noisy, "wb")
    model = two_heads("y = ArgMax<axis=1, keepdims=0>(b)", "int64[N]")
    found, expected = outputs(compress(model, data=X, int8=True), model, 1)
    assert (found == expected).mean() > 0.96


def test_nan_on_a_few_rows_is_never_accepted(spoil):
    """The root is of a sum of squares, until the fault makes one of their weights negative."""
    spoil(lambda weight: np.where(np.arange(32)[:, None] == 0, np.float32(-8), weight), "wb")
    model = build(
        """g (float[N, 32] x) => (float[N, 8] y) {
            h = MatMul(x, w) s = Mul(h, h) b = MatMul(s, wb) y = Sqrt(b) }""",
        w=normal(32, 32) / 6,
        wb=np.abs(normal(32, 8)) + 0.1,
    )
    labels = zoo.run(model, {"x": X})[0].argmax(axis=1)
    result = compress(model, data={"x": X, "y": labels}, label="y", precision=["float16"])
    assert result.report["returned_to_float"] == ["b"]
    assert np.isfinite(outputs(result, model)[0]).all()


def test_a_few_rows_are_enough_to_see_a_ruined_model(spoil):
    spoil(lambda weight: normal(*weight.shape, seed=77) / 4, "w2")
    model = chain(card={"task": "classify"}, layers=3)
    result = compress(model, data=X[:6], precision=["float16"])
    assert result.report["returned_to_float"] == ["h2"]


def test_with_no_safe_layer_the_result_is_the_original(spoil):
    model = chain(layers=1)
    spoil(np.negative, "w1", "head")
    with pytest.warns(ResultWarning, match="the result is the original, unchanged"):
        result = compress(model, data=X, int8=True)
    assert result.model == model and result.model is not model
    assert result.report["is_original"] and result.report["after"]["relative_error"] == 0


def test_a_fault_in_preparing_that_the_first_rows_miss_gives_the_original(spoil, monkeypatch):
    """A changed Resize is such a fault. No layer in float can undo it."""
    prepare = load.prepare

    def faulty(*arguments):
        network = prepare(*arguments)
        changed = {"head": noisy(network.array("head"))}
        return apply_edits(network, functools.partial(set_constants, changed))

    spoil(None)
    monkeypatch.setattr(load, "prepare", faulty)
    model = chain("y", layers=1)
    with pytest.raises(UserError, match="preparing the model"):
        compress(model, data=X, int8=True)
    monkeypatch.setattr("ndspark.compress.stages.working_model._MOST_RELATIVE_ERROR", np.inf)
    with pytest.warns(ResultWarning, match="the original"):
        assert compress(model, data=X, int8=True).model == model


@pytest.mark.filterwarnings("ignore::ndspark.compress.result.ResultWarning")
def test_max_drop_returns_layers_to_float_where_int8_alone_loses_too_much(spoil):
    spoil(lambda weight: normal(*weight.shape, seed=77) / 4, "w2")
    model = chain(layers=3)
    result = compress(model, data=X, int8=True, max_drop=5, budget="bytes")
    found, expected = outputs(result, model)
    assert (found.argmax(1) != expected.argmax(1)).mean() < 0.05
    assert result.model.ByteSize() < 0.7 * model.ByteSize()


def test_a_model_that_draws_random_numbers_is_still_quantised():
    model = build(
        """g (float[N, 32] x) => (float[N, 32] y) {
            h = MatMul(x, w) noise = RandomNormalLike(h) y = Add(h, noise) }""",
        w=normal(32, 32) / 6,
    )
    report = compress(model, data=X, int8=True).report
    assert report["after"]["bytes"] < report["before"]["bytes"] / 2
