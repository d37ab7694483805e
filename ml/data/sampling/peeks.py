"""Tell a peek from an epoch, where nobody sets the epoch and a loader must count its passes.

Processes that share out an epoch must agree on its number. If a look at a batch on one of them
counted as an epoch, it would go on in another order, and repeat the others' rows. So a pass counts
only once it has got further than a peek and its prefetching do.
"""

from ndspark.spark_ext.errors import UserError

_STEPS_THAT_COUNT = 32  # A parallel `map` of tf.data may read 16 ahead, and a `prefetch` some more.
_ASSUMED_BATCH_SIZE = 256  # for single rows, which the caller batches
_MAX_PEEKS_BEFORE_AN_EPOCH = 10


def first_row_that_counts(rows: int, batch_size: int | None) -> int:
    """Return the start of the step by which a pass over so many rows becomes an epoch."""
    last_step = max(rows - 1, 0) // (batch_size or 1) * (batch_size or 1)
    return min(last_step, (_STEPS_THAT_COUNT - 1) * (batch_size or _ASSUMED_BATCH_SIZE))


def check_peeks_before_an_epoch(peeks: int) -> None:
    """Refuse a loop that trains on peeks alone, and so on the same few rows for ever."""
    if peeks > _MAX_PEEKS_BEFORE_AN_EPOCH:
        raise UserError(
            f"{peeks} passes over this shuffled dataset have all stopped within their first "
            f"{_STEPS_THAT_COUNT} batches. Among several processes such a pass counts as a peek, "
            "so each gave the same rows. Keep one iterator, and take each round's steps from it."
        )
