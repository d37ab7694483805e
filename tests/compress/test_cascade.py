"""Cascades: the graph against its two models run apart, and the search through `compress`."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import ndspark as nd
from ndspark.compress import compress, sweep
from ndspark.compress.cascade import building, depths
from ndspark.compress.evaluate.answers import ClassScores
from ndspark.compress.plan.trial import CascadeParts, Trial
from ndspark.compress.report.html import render
from ndspark.compress.stages import analyse
from ndspark.jobs.compress_summary import summary
from ndspark.ml import graph
from ndspark.ml.graph.editing.traversal import model_nodes
from ndspark.ml.graph.model import cascades, linked, mapped
from ndspark.ml.graph.model.describe import final_node
from ndspark.ml.graph.model.scales import Scale, scale_of
from ndspark.ml.graph.running import axes, timing
from ndspark.ml.hub.card import Card
from ndspark.spark_ext.errors import UserError
from tests.compress import zoo

LOGITS = ClassScores("y", is_yes_or_no=False, holds_probabilities=False)


def joined(first, second, threshold, scores=LOGITS):
    trials = (Trial((), linked.LinkedModel(model), 0, {}, {}) for model in (first, second))
    parts = CascadeParts(*trials, threshold, share=0)
    cascade = building.join(parts, parts.second.model, [scores])
    return linked.load_weights(cascade.model)


def two_models(text, opset=17, classes=5):
    weights = (zoo.normal(64, classes, seed=seed) / 8 for seed in (1, 2))
    return [zoo.build(text, opset, w=weight) for weight in weights]


def class_gaps(logits):
    ordered = np.sort(logits, axis=-1)
    return ordered[..., -1] - ordered[..., -2]


def assert_mixes(cascade, first, second, feeds, goes_on):
    results = (zoo.run(model, feeds) for model in (cascade, first, second))
    for found, expected, other in zip(*results, strict=True):
        assert found.shape == expected.shape
        expected = expected.reshape(len(goes_on), -1).copy()
        expected[goes_on] = other.reshape(expected.shape)[goes_on]
        np.testing.assert_allclose(found.reshape(expected.shape), expected, rtol=1e-5, atol=1e-6)


PLAIN = "g (float[N, 64] x) => (float[N, 5] y) { y = MatMul(x, w) }"


@pytest.mark.parametrize("opset", [9, 21])
def test_only_the_unsure_rows_take_the_second_models_outputs(opset):
    first, second = two_models(PLAIN, opset)
    for threshold in (0.0, 0.5, 1e9):
        cascade = joined(first, second, threshold)
        onnx.checker.check_model(cascade, full_check=True)
        assert (cascade.graph.input, cascade.graph.output) == (
            first.graph.input,
            first.graph.output,
        )
        for seed, rows in enumerate([1, 1, 1, 2, 7, 40]):
            feeds = {"x": zoo.normal(rows, 64, seed=seed)}
            goes_on = class_gaps(zoo.run(first, feeds)[0]) < threshold
            assert_mixes(cascade, first, second, feeds, goes_on)


def test_the_second_model_sees_no_other_rows():
    first, _ = two_models(PLAIN)
    counting = zoo.build(
        """g (float[N, 64] x) => (float[N, 5] y) {
            product = MatMul(x, w)
            rows = Shape<end=1>(x)
            count = Cast<to=1>(rows)
            y = Add(product, count)
        }""",
        w=np.zeros((64, 5), np.float32),
    )
    feeds = {"x": zoo.normal(40, 64)}
    goes_on = class_gaps(zoo.run(first, feeds)[0]) < 0.5
    (found,) = zoo.run(joined(first, counting, 0.5), feeds)
    assert 0 < goes_on.sum() < 40 and (found[goes_on] == goes_on.sum()).all()


LAYOUTS = {
    "several inputs and outputs, and a scalar": (
        """g (float[N, 64] x, float[N, T] z, float t)
        => (float[N, 5] y, int64[N] c, float[N, T] u) {
            product = MatMul(x, w)
            y = Mul(product, t)
            c = ArgMax<axis=1, keepdims=0>(y)
            best = ReduceMax<axes=[1]>(y)
            u = Add(z, best)
        }""",
        {"x": (9, 64), "z": (9, 3), "t": ()},
    ),
    "a fixed batch": ("g (float[6, 64] x) => (float[6, 5] y) { y = MatMul(x, w) }", {"x": (6, 64)}),
    "a batch of one": (
        "g (float[1, 64] x) => (float[1, 5] y) { y = MatMul(x, w) }",
        {"x": (1, 64)},
    ),
    "no batch axis": ("g (float[64] x) => (float[5] y) { y = MatMul(x, w) }", {"x": (64,)}),
    "steps first": (
        """g (float[steps, batch, 64] x) => (float[batch, 5] y) {
            pooled = ReduceMean<axes=[0], keepdims=0>(x)
            y = MatMul(pooled, w)
        }""",
        {"x": (2, 9, 64)},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_rows(layout):
    text, shapes = LAYOUTS[layout]
    first, second = two_models(text)
    cascade, seen = joined(first, second, 0.4), set()
    for seed in range(12):
        random = np.random.default_rng(seed)
        feeds = {name: np.array(random.normal(size=shape), "f") for name, shape in shapes.items()}
        goes_on = np.atleast_1d(class_gaps(zoo.run(first, feeds)[0]) < 0.4)
        assert_mixes(cascade, first, second, feeds, goes_on)
        seen.update(goes_on)
    assert seen == {True, False}


@pytest.mark.parametrize(
    ("ending", "classes", "is_yes_or_no"),
    [("Softmax", 5, False), ("Identity", 1, True), ("Sigmoid", 1, True), ("Sigmoid", 3, True)],
)
def test_the_gap_is_in_logits_whatever_the_output_holds(ending, classes, is_yes_or_no):
    text = f"g (float[N, 64] x) => (float[N, {classes}] y) {{ z = MatMul(x, w) y = {ending}(z) }}"
    first, second = two_models(text, classes=classes)
    x = zoo.normal(60, 64)
    logits = x @ zoo.stored(first)["w"]
    gaps = abs(logits).min(axis=1) if is_yes_or_no else class_gaps(logits)
    cascade = joined(first, second, 0.4, ClassScores("y", is_yes_or_no, ending != "Identity"))
    assert_mixes(cascade, first, second, {"x": x}, gaps < 0.4)


def test_a_cascade_is_read_as_its_models_are_even_after_a_merge():
    text = "g (float[N, 64] x) => (float[N, 5] y) { z = MatMul(x, w) y = Softmax(z) }"
    cascade = joined(*two_models(text), 0.4)
    pre = zoo.build("pre (float[N, 64] raw) => (float[N, 64] x) { x = Relu(raw) }")
    for model in (cascade, graph.merge(pre, cascade)):
        (output,) = axes.analyse(model).values()
        assert output.has_rows and not output.alone and output.mixed_by is None
        assert scale_of(model, "y") is Scale.PROBABILITIES
        assert final_node(model.graph, "y").op_type == "Softmax"


def test_a_cascade_of_models_whose_weights_stay_in_files(monkeypatch):
    monkeypatch.setattr(mapped, "LARGE_MODEL_BYTES", 1)
    first, second = two_models(PLAIN)
    in_files = [linked.LinkedModel.of(model, None) for model in (first, second)]
    cascade = joined(in_files[0].model, in_files[1].model, 0.5)
    feeds = {"x": zoo.normal(20, 64)}
    assert_mixes(cascade, first, second, feeds, class_gaps(zoo.run(first, feeds)[0]) < 0.5)


def test_onnxruntime_optimises_the_second_model_as_it_does_alone(tmp_path):
    model = zoo.build(
        """g (float[N, 32, 8, 8] x) => (float[N, 32, 1, 1] y) {
            features = Conv(x, w, b)
            positive = Relu(features)
            y = GlobalAveragePool(positive)
        }""",
        w=(32, 32, 3, 3),
        b=(32,),
    )
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(joined(model, model, 0.5).SerializeToString(), options)
    nodes = model_nodes(onnx.load(options.optimized_model_filepath))
    first, second = ((node.domain, node.op_type) for node in nodes if "Conv" in node.op_type)
    assert first == second


@pytest.mark.parametrize("optimum", [0.07, 0.15, 0.25, 0.4])
def test_three_depths_come_near_the_best(optimum):
    def total(cost):
        return cost + optimum**2 / cost

    totals = {depths.FIRST_SHARE: total(depths.FIRST_SHARE)}
    for _ in range(2):
        totals |= {cost: total(cost) for cost in depths.next_costs(totals)[:1]}
    assert min(totals.values()) < 1.03 * total(optimum)


ROWS, OTHER_ROWS = zoo.normal(2400, 32), zoo.normal(20000, 32, seed=1)
ASKED = {"cascade": True, "budget": "macs", "rows": 400}


def classifier(ending="logits = Identity(scores)", classes=6, outputs=None):
    """Return a model that can be cut far at a small loss, but not at none."""
    return zoo.build(
        f"""g (float[N, 32] x) => ({outputs or f"float[N, {classes}] logits"}) {{
            one = MatMul(x, w1)
            a = Relu(one)
            two = MatMul(a, w2)
            b = Tanh(two)
            scores = MatMul(b, w3)
            {ending}
        }}""",
        w1=zoo.weight((32, 128), decay=0.85) / 2,
        w2=zoo.weight((128, 128), decay=0.85) / 8,
        w3=zoo.normal(128, classes),
    )


def answers(model, output=0):
    return zoo.run(model, {"x": OTHER_ROWS})[output].argmax(axis=1)


@pytest.fixture(scope="module", autouse=True)
def quick_jobs():
    """Time every model briefly, and leave out the int8 baseline, which no cascade uses."""
    time_sessions, no_baseline = timing.time_sessions, analyse.Int8Baseline(None, None, "left out.")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            timing, "time_sessions", lambda models, feeds, _: time_sessions(models, feeds, 0)
        )
        patch.setattr(analyse, "make_int8_baseline", lambda *_: no_baseline)
        yield


@pytest.fixture(scope="module")
def result():
    return compress(classifier(), data=ROWS, max_drop=1.5, **ASKED)


def test_a_cascade_keeps_the_answers_for_fewer_macs_than_a_plain_cut(result):
    report, cascade = result.report, result.report["cascade"]
    assert 98.5 <= 100 * np.mean(answers(result.model) == answers(classifier())) < 99.8
    assert cascade["first"]["agreement"] < 98.5 <= report["after"]["agreement"]
    assert report["confirmation"]["rows"] == 1000 and report["confirmation"]["drop"] < 1.5
    mean_macs = cascade["first"]["macs"] + cascade["share"] * cascade["second"]["macs"]
    assert report["after"]["macs"] == pytest.approx(mean_macs, abs=1)
    within_limit = [one["macs"] for one in report["curve"] if one["drop"] <= 1.5]
    assert report["after"]["macs"] == min(within_limit) < 0.6 * report["before"]["macs"]


def test_the_report_gives_the_share_of_rows_that_go_on(result):
    report, first = result.report, onnx.ModelProto.FromString(result.model.SerializeToString())
    cascades.drop_second_model(first.graph)
    gaps = class_gaps(zoo.run(first, {"x": OTHER_ROWS})[0])
    share = report["cascade"]["share"]
    assert share == pytest.approx(np.mean(gaps < report["cascade"]["threshold"]), abs=0.03)
    sentence = f"{share:.1%} of the rows go on"
    assert sentence in render(json.loads(json.dumps(report))) and sentence in summary(report)[0]


def test_a_cascade_runs_in_batches_and_is_not_compressed_again(result):
    found = nd.load(result.model)(OTHER_ROWS[:200])  # Running rows one by one would warn.
    np.testing.assert_array_equal(np.stack(found["logits"]).argmax(1), answers(result.model)[:200])
    with pytest.raises(UserError, match="the model is a cascade"):
        compress(result.model, keep=0.5)


def test_with_labels_the_drop_is_in_their_metric():
    model = classifier("p = Sigmoid(scores)", classes=1, outputs="float[N, 1] p")
    truth, other_truth = (zoo.run(model, {"x": x})[0][:, 0] > 0.5 for x in (ROWS, OTHER_ROWS))
    data = {"x": ROWS, "y": truth.astype(int)}
    result = compress(model, data=data, label="y", max_drop=0.6, **ASKED)
    assert result.report["metric"] == "accuracy" and result.report["cascade"]
    found = zoo.run(result.model, {"x": OTHER_ROWS})[0][:, 0] > 0.5
    assert np.mean(found == other_truth) >= 0.994


def test_every_head_keeps_its_answers():
    ending = "logits = Identity(scores) tags = MatMul(b, w4) tag_logits = Identity(tags)"
    model = classifier(ending, outputs="float[N, 6] logits, float[N, 3] tag_logits")
    model.graph.initializer.append(onnx.numpy_helper.from_array(zoo.normal(128, 3, seed=5), "w4"))
    result = compress(model, data=ROWS, max_drop=1.5, **ASKED)
    assert result.report["cascade"]
    for head in (0, 1):
        assert np.mean(answers(result.model, head) == answers(model, head)) >= 0.985


def test_a_text_keeps_its_result_whatever_its_padding_and_neighbours():
    ending = "cls = Gather<axis=1>(normed, zero) logits = MatMul(cls, head)"
    model = zoo.transformer(ending)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("logits", 1, ["N", 4]))
    for name, array in (("zero", np.array(0)), ("head", zoo.normal(32, 4))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    Card("classify", classes=("a", "b", "c", "d")).write(model)
    texts = zoo.sentences(500)
    result = compress(model, data=texts, max_drop=5, int8=True, **ASKED | {"rows": 100})
    assert result.report["cascade"] and Card.of(result.model) == Card.of(model)
    ids = np.stack([np.pad(row, (0, 14 - len(row))) for row in texts["ids"][:60]])
    (together,) = zoo.run(result.model, {"ids": ids, "attention_mask": np.sign(ids)})
    for row, found in zip(texts["ids"], together, strict=False):
        (alone,) = zoo.run(result.model, {"ids": row[None], "attention_mask": np.sign(row[None])})
        np.testing.assert_allclose(found, alone[0], atol=1e-3)


def test_the_result_is_one_model_where_no_row_need_go_on():
    result = compress(classifier(), data=ROWS[:800], max_drop=60, **ASKED)
    assert not cascades.is_cascade(result.model.graph) and result.report["cascade"] is None
    assert any("no cascade was cheaper" in note for note in result.report["notes"])


def test_too_few_rows_give_the_original_and_say_how_many_would_do():
    with pytest.warns(UserWarning, match="hold out about 3,072 rows"):
        result = compress(classifier(), data=ROWS[:120], max_drop=1, cascade=True)
    assert result.report["is_original"] and result.report["budget"] == "latency"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": None, "keep": 0.5}, "cascade needs max_drop"),
        ({"budget": "params"}, "saves no parameters"),
        ({"budget": "bytes"}, "saves no bytes"),
        ({"force": {"one": 0.5}}, "Leave out force"),
        ({"data": None, "eval_func": len}, "max_drop needs data"),
        ({"cascade": "yes"}, "expected True or False"),
    ],
)
def test_options_that_do_not_go_with_a_cascade(options, message):
    with pytest.raises(UserError, match=message):
        compress(classifier(), **{"data": ROWS, "max_drop": 1, "cascade": True, **options})


def test_a_sweep_is_refused():
    with pytest.raises(UserError, match="both keep and max_drop"):
        sweep(classifier(), [0.5, 0.2], data=ROWS, max_drop=1, cascade=True)


def test_other_tasks_are_refused_by_name_before_spark_starts():
    model = classifier()
    Card("embed").write(model)
    with pytest.raises(UserError, match="for classifiers, and this model's task is 'embed'"):
        compress(model, data="no table", max_drop=1, cascade=True, spark=pytest.fail)


@pytest.mark.parametrize(
    ("ending", "outputs", "message"),
    [
        ("embedding = Identity(scores)", "float[N, 6] embedding", "task is 'embed'"),
        ("out = Identity(scores)", "float[N, 6] out", "task is 'unknown'"),
        ("c = ArgMax<axis=1, keepdims=0>(scores)", "int64[N] c", "with its logits as an output"),
        (
            "logits = Identity(scores) mean = ReduceMean<keepdims=0>(b)",
            "float[N, 6] logits, float mean",
            "'mean' does not count rows",
        ),
    ],
)
def test_outputs_that_suit_no_cascade(ending, outputs, message):
    with pytest.raises(UserError, match=message):
        compress(classifier(ending, outputs=outputs), data=ROWS[:64], max_drop=1, cascade=True)
