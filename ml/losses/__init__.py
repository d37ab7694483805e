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
from ndspark.ml.losses.names import BUILTIN_NAMES as BUILTIN_NAMES
from ndspark.ml.losses.names import LOGIT_LOSSES as LOGIT_LOSSES
from ndspark.ml.losses.names import Loss as Loss
from ndspark.ml.losses.names import as_traced_loss as as_traced_loss
from ndspark.ml.losses.names import is_builtin as is_builtin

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
