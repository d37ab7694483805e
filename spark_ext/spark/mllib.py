"""Let MLlib fit a DataFrame that has a column of our types beside its features.

An estimator turns its whole input into an RDD to log its size, and Spark 4.2 cannot do that with a
Python UDT. No estimator can use such a column, so it may as well see the struct.
"""

import functools
from typing import Any

from pyspark.sql import DataFrame

from ndspark.spark_ext import convert


@functools.cache
def patch_estimator_fit() -> None:
    """Make every JVM estimator see Python UDTs as structs. Only the first call has an effect."""
    from pyspark.ml.wrapper import JavaEstimator

    original_fit = JavaEstimator._fit

    @functools.wraps(original_fit)
    def _fit(self: Any, dataset: DataFrame) -> Any:
        return original_fit(self, convert.without_python_udts(dataset))

    JavaEstimator._fit = _fit  # type: ignore[method-assign]
