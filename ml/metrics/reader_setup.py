"""Configure the readers of a model's outputs, from the user's settings and from the model."""

import numpy as np

from ndspark.ml.metrics.model_info import ModelInfo
from ndspark.ml.metrics.predictions import Predictions
from ndspark.ml.metrics.reading.annotations import AnnotationReader
from ndspark.ml.metrics.reading.box_frames import RESIZED_FRAMES, BoxFrame
from ndspark.ml.metrics.reading.boxes import BoxReader
from ndspark.ml.metrics.reading.class_mapping import NO_LABEL, ClassMapping
from ndspark.ml.metrics.reading.classes import ClassReader
from ndspark.ml.metrics.reading.label_names import DeclaredNames, LabelNames
from ndspark.ml.metrics.reading.name_matching import Classes
from ndspark.ml.metrics.settings import (
    BOX_OUTPUT_SETTINGS,
    MetricSettings,
    parse_classes,
    parse_list,
)
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage.class_names import UNLABELLED


def class_mapping(
    model: ModelInfo, output: str, settings: MetricSettings, label_names: LabelNames
) -> ClassMapping:
    """Return how the table's labels map to the classes of one output."""
    classes = parse_classes(settings.get("classes")) or model.classes(output)
    class_count = model.score_count(output)
    if class_count == 1:
        # A single score is that of class 1 out of two. Names are of use only if both have one.
        class_count = 2
        if classes and len(classes) != 2:
            classes = None
    return ClassMapping.checked(
        classes,
        _label_names(settings, label_names, classes),
        class_count=class_count,
        match=settings.get("match"),
        gives_text=model.gives_text(output),
    )


def absent_labels(label_names: LabelNames) -> tuple[int, ...]:
    """Return the numbers that stand where a row, a token or a pixel has no label."""
    is_declared = label_names and isinstance(label_names, DeclaredNames)
    return (NO_LABEL, UNLABELLED) if is_declared else (NO_LABEL,)


def reduces_labels(model: ModelInfo, mapping: ClassMapping) -> bool:
    """Say whether a mask counts the model's classes from 1, as the card says unless settings do."""
    by_card = model.card.image is not None and model.card.image.reduce_labels
    return by_card and not mapping.match_numbers and not mapping.changes_numbers


def _label_names(
    settings: MetricSettings, stored_names: LabelNames, classes: Classes | None
) -> LabelNames:
    """Return the names of the table's class numbers: the setting `names`, or else those stored."""
    names = parse_classes(settings.get("names"))
    if not names:
        return stored_names
    if not classes or settings.get("match") == "numbers":
        raise UserError("names are matched to the model's own. Give those too, with classes.")
    return dict(enumerate(map(str, names)))


def class_reader(
    model: ModelInfo,
    output: str,
    settings: MetricSettings,
    label_names: LabelNames,
    per_position: bool,
) -> ClassReader:
    """Return the reader of a classifier's output.

    `per_position` says that the metric itself is one of tokens or pixels.
    """
    task = model.task_for(output, labelled=True)
    shape = model.row_shape(output)
    has_free_axis = len(shape) > 1 and not all(isinstance(size, int) for size in shape)
    per_position = per_position or has_free_axis or task.labels_each_position

    mapping = class_mapping(model, output, settings, label_names)
    class_count = None if per_position else model.score_count(output)
    if not class_count and mapping.classes and model.gives_floats(output):
        class_count = len(mapping.classes)

    # After a crop or padding, a segmenter's output no longer covers the same area as the label.
    preprocessing = model.card.image
    crops_or_pads = preprocessing and (preprocessing.crop or preprocessing.pad_to)
    return ClassReader(
        output,
        mapping,
        class_count=class_count,
        per_position=per_position,
        multi_label=task.multi_label,
        ignore=parse_list(settings.get("ignore")),
        absent_labels=absent_labels(label_names),
        lists_classes=bool(label_names) and isinstance(label_names, DeclaredNames),
        reduces_labels=reduces_labels(model, mapping),
        resize=settings.get("resize", task.labels_each_pixel and not crops_or_pads),
        gives_text=model.gives_text(output),
        gives_probabilities=model.gives_probabilities(output),
        lists_top_classes=model.lists_top_classes(output),
    )


