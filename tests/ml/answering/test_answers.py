"""Answers from graphs that were not exported here, and the choice of the new columns."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit, softmax

from ndspark.ml.answering.chunks import Chunks
from ndspark.ml.answering.new_columns import NewColumns
from ndspark.ml.answering.outline import ModelOutline
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.hub.card import Card
from ndspark.spark_ext import UserError, cells
from tests.ml.answering.columns import computed
from tests.ml.feeding import models
from tests.ml.feeding.models import parsed

pytestmark = pytest.mark.filterwarnings("error")
NAMES = ("a", "b", "c")
X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
X[:20] = softmax(X[:20], axis=1)  # The first chunk's logits look like probabilities.


def model(nodes, outputs="float[N,3] y", problem="single_label", classes=NAMES, width=3):
    constants = {"one": 1, "two": 2, "half": 0.5, "hundred": 100}
    used = {name: np.float32(value) for name, value in constants.items() if name in nodes}
    graph = parsed(f"(float[N,{width}] x) => ({outputs}) {{ {nodes} }}", **used)
    Card("classify", classes, problem=problem).write(graph)
    return graph


def answers(graph, rows=X, *arguments, **options):
    return computed(graph, {"x": list(rows)}, *arguments, **options).to_pydict()


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        ("y = Identity(x)", "float[N,3] y"),
        ("p = Softmax(x) logits = Identity(p)", "float[N,3] logits"),
        ("y = LogSoftmax(x)", "float[N,3] y"),
        ("p = Softmax(x) q = Softmax(x) s = Add(p, q) y = Div(s, two)", "float[N,3] y"),
        ("p = Softmax(x) y = Mul(hundred, p)", "float[N,3] y"),
        ("k = ArgMax<axis = 1>(x) y = Softmax(x)", "int64[N,1] k, float[N,3] y"),
        ("z = Identity(x) y = Softmax(x)", "float[N,3] z, float[N,3] y"),
    ],
)
def test_the_graph_says_whether_scores_are_probabilities(nodes, outputs):
    found = answers(model(nodes, outputs))
    assert found["prediction"] == [NAMES[best] for best in X.argmax(1)]
    np.testing.assert_allclose(found["confidence"], softmax(X, axis=1).max(1), atol=1e-6)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Identity(x)",
        "y = Sigmoid(x)",
        "n = Neg(x) e = Exp(n) s = Add(one, e) y = Div(one, s)",
    ],
)
def test_yes_or_no_scores(nodes):
    found = answers(model(nodes, problem="multi_label"), threshold=0.6)["prediction"]
    assert found == [[NAMES[i] for i in np.argsort(-row) if expit(row[i]) > 0.6] for row in X]

    yes = expit(X[:, 0])
    found = answers(model(nodes, "float[N,1] y", classes=("no", "yes"), width=1), X[:, :1])
    assert found["prediction"] == np.where(yes > 0.5, "yes", "no").tolist()
    np.testing.assert_allclose(found["confidence"], np.maximum(yes, 1 - yes), atol=1e-6)

    found = answers(model(nodes, "float[N,1] y", "sigmoid", None, width=1), X[:, :1])
    np.testing.assert_allclose(found["prediction"], yes, atol=1e-6)


def test_a_graph_that_decides_gives_no_confidence_and_takes_no_threshold():
    found = answers(model("k = ArgMax<axis = 1>(x) y = Cast<to = 1>(k)", "float[N,1] y"))
    assert list(found) == ["y", "prediction"]
    assert found["prediction"] == [NAMES[best] for best in X.argmax(1)]

    flags = model("y = Greater(x, half)", "bool[N,3] y", "multi_label")
    assert answers(flags)["prediction"] == [list(np.compress(row > 0.5, NAMES)) for row in X]
    with pytest.raises(UserError, match="threshold would have no effect"):
        answers(flags, threshold=0.2)


def test_null_bad_and_infinite_rows():
    rows = [[np.nan, 1, 2], None, [1.0, 2], [-np.inf, np.inf, 0], [0.0, -np.inf, -np.inf]]
    rows = [row and np.float32(row) for row in rows]
    found = answers(model("y = Identity(x)", classes=None), rows, errors="null")
    assert found["prediction"] == [None, None, None, "1", "0"]
    assert found["confidence"] == [None, None, None, 1, 1]
    assert [bool(error) for error in found["error"]] == [False, False, True, False, False]
    several = model("y = Identity(x)", problem="multi_label")
    assert answers(several, rows, errors="null")["prediction"] == [None, None, None, ["b"], []]
    assert answers(several, [None, None])["prediction"] == [None, None]


def test_objects_are_boxes_that_can_be_read_back():
    detector = parsed("""(float[N,K,4] b, float[N,K] s, int64[N,K] c)
        => (float[N,K,4] boxes, float[N,K] scores, int64[N,K] labels)
        { boxes = Identity(b) scores = Identity(s) labels = Identity(c) }""")
    Card("detect", NAMES).write(detector)
    boxes = np.float32([[3, 4, 1, 2], [0, 0, np.nan, 1], [0, 0, 1, 1], [0, 0, 2, 2], [0, 0, 3, 3]])
    scores, labels = np.float32([0.75, 1, np.nan, 0.5, 1]), np.array([2, 0, 0, 0, 7])
    photos = [slice(0, 2), slice(2, 4), slice(4, 5)]
    data = {"b": boxes, "s": scores, "c": labels}
    found = computed(detector, {name: [v[p] for p in photos] for name, v in data.items()})
    assert [
        [(*one.pop("box").values(), *one.values()) for one in objects]
        for objects in found["objects"].to_pylist()
    ] == [[(1, 2, 3, 4, 2, "c", 0.75)], [], [(0, 0, 3, 3, 7, "7", 1)]]


@pytest.mark.parametrize(
    ("nodes", "output", "expected"),
    [
        ("y = Identity(x)", "float[N,3,4,5] y", lambda x: x.argmax(1)),
        ("y = ArgMax<axis = 1, keepdims = 0>(x)", "int64[N,4,5] y", lambda x: x.argmax(1)),
        ("y = ReduceMin<axes = [1]>(x)", "float[N,1,4,5] y", lambda x: x.min(1) > 0),
    ],
)
def test_a_mask_is_added_only_on_request(nodes, output, expected):
    segmenter = parsed(f"(float[N,3,4,5] x) => ({output}) {{ {nodes} }}")
    Card("segment", NAMES).write(segmenter)
    maps = X.reshape(2, 3, 4, 5)
    assert list(answers(segmenter, maps)) == ["y"]
    masks = computed(segmenter, {"x": list(maps)}, "mask")["mask"].combine_chunks()
    np.testing.assert_array_equal(cells.to_numpy(masks), expected(maps).astype("u1"), strict=True)


def test_which_columns_are_added():
    graph = model("y = Identity(x)")
    assert list(answers(graph, X, ["y"])) == ["y"]
    assert list(answers(graph, X, {"prediction": "mood"})) == ["mood"]
    with pytest.warns(UserWarning, match="'prediction' is left out.* already a column"):
        assert list(answers(graph, existing=["Prediction"])) == ["y", "confidence"]
    with pytest.raises(UserError, match="already a column 'prediction'"):
        answers(graph, X, "prediction", ["Prediction"])
    with pytest.warns(UserWarning, match="'confidence' is left out.* has an output"):
        found = answers(model("confidence = Softmax(x)", "float[N,3] confidence"))
    assert list(found) == ["confidence", "prediction"]
    no_card = parsed("(float[N,3] x) => (float[N,3] logits) { logits = Identity(x) }")
    assert list(answers(no_card)) == ["logits"]


def test_a_threshold_with_no_effect_is_refused():
    with pytest.raises(UserError, match="would have no effect"):
        answers(model("y = Identity(x)"), threshold=0.9)
    with pytest.raises(UserError, match="only to the answer 'prediction'"):
        answers(model("y = Identity(x)", problem="multi_label"), X, ["y"], threshold=0.9)


def test_outputs_name_the_chunks_and_their_fields():
    embedder, data = models.text("embed"), {"text": ["w1 " * 30]}
    outputs = {"chunks": "parts", "embedding": "vector"}
    found = computed(embedder, data, outputs, ["Chunks", "vector"], long_texts="chunks")
    assert list(found["parts"][0][0]) == ["text", "start", "end", "vector"]
    with pytest.raises(UserError, match="--output chunks=COLUMN"):
        computed(embedder, data, None, ["Chunks"], long_texts="chunks")


def choose(graph, outputs=None, **options):
    outline, options = ModelOutline(graph), ScoringOptions(**options)
    return NewColumns.choose(outline, outline.make_feeder(["text"], options), outputs, [], options)


def test_a_user_hears_of_cut_texts_only_if_a_column_lost_something():
    tagger = models.text("tokens")
    assert "entities" in computed(tagger, {"text": ["w1 " * 30]}).column_names
    assert "no entity is lost" in choose(tagger).describe_cut_texts(2)
    assert choose(tagger, "logits").describe_cut_texts(2) == "Texts cut at the model's limit: 2."
    assert choose(tagger, "entities").describe_cut_texts(2) is None
    assert choose(tagger, ["logits", "cut"]).describe_cut_texts(2) is None


@pytest.mark.parametrize("column", [list, pa.array])
def test_texts_that_are_read_whole_come_a_few_at_a_time(column):
    plan = choose(models.text("embed"), long_texts="mean").plan
    half = "x" * (plan.feeder.max_text_bytes // 2)
    texts = column([half, None, half, "x", half * 3, "x"])
    assert [len(rows) for (rows,) in Chunks(plan).of([texts])] == [3, 1, 1, 1]
