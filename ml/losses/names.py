"""Find a loss's traced function, whether the loss is given as a name or as a function."""

from collections.abc import Callable
from typing import Any

from ndspark.ml.graph.tracing.function import Traced, trace
from ndspark.ml.losses import builtin
from ndspark.spark_ext.errors import unknown

# A loss is given as the name of a built-in one, or as a function, which need not be traced yet.
Loss = str | Callable[..., Any]

# The names of the built-in losses.
BUILTIN_NAMES = sorted(name for name, value in vars(builtin).items() if isinstance(value, Traced))
# The built-in losses that expect logits, unless they are given `logits=False`.
LOGIT_LOSSES = (builtin.log_loss, builtin.focal, builtin.cross_entropy, builtin.kl)


def as_traced_loss(loss: Loss) -> Traced:
    """Return a loss as a traced function. A name may have hyphens in place of underscores."""
    if isinstance(loss, Traced):
        return loss
    if callable(loss):
        return trace(loss)
    name = str(loss).replace("-", "_")
    if name not in BUILTIN_NAMES:
        raise unknown("loss", str(loss), BUILTIN_NAMES)
    return getattr(builtin, name)


def is_builtin(function: Traced) -> bool:
    return any(function is getattr(builtin, name) for name in BUILTIN_NAMES)
