"""Refuse a size that an export fixed, and that is too large to fill with copies or padding."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from ndspark.ml.graph.model.binding import Port
from ndspark.spark_ext.errors import UserError

_MAX_BYTES = 2**31  # No array cell is larger, so a larger input could only be filled up.
_MAX_FILLED = 2**20  # The most rows that a batch is filled to, and tokens that a text is padded to.


def check_ports(ports: Sequence[Port], padded: Collection[str]) -> None:
    """Refuse inputs that are too large whatever the rows. `padded` names those that take tokens."""
    for port in ports:
        fixed = [dim if isinstance(dim, int) else 1 for dim in port.shape or ()]
        is_too_long = port.name in padded and math.prod(fixed) > _MAX_FILLED
        if is_too_long or math.prod(fixed) * np.dtype(port.dtype).itemsize > _MAX_BYTES:
            limit = f"{_MAX_FILLED:,} tokens" if is_too_long else "2 GiB"
            raise UserError(
                f"the model's input {port.name!r} takes {port}, and the limit for a batch is "
                f"{limit}. Export the model with smaller axes, or with free ones."
            )


def check_filling(size: int, row: Sequence[np.ndarray]) -> None:
    """Refuse to fill a batch to `size` rows with copies of a row, which has these cells."""
    if size > _MAX_FILLED or size * sum(np.asarray(cell).nbytes for cell in row) > _MAX_BYTES:
        raise UserError(
            f"the model takes exactly {size:,} rows, and the limit for a batch that is filled up "
            f"is {_MAX_FILLED:,} rows and 2 GiB. Export it with a smaller batch, or a free one."
        )
