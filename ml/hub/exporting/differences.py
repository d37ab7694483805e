"""Measure how far an export's outputs are from those of its source."""

import numpy as np

Arrays = dict[str, np.ndarray]

_ROUNDING = 1e-6  # onnxruntime's Sigmoid and Tanh can be this far off, however small the result.
_SAME_DETECTION_DISTANCE = 1e-4  # Two detections are the same if box and score are this close.
_MAX_UNMATCHED_DETECTIONS = 0.05  # Near ties may change this share of a model's detections.


def relative_difference(actual: np.ndarray, expected: np.ndarray, scale: float = 0) -> float:
    """Return the largest difference, as a share of `scale` or of the largest expected value.

    It is infinite if the shapes differ, or if a value is not finite.
    """
    if actual.shape != expected.shape:
        return np.inf
    difference = float(np.abs(np.subtract(actual, expected, dtype=np.float64)).max())
    if not np.isfinite(difference):
        return np.inf
    if difference <= _ROUNDING:
        return 0.0
    return difference / max(scale, float(np.abs(expected).max()), _ROUNDING)


def match_detections(exported: Arrays, expected: Arrays) -> Arrays:
    """Put the export's detections in the source's order, so that they can be compared.

    A near tie may swap two detections, change a label, or change which one is the last to be kept.
    So if only a few have no match, they are replaced by the source's.
    """
    if exported["boxes"].shape != expected["boxes"].shape:
        return exported
    ours = np.dstack([exported["boxes"], exported["scores"]])  # (photos, detections, 5)
    theirs = np.dstack([expected["boxes"], expected["scores"]])
    distances = np.abs(theirs[:, :, None] - ours[:, None]).max(-1)  # (photos, theirs, ours)
    nearest = distances.argmin(-1)
    photos = np.arange(len(nearest))[:, None]
    matched = {name: value[photos, nearest] for name, value in exported.items()}
    too_far = distances.min(-1) > _SAME_DETECTION_DISTANCE
    unmatched = too_far | (matched["labels"] != expected["labels"])
    if unmatched.mean() <= _MAX_UNMATCHED_DETECTIONS:
        for name, value in matched.items():
            value[unmatched] = expected[name][unmatched]
    return matched
