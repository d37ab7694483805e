"""Areas, IoU and non-maximum suppression, against pycocotools and torchvision."""

import numpy as np
import pytest
from pycocotools import mask as coco

from ndspark.spark_ext import Box2d
from ndspark.spark_ext.numeric.boxes import areas, iou, non_max_suppression, pairwise_iou


def random_boxes(count, seed=0):
    """Return boxes on a coarse grid, so that some are empty, equal or just touching."""
    rng = np.random.default_rng(seed)
    starts = rng.integers(0, 20, (count, 2))
    return np.hstack([starts, starts + rng.integers(0, 15, (count, 2))]).astype(float)


def as_xywh(boxes):
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def test_pairwise_iou_is_cocos_with_and_without_crowds():
    first, second = random_boxes(50) / 3, random_boxes(30, seed=1) / 3
    crowd = np.arange(30) % 3 == 0
    with_crowds = coco.iou(as_xywh(first), as_xywh(second), crowd.tolist())
    without = coco.iou(as_xywh(first), as_xywh(second), [False] * 30)
    np.testing.assert_allclose(pairwise_iou(first, second, crowd), with_crowds, atol=1e-14)
    np.testing.assert_allclose(pairwise_iou(first, second), without, atol=1e-14)
    assert pairwise_iou(first[:0], second, crowd).shape == (0, 30)
    assert pairwise_iou(first, second[:0], crowd[:0]).shape == (50, 0)


def test_arrays_and_box_objects_give_cocos_areas_and_iou():
    first, second = random_boxes(200), random_boxes(200, seed=1)
    expected = coco.iou(as_xywh(first), as_xywh(second), [False] * 200).diagonal().tolist()
    assert iou(first, second).tolist() == expected
    assert [Box2d(*a).iou(Box2d(*b)) for a, b in zip(first, second, strict=True)] == expected
    assert iou(first[7], second[7]) == expected[7]
    assert areas(first).tolist() == as_xywh(first)[:, 2:].prod(1).tolist()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("box", [[1, 1, 1, 1], [3, 3, 1, 1], [3, 1, 1, 3], [0, 0, np.nan, 2]])
def test_a_degenerate_box_overlaps_nothing(box):
    boxes = np.array([box, [0, 0, 4, 4]], float)
    assert pairwise_iou(boxes, boxes).tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize("threshold", [0, 0.25, 0.5, 1])
@pytest.mark.parametrize("count", [0, 1, 300])
def test_suppression_keeps_what_torchvision_keeps(count, threshold):
    import torch
    from torchvision import ops

    rng = np.random.default_rng(0)
    boxes, scores, labels = random_boxes(count), rng.random(count), rng.integers(0, 5, count)
    tensors = [torch.from_numpy(array) for array in (boxes, scores, labels)]
    expected = ops.nms(*tensors[:2], threshold).tolist()
    assert non_max_suppression(boxes, scores, threshold).tolist() == expected

    by_class = ops.batched_nms(*tensors, threshold).tolist()
    for max_kept in (None, 0, 1, 7, 40, 1000):
        kept = non_max_suppression(boxes, scores, threshold, groups=labels, max_kept=max_kept)
        assert kept.tolist() == by_class[:max_kept]

    best = np.argsort(-scores)[:50]
    kept = non_max_suppression(boxes, scores, threshold, groups=labels, max_candidates=50)
    assert kept.tolist() == [index for index in by_class if index in best]


def test_of_equal_scores_the_earlier_box_is_kept():
    boxes = np.array([[5, 5, 6, 6], [0, 0, 2, 2], [0, 0, 2, 2], [5, 5, 6, 6]])
    assert non_max_suppression(boxes, np.ones(4), 0.5).tolist() == [0, 1]
