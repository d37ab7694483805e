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


def test_classes_that_are_numbered_another_way_are_noticed():
    metric = bound("map", {"out": np.zeros((1, 84, 500), "f4")})
    with pytest.raises(UserError, match="label is 90, expected 0 to 79"):
        metric.check_labels(np.array([1, 90]))
    for first, warns in [(0, True), (1, False)]:
        outputs = {
            "boxes": TRUE[None],
            **SCORES_AND_LABELS,
            "labels": np.array([[first, first + 1]]),
        }
        metric = bound("map", outputs)
        found, _ = estimate(metric, observed(metric, outputs, TRUTHS))
        assert bool(metric.warning(found.totals)) == warns


def test_a_box_that_only_moves_makes_its_photo_more_wrong():
    outputs = {"boxes": TRUE[None], **SCORES_AND_LABELS}
    moved = outputs | {"boxes": (TRUE + np.float32([[15, 0, 15, 0], [0] * 4]))[None]}  # IoU 0.74
    wrong = [
        bound("map", o).row_errors(Predictions(1, o, TRUTHS)).errors[0] for o in (outputs, moved)
    ]
    assert wrong == [0, 0.5]