def box_readers(
    model: ModelInfo, settings: MetricSettings, label_names: LabelNames
) -> tuple[BoxReader, AnnotationReader]:
    """Return the readers of a detector's outputs and of the table's annotations."""
    boxes, scores, labels = _box_outputs(model, settings)
    # A lone output is YOLO's raw one, unless it has a box, a score and a label in six numbers.
    is_raw_yolo = not scores and model.row_shape(boxes)[-1:] != (6,)
    form = settings.get("form", "cxcywh" if is_raw_yolo else "xyxy")
    classes = parse_classes(settings.get("classes")) or model.card.classes
    reader = BoxReader(
        boxes_output=boxes,
        scores_output=scores,
        labels_output=labels,
        frame=_box_frame(model, settings, boxes),
        class_count=len(classes) if classes else None,
        form="cxcywh" if form == "yolo" else form,
        objectness=settings.get("objectness"),
        activation=settings.get("activation"),
        background=settings.get("background"),
        nms=settings.get("nms"),
        threshold=settings.get("threshold"),
    )
    class_count = reader.class_count or _declared_class_count(model, reader)
    mapping = ClassMapping.checked(
        classes,
        _label_names(settings, label_names, classes),
        match=settings.get("match"),
        class_count=class_count if reader.background is None else None,
        of_boxes=True,
    )
    return reader, AnnotationReader(mapping, class_count)


def _box_outputs(model: ModelInfo, settings: MetricSettings) -> tuple[str, str | None, str | None]:
    """Return the names of the outputs that hold the boxes, the scores and the labels."""
    names: list[str | None] = []
    for setting in BOX_OUTPUT_SETTINGS:
        if settings.get(setting):
            model.output(settings[setting])  # This refuses an unknown name.
            names.append(settings[setting])
        else:
            names.append(setting if setting in model.outputs else None)
    boxes, scores, labels = names
    if len(model.outputs) == 1:
        (boxes,) = model.outputs

    if boxes is not None:
        shape = model.row_shape(boxes)
        may_hold_its_scores = not labels and shape[-1:] != (4,) and len(shape) != 1
        if scores is not None or may_hold_its_scores:
            return boxes, scores, labels
    raise UserError(
        f"cannot tell the boxes, scores and labels among the outputs: {model.describe_outputs()}. "
        "Name them, with --set boxes=OUTPUT --set scores=OUTPUT --set labels=OUTPUT."
    )


def _box_frame(model: ModelInfo, settings: MetricSettings, boxes_output: str) -> BoxFrame:
    """Return the coordinate frame in which the model gives its boxes."""
    sides = parse_list(settings.get("size"))
    if len(sides) > 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise UserError(f"size is {settings['size']!r}, expected SIDE or HEIGHT,WIDTH.")
    input_size = (sides[0], sides[-1]) if sides else model.input_size()

    name = settings.get("frame")
    if name in RESIZED_FRAMES and not input_size:
        raise UserError(f"frame={name} needs the size of the model's input: --set size=640.")
    task = model.card.task
    if not name and task and task.finds_boxes and boxes_output == "boxes":
        name = "photo"  # The task's `postprocess` has scaled the boxes to the photo.
    return BoxFrame(name, input_size, model.card.image)


def _declared_class_count(model: ModelInfo, reader: BoxReader) -> int | None:
    """Return how many classes a detector scores, by decoding zeros of its declared shapes."""
    if reader.labels_output:
        return None
    zeros = {}
    for name in reader.outputs:
        shape = model.row_shape(name)
        sizes = [size for size in shape if isinstance(size, int)]
        if not shape or len(sizes) != len(shape):
            return None
        zeros[name] = np.zeros((1, *sizes))
    _, class_count = reader.decode(Predictions(1, zeros), row=0)
    return class_count
