"""Turn a detector's raw outputs into boxes, scores and labels, as its image processor does.

A processor's own decoding drops boxes below a threshold, one row at a time, so it cannot be traced
for a batch. Processors follow one of two rules, which are written here for whole batches. The right
one is found by comparing each with the processor on random outputs.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ndspark.ml.hub.exporting.loaded import Tensors
from ndspark.ml.hub.pixels import ImagePrep
from ndspark.spark_ext.errors import UserError

Decode = Callable[[Any], Tensors]  # from `logits` and `pred_boxes` to boxes, scores and labels


def decoder(processor: Any, prep: ImagePrep) -> Decode:
    """Return a traceable function that decodes a detector's outputs as `processor` does."""
    if prep.crop:
        raise UserError("its processor crops, so its boxes would not be shares of the whole photo.")

    # The model runs once before it is traced, so the cache keeps this search out of the trace.
    @functools.cache
    def rule_for(queries: int, classes: int) -> Decode:
        return _find_rule(processor, queries, classes)

    def decode(outputs: Any) -> Tensors:
        _, queries, classes = outputs.logits.shape
        return rule_for(queries, classes)(outputs)

    return decode


def _find_rule(processor: Any, queries: int, classes: int) -> Decode:
    """Return the rule that gives what the processor gives, on random outputs of this size."""
    random = torch.Generator().manual_seed(0)
    outputs = SimpleNamespace(
        logits=torch.randn(1, queries, classes, generator=random),
        pred_boxes=torch.rand(1, queries, 4, generator=random),
    )
    # A threshold of -1 keeps every box, and a picture of 1×1 leaves the coordinates as shares.
    expected = processor.post_process_object_detection(outputs, -1.0, [(1, 1)])[0]
    top_pairs = functools.partial(_decode_top_pairs, count=len(expected["scores"]))
    for rule in (_decode_best_class, top_pairs):
        if all(_close(batch[0], expected[name]) for name, batch in rule(outputs).items()):
            return rule
    raise UserError(f"ndspark cannot reproduce how {type(processor).__name__} decodes boxes.")


def _close(ours: Any, theirs: Any) -> bool:
    return ours.shape == theirs.shape and torch.allclose(ours, theirs, atol=1e-6)


def _decode_best_class(outputs: Any) -> Tensors:
    """Give each query's box its most probable class, as DETR does. The last class means none."""
    scores, labels = outputs.logits.softmax(-1)[..., :-1].max(-1)
    return {"boxes": _to_corners(outputs.pred_boxes), "scores": scores, "labels": labels}


def _decode_top_pairs(outputs: Any, count: int) -> Tensors:
    """Keep the `count` best pairs of a query and a class, as Deformable DETR does.

    Each class has its own sigmoid, so one query's box may be kept with several labels.
    """
    classes = outputs.logits.shape[-1]
    scores, pairs = outputs.logits.sigmoid().flatten(1).topk(count)  # (batch, count)
    corners = _to_corners(outputs.pred_boxes)  # (batch, queries, 4)
    queries = pairs // classes
    boxes = corners.gather(1, queries[..., None].expand(-1, -1, 4))
    return {"boxes": boxes, "scores": scores, "labels": pairs % classes}


def _to_corners(boxes: Any) -> Any:
    """Convert boxes from (centre x, centre y, width, height) to (xmin, ymin, xmax, ymax)."""
    centres = boxes[..., :2]
    sizes = boxes[..., 2:]
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
