"""The places of the models in every list that has an entry for each."""

from collections.abc import Iterator
from contextlib import contextmanager

from ndspark.spark_ext.errors import UserError

BASELINE, CANDIDATE = 0, 1  # These are the models' indices. A single model has the baseline's.
MODEL_ROLES = ("baseline", "candidate")


@contextmanager
def naming_the_model(model_index: int, model_count: int) -> Iterator[None]:
    """Where there are two models, make any `UserError` say which one it is about."""
    try:
        yield
    except UserError as error:
        if model_count == 1:
            raise
        raise UserError(f"with the {MODEL_ROLES[model_index]}, {error}") from None
