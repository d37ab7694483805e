"""Mean average precision against pycocotools, and the forms that detectors answer in."""

import numpy as np
import pytest

from ndspark.ml.hub.card import Card
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.ml.metrics.local_evaluator import estimate
from ndspark.ml.metrics.predictions import Predictions
from ndspark.spark_ext.errors import UserError
from tests.ml.metrics import photos
from tests.ml.metrics.measuring import bound, measured, observed, results


@pytest.mark.parametrize(("seed", "count", "copies"), [(0, 40, 3), (1, 40, 3), (2, 8, 150)])
def test_ties_crowds_sizes_and_surplus_boxes(seed, count, copies):
    rng = np.random.default_rng(seed)
    truths = photos.annotations(rng, count)
    found, facts = photos.detections(rng, truths, 4, copies), {"order": np.arange(count)}
    summary, by_class = photos.coco(truths, found)
    for name, value in summary.items():
        expected = None if value < 0 else pytest.approx(value, abs=1e-12)
        assert measured(name, found, truths, facts=facts) == expected, name
    assert results("map", found, truths, facts=facts)["map_by_class"] == pytest.approx(by_class)
    backwards = {name: rows[::-1] for name, rows in found.items()}  # with no ids to break ties
    assert measured("map", backwards, truths[::-1], 5) == measured("map", found, truths)


TRUE = np.array([[40, 30, 140, 230], [200, 60, 360, 120]], "f4")
TRUTHS = [[{"box": box, "label": label} for box, label in zip(TRUE, (1, 2), strict=True)]]
BOXES = np.vstack([TRUE, TRUE + 2, [[0, 0, 9, 9]] * 8]).astype("f4")  # two twins for NMS to take
CLASS_SCORES = np.zeros((12, 3), "f4")
CLASS_SCORES[[0, 1, 2, 3], [1, 2, 1, 2]] = 0.9, 0.6, 0.8, 0.5
SCORES_AND_LABELS = {"scores": np.array([[0.9, 0.6]], "f4"), "labels": np.array([[1, 2]])}


def centred(boxes):
    return np.hstack([boxes[:, :2] + boxes[:, 2:], 2 * (boxes[:, 2:] - boxes[:, :2])]) / 2


def on_photo(outputs, **settings):
    return measured("map", outputs, TRUTHS, facts={"sizes": [photos.SIZE]}, **settings)


@pytest.mark.parametrize(
    ("boxes", "settings"),
    [
        (TRUE / [400, 300, 400, 300], {}),
        (TRUE[:, [1, 0, 3, 2]], {"form": "yxyx"}),
        (np.hstack([TRUE[:, :2], TRUE[:, 2:] - TRUE[:, :2]]), {"form": "xywh"}),
        (centred(TRUE) / [400, 300, 400, 300], {"form": "cxcywh", "frame": "unit"}),
        (TRUE * [1.6, 640 / 300, 1.6, 640 / 300], {"frame": "stretched", "size": 640}),
        (TRUE * 1.6 + [0, 80, 0, 80], {"frame": "letterbox", "size": 640}),
        (TRUE / 2, {"card": Card(None, image=ImagePrep("inside", (200, 200), pad_to=(200, 200)))}),
    ],
)
def test_forms_and_frames(boxes, settings):
    assert on_photo({"out": boxes[None], **SCORES_AND_LABELS}, boxes="out", **settings) == 1


