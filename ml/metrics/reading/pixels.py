"""Line one row's output up with a label for each of its pixels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ndspark.ml.metrics.arrays import is_text
from ndspark.ml.metrics.reading.class_predictions import AlignedRow
from ndspark.ml.metrics.reading.name_matching import HOW_TO_MATCH_NUMBERS
from ndspark.ml.tasks.class_maps import best_classes, resize_map
from ndspark.spark_ext import Image
from ndspark.spark_ext.errors import UserError

# All that matters of a pixel's single score is where it lies against 0, 0.5 and 1. That tells
# whether it can be a probability, and which class it means as a probability or as a logit. These
# scores stand for the five cases: below 0, exactly 0, up to 0.5, up to 1, and above 1.
_REPRESENTATIVE_SCORES = np.array([-1, 0, 0.25, 0.75, 2])

VOID_PIXEL = 255  # Most data sets give this label to a pixel that has no class.
_MAX_BINCOUNT = 2**20  # Codes below this are counted in an array, which is faster than sorting.


def label_array(cell: Any) -> np.ndarray:
    """Return a row's labels as an array: one for each token, or a map with one for each pixel.

    The cell may be a list, an array, a mask, or an image whose pixels are class numbers.
    """
    if isinstance(cell, Mapping) or (isinstance(cell, list) and cell and isinstance(cell[0], dict)):
        raise UserError(
            "the labels are annotations, which map, map50 and map75 take. Other metrics need a "
            "class for each row, token or pixel."
        )
    if isinstance(cell, Image):
        # The raw pixels are a palette's indices and not its colours, and all 16 bits of a grey.
        return _grey_channel(cell.to_numpy("raw"))
    label = np.atleast_1d(cell.to_numpy() if hasattr(cell, "to_numpy") else cell)
    if label.ndim == 3 and label.shape[2] == 3 and label.dtype == np.uint8:
        return _grey_channel(label)
    if label.ndim == 3 and 1 in label.shape:
        return label.squeeze(label.shape.index(1))
    return label


def _grey_channel(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[2] > 2 and (pixels[..., 1:3] != pixels[..., :1]).any():
        raise UserError(
            "a label is a picture in colour, expected a class's number at each pixel. "
            "Save the masks with a palette or in grey, or store them as arrays."
        )
    return pixels[..., 0]


def align_pixels(
    output: np.ndarray, label: np.ndarray, resize: bool, pixel_mask: np.ndarray | None
) -> AlignedRow | None:
    """Return a row's output and label for each pixel, or None if they do not fit.

    The output is scores with the classes first or last, one score for each pixel, or a map of
    classes. With `resize`, an output of another size is resized to the label's. Where a
    `pixel_mask` of the label's size is false, both are padding and are left out.
    """
    if output.ndim == label.ndim + 1:
        has_classes_last = output.shape[:-1] == label.shape and output.shape[1:] != label.shape
        if has_classes_last:
            output = np.moveaxis(output, -1, 0)
        if len(output) == 1:
            output = output[0]
    elif output.ndim != label.ndim:
        return None

    same_size = output.shape[-label.ndim :] == label.shape
    if not same_size and not (resize and label.ndim == 2):
        return None
    if output.ndim > label.ndim:
        class_count: int | None = len(output)
        output = best_classes(output, label.shape)
    else:
        class_count = 2 if output.dtype.kind == "f" else None
        if not same_size:
            output = resize_map(output, label.shape)
    if pixel_mask is not None and pixel_mask.shape == label.shape:
        output, label = output[pixel_mask], label[pixel_mask]
    return AlignedRow(output.ravel(), label.ravel(), is_map=True, class_count=class_count)


def count_pixels(pixels: AlignedRow) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct pairs of an output and a label, as outputs, labels and their counts."""
    labels = _integer_labels(pixels.labels)
    scores = pixels.outputs
    if scores.dtype.kind != "f":
        return _count_pairs(scores.astype(np.int64, copy=False), labels)
    cases = (scores >= 0).astype(np.int8) + (scores > 0) + (scores > 0.5) + (scores > 1)
    cases, labels, counts = _count_pairs(cases.astype(np.int64), labels)
    return _REPRESENTATIVE_SCORES[cases], labels, counts


def check_no_void_class(counted: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> None:
    """Refuse to score 255 as a class of a model that never gives so high a number.

    `counted` has what `count_pixels` returned for each row.
    """
    highest_output = max(outputs.max(initial=0) for outputs, _, _ in counted)
    highest_label = max(labels.max(initial=0) for _, labels, _ in counted)
    if highest_output < highest_label == VOID_PIXEL:
        raise UserError(
            f"a label is {VOID_PIXEL}, which is higher than any class that the model gave. If it "
            f"marks pixels with no class, pass --set ignore={VOID_PIXEL}. If the masks are black "
            f"and white, pass --set classes=0,{VOID_PIXEL}. {HOW_TO_MATCH_NUMBERS}"
        )


def _integer_labels(labels: np.ndarray) -> np.ndarray:
    if not is_text(labels):
        integers = labels.astype(np.int64)
        if labels.dtype.kind != "f" or (integers == labels).all():
            return integers
    raise UserError(f"a map of labels holds {labels.dtype}, expected whole numbers.")


def _count_pairs(
    outputs: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Count pairs of integers, by packing each pair into one code that is 0 or more."""
    lowest_label = int(labels.min(initial=0))
    lowest_output = int(outputs.min(initial=0))
    output_span = int(outputs.max(initial=0)) - lowest_output + 1
    codes = (labels - lowest_label) * output_span + (outputs - lowest_output)
    if codes.max(initial=0) < _MAX_BINCOUNT:
        counts = np.bincount(codes)
        codes = np.flatnonzero(counts)
        counts = counts[codes]
    else:
        codes, counts = np.unique(codes, return_counts=True)
    return codes % output_span + lowest_output, codes // output_span + lowest_label, counts
