"""The error for code that cannot be traced.

NumPy or the user's function may catch that error and go on by another path, which would give a
wrong graph with no warning. So each refusal is also recorded, and raised again when the trace ends.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from ndspark.spark_ext.errors import UserError

_refusals: ContextVar[list[UserError] | None] = ContextVar("refusals", default=None)


def refuse(
    what: str, why: str = "It is not supported: docs/reference/tracing.md lists what is."
) -> UserError:
    """Record that `what` cannot be traced, and return the error for the caller to raise."""
    error = UserError(f"cannot trace {what}. {why}")
    refusals = _refusals.get()
    if refusals is not None:
        refusals.append(error)
    return error


@contextmanager
def raise_first_refusal() -> Iterator[None]:
    """Raise the first refusal made in the block, even if it was caught or led to another error."""
    refusals: list[UserError] = []
    token = _refusals.set(refusals)
    try:
        yield
    except Exception:
        if not refusals:
            raise
    finally:
        _refusals.reset(token)
    if refusals:
        raise refusals[0] from None


def check_dtype(dtype: np.dtype) -> None:
    """Refuse a dtype other than bool, an integer or a float of up to 64 bits."""
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise refuse(f"the dtype {dtype}", "Use bool, an integer type or float16 to float64.")
