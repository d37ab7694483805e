"""A toy task: the model gives a direction in radians, and whole turns make no difference."""

from dataclasses import dataclass

import numpy as np

from ndspark.ml.tasks import Task
from ndspark.ml.tasks.smooth_losses import SmoothLoss

TOLERANCE = 0.1  # in radians


def circular_error(prediction, label):
    return 1 - np.cos(prediction - label)


@dataclass(frozen=True)
class CircularLoss(SmoothLoss):
    name = "circular"

    def mean(self, original, changed):
        return float(circular_error(changed, original).mean())

    def random_gradient(self, original, signs):
        return signs

    def training_loss(self, student, teacher):
        return (1 - (student - teacher["values"]).cos()).mean()


class Compass(Task):
    name = "compass"
    outputs = ("angle",)
    class_axis = None
    similarity_metrics = ("agreement", "divergence")
    answers_each_row = True

    def default_metric(self, classes):
        return circular_error

    def postprocess(self, outputs, photo_sizes):
        return {**outputs, "angle": np.mod(outputs["angle"], np.float32(2 * np.pi))}

    def comparable(self, baseline, candidate):
        return {(): (baseline, candidate)}

    def agreement(self, baseline, candidate):
        return np.cos(baseline - candidate).min(-1) > np.cos(TOLERANCE)

    def divergence(self, baseline, candidate):
        return circular_error(candidate, baseline).mean(-1)

    def smooth_loss(self, holds_logits):
        return CircularLoss()
