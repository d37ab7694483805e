"""Losses as traced functions of `(prediction, label, weight=None)`. `attach` joins one to a model.

`weight` holds one weight for each row, or for each element. `reduction` is "none", "sum", or
"mean", which divides by the sum of the weights. Classification losses take logits.
"""

from ndspark.ml.losses.attaching import attach
from ndspark.ml.losses.builtin import (
    absolute,
    cross_entropy,
    focal,
    hinge,
    huber,
    kl,
    log_loss,
    quantile,
    squared,
)
from ndspark.ml.losses.loss_graph import graph_for as graph_for
from ndspark.ml.losses.names import NAMES as NAMES
from ndspark.ml.losses.names import OF_LOGITS as OF_LOGITS
from ndspark.ml.losses.names import Loss as Loss
from ndspark.ml.losses.names import named as named

__all__ = [
    "absolute",
    "attach",
    "cross_entropy",
    "focal",
    "hinge",
    "huber",
    "kl",
    "log_loss",
    "quantile",
    "squared",
]
