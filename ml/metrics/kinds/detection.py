"""COCO's mean average precision of boxes, over all sizes or one."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndspark.ml.metrics.answered import Answered
from ndspark.ml.metrics.measure import Items, Misses, Observation, Parts, Ranked, Remark, Totals
from ndspark.ml.metrics.reading.annotations import Truth, TruthReader
from ndspark.ml.metrics.reading.boxes import BoxReader, Found
from ndspark.ml.metrics.reading.numbering import check_range
from ndspark.ml.tasks.probabilities import Reading
from ndspark.spark_ext.numeric.boxes import areas, pairwise_iou

IOUS = np.linspace(0.5, 0.95, 10)
LEVELS = {"map": range(10), "map50": [0], "map75": [5]}  # which of those each averages
SIZES = {"": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
SURE = 0.5  # the least score of a box that a page shows, or that two models must agree on
_RECALLS = np.linspace(0, 1, 101)
_MOST = 100  # boxes of a class in a photo
_LEAST, _GREATEST = np.array(list(SIZES.values())).T[:, :, None]
_BITS = 2 ** np.arange(len(IOUS))


def match(found: Found, truth: Truth) -> tuple[Found, np.ndarray, np.ndarray, np.ndarray]:
    """Give each box, the surest first, the free true box that it overlaps most.

    Return the boxes in that order, their hits and those that count for nothing, both as
    (boxes, sizes, IoUs), and which true boxes count for each size.
    """
    order = np.argsort(-found.scores, kind="stable")
    if len(order) > _MOST:
        labels = found.labels[order]
        surplus = [np.flatnonzero(labels == label)[_MOST:] for label in np.unique(labels)]
        order = np.delete(order, np.concatenate(surplus))
    found = Found(found.boxes[order], found.scores[order], found.labels[order])
    counts = ~truth.crowd & (truth.area >= _LEAST) & (truth.area <= _GREATEST)  # (sizes, true)
    size = areas(found.boxes)
    idle = np.repeat(((size < _LEAST) | (size > _GREATEST)).T[:, :, None], len(IOUS), 2)
    hit, free = np.zeros_like(idle), np.ones((len(SIZES), len(IOUS), len(truth.labels)), bool)
    ious = pairwise_iou(found.boxes, truth.boxes, truth.crowd) * (
        found.labels[:, None] == truth.labels
    )
    for box in np.flatnonzero((ious >= IOUS[0]).any(1)):
        near = np.flatnonzero(ious[box] >= IOUS[0])
        near = near[np.argsort(ious[box, near], kind="stable")][::-1]  # the later wins a tie
        open_ = free[:, :, near] & (ious[box, near] >= IOUS[:, None])
        real = open_ & counts[:, None, near]
        hit[box], taken = real.any(2), open_.any(2)
        idle[box] = np.where(taken, ~hit[box], idle[box])
        chosen = near[np.where(hit[box], real.argmax(2), open_.argmax(2))][taken]
        free[*np.nonzero(taken), chosen] = truth.crowd[chosen]
    return found, hit, idle, counts


def sure(found: Found) -> Found:
    kept = found.scores >= SURE
    return Found(found.boxes[kept], found.scores[kept], found.labels[kept])


def drawn(boxes: np.ndarray, names: list[str], size: tuple[int, int] | None) -> list[Any]:
    """Return boxes as a `Remark` holds them."""
    if size is None:
        return []
    return list(zip((boxes / np.tile(size[::-1], 2)).tolist(), names, strict=True))[:30]


@dataclass(frozen=True)
class Matcher:
    found: BoxReader
    truth: TruthReader

    def read(self, answered: Answered) -> dict[Reading, list[tuple[Any, ...]]]:
        (readings, width), truths = answered.view(self.found), answered.view(self.truth)
        for truth in truths if width else ():
            check_range(truth.labels, width or 0)
        tiny = any((abs(truth.boxes) <= 1).all(1).any() for truth in truths)
        if tiny and len(readings) > 1:  # the annotations are from 0 to 1 as well
            readings = {(): readings[()]}
        return {reading: list(map(match, rows, truths)) for reading, rows in readings.items()}


class MeanAveragePrecision(Ranked):
    """An item is a box, or the count of a class's true boxes in a photo.

    Its numbers: the score, the photo's place in a tie, the box's place in the photo, a bit for
    each IoU at which it hits, a bit for each at which it counts for nothing, and that count.
    """

    def __init__(self, matcher: Matcher, name: str, size: str = "") -> None:
        self.matcher, self.levels, self.size = matcher, LEVELS[name], list(SIZES).index(size)
        reader = matcher.found
        self.outputs = tuple(filter(None, (reader.boxes, reader.scores, reader.labels)))
        self.undefined = None if size else "the annotations hold no box that is not a crowd."

    def check(self, labels: np.ndarray) -> None:
        self.matcher.truth.numbers(labels)

    def observe(self, answered: Answered) -> Observation:
        return {
            reading: Items.joined([self._items(answered, *row) for row in enumerate(rows)])
            for reading, rows in answered.view(self.matcher).items()
        }

    def _items(self, answered: Answered, row: int, matched: tuple[Any, ...]) -> Items:
        (found, hit, idle, counts), truth = matched, answered.view(self.matcher.truth)[row]
        place = zlib.crc32(truth.boxes.tobytes()) if answered.order is None else answered.order[row]
        classes, true = np.unique(truth.labels[counts[self.size]], return_counts=True)
        hits, idles = (flags[:, self.size] @ _BITS for flags in (hit, idle))
        boxes = Items.each(found.scores, place, np.arange(len(hits)), hits, idles, 0).values
        kept = ~idle[:, self.size, self.levels].all(1)
        values = np.vstack([boxes[kept], Items.each(0.0, 0, 0, 0, _BITS.sum(), true).values])
        keys = np.concatenate([found.labels[kept], classes])
        return Items(np.full(len(keys), row, np.int32), keys, values)

    def _curves(self, items: Items) -> Any:
        """Yield for each IoU the items that count, the surest first, their hits, and precision."""
        score, photo, place, hits, idle, _ = items.values.T
        order = np.lexsort((idle, hits, place, photo, -score))
        hits, idle = hits.astype(int), idle.astype(int)
        for level in self.levels:
            counted = order[(idle[order] >> level) & 1 == 0]
            hit = (hits[counted] >> level) & 1
            yield counted, hit, hit.cumsum() / np.arange(1, len(hit) + 1)

    def rank(self, items: Items) -> tuple[float, float]:
        if not (true := items.values[:, 5].sum()):
            return 0.0, 0.0
        total = 0.0
        for _, hit, precision in self._curves(items):
            best = np.maximum.accumulate(np.append(precision, 0)[::-1])[::-1]
            total += best[np.searchsorted(hit.cumsum() / true, _RECALLS)].mean()
        return total / len(self.levels), 1.0

    def effects(self, items: Items) -> Parts:
        """A hit adds the best precision from there on, and any box moves the later precisions."""
        own, adds = items.values[:, 5], np.zeros(len(items.rows))
        if not (true := own.sum()):
            return adds, adds
        for counted, hit, precision in self._curves(items):
            best, places = np.maximum.accumulate(precision[::-1])[::-1], np.arange(len(hit))
            peaks = np.minimum.accumulate(np.where(precision == best, places, len(hit))[::-1])[::-1]
            weight = np.bincount(peaks, hit, len(hit)) / np.maximum(places, 1)
            later = [values[::-1].cumsum()[::-1] for values in (weight, weight * precision)]
            adds[counted] += hit * (best + later[0]) - later[1]
            adds -= own * (hit @ best) / true
        _, photo = np.unique(items.rows, return_inverse=True)
        rest, last = true - np.bincount(photo, own)[photo], own == true
        adds = np.where(rest > 0, adds / len(self.levels) / np.maximum(rest, 1), 0)
        return np.where(last, self.rank(items)[0], adds) if last.any() else adds, last * 1.0

    def results(self, name: str, value: float, totals: Totals, reading: Reading) -> dict[str, Any]:
        if self.size:
            return {name: None if math.isnan(value) else value}
        each = sorted((key, float(part)) for key, (part, weight) in totals.items() if weight)
        return {name: value, f"{name}_by_class": {self._name(key): part for key, part in each}}

    def doubt(self, totals: Totals) -> str | None:
        numbering = self.matcher.truth.numbering
        if self.size or numbering.classes or numbering.trusted or 0 not in totals or totals[0][1]:
            return None
        return (
            "the model finds class 0, which no annotation has, so the two may number their classes "
            "differently. Give the model's classes in order, with --set classes=A,B,C or "
            "classes=FILE.txt. If the numbers agree, say so with --set match=numbers."
        )

    def _name(self, number: int) -> str:
        return self.matcher.truth.numbering.name(number)

    def misses(self, answered: Answered) -> Misses:
        """A photo is as wrong as its false and missed boxes. A loose box is missed in part."""
        rows = next(iter(answered.view(self.matcher).values()))
        truths, tallies, wrong = answered.view(self.matcher.truth), [], []
        for found, hit, idle, counts in rows:
            shown = (found.scores >= SURE) & ~idle[:, 0, 0]
            hits, true = int(hit[shown, 0, 0].sum()), int(counts[0].sum())
            tallies.append((hits, int(shown.sum()) - hits, true))
            wrong.append(true - hit[shown, 0].sum() / len(IOUS) + shown.sum() - hits)

        def remark(row: int) -> Remark:
            (hits, false, true), found, truth = tallies[row], sure(rows[row][0]), truths[row]
            boxes, true_boxes = (
                drawn(side.boxes, list(map(self._name, side.labels)), answered.size(row))
                for side in (found, truth)
            )
            return Remark(f"{hits} found, {false} false", f"{true} objects", boxes, true_boxes)

        return np.array(wrong, float), remark
