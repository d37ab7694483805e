"""What an exported model says of itself stays true, or goes."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from ndspark.ml import losses
from ndspark.ml.graph import concat, join, merge, rename, trace
from ndspark.ml.hub.card import KEY, Card
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.hub.text import TextPrep
from ndspark.spark_ext.errors import UserError
from tests.ml.graph.models import model

PHOTOS = Card("classify", ("a", "b", "c"), image=ImagePrep("exact", (1, 3)), source="org/name")
TEXTS = Card("embed", text=TextPrep("{}", {"input_ids": 0}))
SUB = model("y = Sub(a, b)", "float[N,3] a, float[N,3] b")
MIX = model("logits = MatMul(x, w)", outputs="float[N,3] logits", w=np.eye(3)[::-1])


def exported(card=PHOTOS):
    name = card.inputs[0]
    proto = model(f"logits = Neg({name})", f"float[N,3] {name}", "float[N,3] logits")
    card.write(proto)
    return proto


def test_other_metadata_is_kept():
    first, second = model("y = Neg(x)"), model("y = Abs(x)")
    onnx.helper.set_model_props(first, {"licence": "MIT"})
    onnx.helper.set_model_props(second, {"author": "someone"})
    first.doc_string = "Negates."
    whole = merge(first, second)
    assert {p.key: p.value for p in whole.metadata_props} == {"licence": "MIT", "author": "someone"}
    assert whole.doc_string == "Negates."


@pytest.mark.parametrize(
    "body",
    ["y = Softmax(x)", "t = Div(x, k) y = Sigmoid(t)", "n = ReduceL2<axes=[1]>(x) y = Div(x, n)"],
)
@pytest.mark.parametrize("card", [PHOTOS, TEXTS])
def test_a_graph_after_it_that_keeps_the_classes_in_place_keeps_the_card(card, body):
    whole = merge(exported(card), model(body, k=2))
    assert whole.metadata_props == exported(card).metadata_props


@pytest.mark.parametrize(
    ("body", "result", "kept"),
    [
        ("y = ArgMax<axis=1, keepdims=0>(x)", "int64[N]", True),
        ("s = Softmax(x) n = ArgMax<axis=-1>(s) y = Cast<to=6>(n)", "int32[N,1]", True),
        ("y = ArgMax(x)", "int64[1,3]", False),  # a row's number
        ("n = ArgMax<axis=1>(x) f = Cast<to=1>(n) y = Add(f, k)", "float[N,1]", False),
        ("s = Softmax(x) y = ReduceMax<axes=[1]>(s)", "float[N,1]", False),  # a confidence
        ("s = ReduceSum(x) y = Mul(s, k)", "float[1,1]", False),
    ],
)
def test_the_classes_stay_for_a_class_number_and_for_no_other_summary(body, result, kept):
    child = model(body, outputs=f"{result} y", k=1)
    assert Card.of(merge(exported(), child)).classes == (PHOTOS.classes if kept else None)
    assert Card.of(merge(exported(TEXTS), child)).task is None


def softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (softmax, True),
        (lambda x: (x.argmax(-1), softmax(x)), True),
        (lambda x: x.argmax(1) + 1, False),
        (lambda x: softmax(x).max(1, keepdims=True), False),
        (lambda x: x[:, ::-1], False),
    ],
)
def test_a_traced_function_after_it(function, kept):
    whole = merge(exported(), trace(function).to_onnx(np.ones((2, 3), np.float32)))
    assert Card.of(whole).classes == (PHOTOS.classes if kept else None)


def test_an_ensemble_keeps_the_classes_that_its_members_agree_on():
    def ensemble(card):
        mean = model("s = Add(a, b) y = Div(s, k)", "float[N,3] a, float[N,3] b", k=2)
        parts = exported(), exported(card), mean
        return Card.of(join(*parts, {"logits": "a"}, share_inputs="pixel_values"))

    assert ensemble(PHOTOS) == PHOTOS
    assert ensemble(replace(PHOTOS, classes=("b", "a", "c"))).classes is None


def test_the_classes_go_when_the_outputs_mean_something_else():
    for whole in (merge(exported(), MIX), losses.attach(exported(), "squared", reduction="none")):
        assert Card.of(whole) == replace(PHOTOS, task_name=None, classes=None)
    assert Card.of(losses.attach(exported(), "squared", keep_output=True)) == PHOTOS
    renamed = merge(exported(), MIX, keep_outputs=["logits"])  # the child's output takes the name
    assert Card.of(renamed).classes is None
    detector = exported(replace(PHOTOS, task_name="detect"))
    assert Card.of(merge(detector, model("y = Add(x, x)"))).task is None
    assert Card.of(rename(detector, {"logits": "boxes"})).task is None


@pytest.mark.parametrize("card", [PHOTOS, TEXTS])
def test_a_graph_before_it_ends_the_preprocessing_whatever_its_input_is_called(card):
    name = card.inputs[0]
    whole = merge(model(f"y = Neg({name})", f"float[N,3] {name}"), exported(card))
    assert whole.graph.input[0].name == name
    assert Card.of(whole) == replace(card, text=None, image=None)
    assert Card.of(merge(whole, MIX)) is None


def test_two_cards_give_the_firsts_preprocessing_and_the_lasts_classes():
    whole = merge(exported(TEXTS), exported())
    assert Card.of(whole) == replace(PHOTOS, image=None, text=TEXTS.text)


def test_a_shared_input_keeps_only_a_preprocessing_that_both_agree_on():
    def joined(card, **options):
        return Card.of(join(exported(), exported(card), SUB, {"logits": "a"}, **options))

    assert joined(PHOTOS, share_inputs=["pixel_values"]).image == PHOTOS.image
    assert joined(replace(PHOTOS, image=ImagePrep()), share_inputs=["pixel_values"]).image is None
    assert joined(PHOTOS).image is None  # a card has no room for two image inputs
    assert joined(TEXTS).inputs == ("input_ids", "pixel_values")


def test_the_preprocessing_follows_a_renamed_input_or_goes():
    assert Card.of(rename(exported(), {"pixel_values": "x"})).inputs == ("x",)
    assert Card.of(concat(exported(), MIX, rename_io=True)).inputs == ("pixel_values_1",)
    assert Card.of(rename(exported(TEXTS), {"input_ids": "x"})).text is None
    assert Card.of(rename(exported())) == PHOTOS


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"version": 3}', "Upgrade"), ("[]", "damaged"), ('{"version": 1, "image": 3}', "damaged")],
)
def test_a_card_that_cannot_be_read_is_never_passed_on(text, message):
    unread = exported()
    onnx.helper.set_model_props(unread, {KEY: text})
    with pytest.raises(UserError, match=message):
        merge(MIX, unread)