def test_one_output_or_a_score_for_each_class():
    v8 = np.hstack([centred(BOXES), CLASS_SCORES]).T[None]
    v5 = np.hstack([centred(BOXES), CLASS_SCORES.max(1, keepdims=True), CLASS_SCORES > 0])[None]
    assert on_photo({"out": v8}) == on_photo({"out": v8}, boxes="out", form="cxcywh") == 1
    assert on_photo({"out": v5}, objectness=True) == on_photo({"out": v5}, classes="a,b,c") == 1
    assert on_photo({"out": v8}, threshold=0.7) == 0.5
    assert on_photo({"out": v8}, classes=[0, 2, 1]) == 0
    assert on_photo({"out": np.column_stack([TRUE, [0.9, 0.6], [1, 2]])[None]}) == 1
    logits = {"boxes": TRUE[None], "scores": np.array([[[-1, 2, 0, 3], [0, 0, 2, 1]]], "f4")}
    assert on_photo(logits, activation="softmax", background=-1) == 1
    for outputs, message in [
        ({"out": v5}, "objectness=true"),
        (logits, "activation=sigmoid"),
        ({"a": TRUE[None], "b": TRUE[None]}, "--set boxes=OUTPUT"),
        ({"out": v8[:, :-1]}, "label is 2, expected 0 to 1"),
    ]:
        with pytest.raises(UserError, match=message):
            on_photo(outputs)


def test_categories_are_matched_by_name():
    outputs = {"boxes": TRUE[None], **SCORES_AND_LABELS, "labels": np.array([[1, 0]])}
    assert on_photo(outputs, classes="bus,car", stored={1: "car", 2: "bus"}) == 1
    with pytest.raises(UserError, match="'tram' is none of"):
        on_photo(outputs, classes="bus,car", stored={1: "car", 2: "tram"})


def test_a_score_for_each_of_the_tables_ids_is_taken_in_their_order():
    outputs = {"boxes": TRUE[None], "scores": np.array([[[0.9, 0.1], [0.2, 0.8]]], "f4")}
    assert on_photo(outputs, stored={1: "car", 2: "bus"}) == 1
    metric = bound("map", {"out": np.zeros((1, 84, 500), "f4")}, stored={1: "car", 90: "brush"})
    with pytest.raises(UserError, match="label is 90, expected 0 to 79"):
        metric.check_labels(np.array([1, 90]))


def checked_map(true, predicted, **settings):
    """Return the mAP of a detector that finds every box, and then pads its answer with zeros."""
    boxes = np.array([[50 * n, 0, 50 * n + 40, 40] for n in range(len(true))] + [[0] * 4], "f4")
    truths = [[{"box": box, "label": label} for box, label in zip(boxes, [*true, -1], strict=True)]]
    scores = np.array([[0.9] * len(true) + [0]], "f4")
    outputs = {"boxes": boxes[None], "scores": scores, "labels": np.array([[*predicted, 0]])}
    metric = bound("map", outputs, **settings)
    found, _ = estimate(metric, observed(metric, outputs, truths))
    metric.check_totals(found.totals)
    return found.value


@pytest.mark.parametrize(
    ("true", "predicted"),
    [([1, 2], [0, 1]), ([3, 18], [2, 16]), ([0, 1], [1, 2]), ([1, 2, 5], [1, 2, 3])],
)
def test_a_detector_that_numbers_its_classes_another_way_is_refused(true, predicted):
    for card in (None, Card(None, tuple(f"LABEL_{number}" for number in range(20)))):
        with pytest.raises(UserError, match=f"{true[-1]} as {predicted[-1]}.*--set classes="):
            checked_map(true, predicted, card=card)
    ids = [dict(zip(predicted, true, strict=True)).get(n, 100 + n) for n in range(20)]
    assert checked_map(true, predicted, classes=ids) == 1
    assert checked_map(true, predicted, match="numbers") < 1


@pytest.mark.parametrize(
    ("predicted", "expected"),
    [([1, 2, 3], 1), ([1, 2, 0], 2 / 3), ([3, 2, 1], 1 / 3), ([0] * 3, 0)],
)
def test_padding_and_plain_mistakes_are_no_other_numbering(predicted, expected):
    assert checked_map([1, 2, 3], predicted) == pytest.approx(expected)


def test_a_box_that_only_moves_makes_its_photo_more_wrong():
    outputs = {"boxes": TRUE[None], **SCORES_AND_LABELS}
    moved = outputs | {"boxes": (TRUE + np.float32([[15, 0, 15, 0], [0] * 4]))[None]}  # IoU 0.74
    wrong = [
        bound("map", o).row_errors(Predictions(1, o, TRUTHS)).errors[0] for o in (outputs, moved)
    ]
    assert wrong == [0, 0.5]
