"""Check a metric's settings, and turn them into the readers of a model's outputs."""

import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ndspark.ml.metrics.answered import Answered
from ndspark.ml.metrics.reading.annotations import TruthReader
from ndspark.ml.metrics.reading.boxes import FORMS, FRAMES, BoxReader
from ndspark.ml.metrics.reading.classes import ClassReader
from ndspark.ml.metrics.reading.numbering import Classes, Numbering
from ndspark.ml.metrics.subject import Subject
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

Settings = Mapping[str, Any]
Stored = Mapping[int, str]  # the names that a table stores beside its class numbers

NUMBERING = ("classes", "names", "match")
CLASSES = (*NUMBERING, "ignore", "resize")
BOXES = ("boxes", "scores", "labels", "form", "frame", "size", "objectness", "activation")
BOXES += ("background", "nms", "threshold", *NUMBERING)  # type: ignore[assignment]

_CHOICES: dict[str, tuple[Any, ...]] = {
    "match": ("names", "numbers"),
    "average": ("macro", "micro", "weighted"),
    "form": (*FORMS, "yolo"),
    "frame": FRAMES,
    "activation": ("softmax", "sigmoid"),
    "resize": (True, False),
    "objectness": (True, False),
}
_RANGES = {
    "bins": (numbers.Integral, 1, 10_000),
    "background": (numbers.Integral, -1, 10**6),
    "nms": (numbers.Real, 0, 1),
    "threshold": (numbers.Real, 0, 1),
}


def check(key: str, value: Any) -> None:
    if key in _CHOICES and value not in _CHOICES[key]:
        raise UserError(f"{key} is {value!r}, expected {' or '.join(map(str, _CHOICES[key]))}.")
    if key in _RANGES:
        kind, least, most = _RANGES[key]
        if not isinstance(value, kind) or not least <= value <= most:  # type: ignore[operator]
            whole = "a whole number" if kind is numbers.Integral else "a number"
            raise UserError(f"{key} is {value!r}, expected {whole} from {least} to {most:,}.")


def _values(value: Any) -> tuple[Any, ...]:
    """Take a sequence, one value, or text with commas between. Digits are numbers if all are."""
    if isinstance(value, str):
        value = [item.strip() for item in value.split(",")]
        return tuple(map(int, value) if all(v.lstrip("-").isdecimal() for v in value) else value)
    return () if value is None else tuple(np.atleast_1d(value).tolist())


def _classes(value: Any) -> Classes | None:
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value.endswith(".txt")):
        try:
            lines = files.read_bytes(value).decode("utf-8-sig").strip().splitlines()
        except UnicodeDecodeError:
            raise UserError(f"{value} is not UTF-8 text. Save it so, a class on a line.") from None
        names = [line.strip() for line in lines]
        if not names or not all(names) or "\0" in names[0]:
            raise UserError(f"{value} has an empty line, expected UTF-8 with a class on each.")
        return tuple(map(int, names) if all(map(str.isdecimal, names)) else names)
    return _values(value) or None


def _stored(settings: Settings, stored: Stored, classes: Classes | None) -> Stored:
    if not (names := _classes(settings.get("names"))):
        return stored
    if not classes or settings.get("match") == "numbers":
        raise UserError("names are matched to the model's own. Give those too, with classes.")
    return dict(enumerate(map(str, names)))


def numbering(subject: Subject, output: str, settings: Settings, stored: Stored) -> Numbering:
    classes, width = (
        _classes(settings.get("classes")) or subject.classes(output),
        subject.width(output),
    )
    trusted, text = settings.get("match") == "numbers", subject.gives(output, "O")
    if width == 1:  # class 1's score of two, under one name or both
        classes, width = classes if len(classes or ()) == 2 else None, None
    return Numbering.of(classes, width, _stored(settings, stored, classes), trusted, text)


def class_reader(
    subject: Subject, output: str, settings: Settings, stored: Stored, spread: bool = False
) -> ClassReader:
    image, shape = subject.card.image, subject.shape(output)
    task = subject.task_for(output, labelled=True)
    free = len(shape) > 1 and not all(isinstance(size, int) for size in shape)
    spread = spread or free or task.labels_each_position
    whole = task.labels_each_pixel and not (image and (image.crop or image.pad_to))
    found = numbering(subject, output, settings, stored)
    width = None if spread else subject.width(output)
    return ClassReader(
        output,
        found,
        width or (len(found.classes) if found.classes and subject.gives(output, "f") else None),
        spread,
        task.multi_label,
        _values(settings.get("ignore")),
        settings.get("resize", whole),
        subject.gives(output, "O"),
        subject.probabilities(output),
        subject.lists_top_classes(output),
    )


def box_readers(
    subject: Subject, settings: Settings, stored: Stored
) -> tuple[BoxReader, TruthReader]:
    names = {key: settings.get(key) for key in ("boxes", "scores", "labels")}
    for name in filter(None, names.values()):
        subject.output(name)
    names = {key: name or (key if key in subject.outputs else None) for key, name in names.items()}
    if len(subject.outputs) == 1:
        names["boxes"] = next(iter(subject.outputs))
    boxes, scores, labels = names.values()
    shape = subject.shape(boxes) if boxes else ()
    if boxes is None or (scores is None and (labels or shape[-1:] == (4,) or len(shape) == 1)):
        raise UserError(
            f"cannot tell the boxes, scores and labels among the outputs: {subject.listed()}. "
            "Name them, with --set boxes=OUTPUT --set scores=OUTPUT --set labels=OUTPUT."
        )
    form = settings.get("form", "xyxy" if scores or shape[-1:] == (6,) else "cxcywh")
    classes = _classes(settings.get("classes")) or subject.card.classes
    frame, sides = settings.get("frame"), _values(settings.get("size"))
    if len(sides) > 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise UserError(f"size is {settings['size']!r}, expected SIDE or HEIGHT,WIDTH.")
    size = (sides[0], sides[-1]) if sides else subject.input_size()
    if frame in ("stretched", "letterbox") and not size:
        raise UserError(f"frame={frame} needs the size of the model's input: --set size=640.")
    if subject.card.task and subject.card.task.finds_boxes and boxes == "boxes":
        frame = frame or "photo"  # The task's `postprocess` has scaled them to the photo.
    passed = ("objectness", "activation", "background", "nms", "threshold")
    found = BoxReader(
        boxes,
        scores,
        labels,
        "cxcywh" if form == "yolo" else form,
        **{key: settings.get(key) for key in passed},
        frame=frame,
        size=size,
        prep=subject.card.image,
        classes=len(classes) if classes else None,
    )
    trusted = settings.get("match") == "numbers"
    matched = Numbering.of(classes, None, _stored(settings, stored, classes), trusted)
    return found, TruthReader(matched, found.classes or _declared_classes(subject, found))


def _declared_classes(subject: Subject, reader: BoxReader) -> int | None:
    """Return the number of classes that a detector scores, if its graph declares the shapes."""
    shapes = {name: subject.shape(name) for name in (reader.boxes, reader.scores) if name}
    if reader.labels or not all(s and all(isinstance(n, int) for n in s) for s in shapes.values()):
        return None
    empty: Any = {name: np.zeros((1, *map(int, map(str, shape)))) for name, shape in shapes.items()}
    return reader.decoded(Answered(1, empty), 0)[1]
