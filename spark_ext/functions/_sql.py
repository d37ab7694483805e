"""Register the column functions for SQL, without replacing any function that a session has."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession

from ndspark.spark_ext.functions import (
    _arrays,
    _boxes,
    _classes,
    _images,
    _nms,
    _parts,
    _scores,
    _videos,
)
from ndspark.spark_ext.functions._kernels import Kernel
from ndspark.spark_ext.versions import register_udf

# Every `Kernel` at the top level of these modules becomes a SQL function.
_MODULES = (_arrays, _boxes, _classes, _images, _nms, _parts, _scores, _videos)
_PREFIX = "nd_"


def register_functions(spark: SparkSession) -> None:
    """Add each function under its name or, if Spark or the user has that, with a prefix."""
    kernels = [
        value for module in _MODULES for value in vars(module).values() if isinstance(value, Kernel)
    ]
    with _no_empty_warehouse():
        for kernel in kernels:
            name = kernel.name
            while _exists(spark, name):
                name = _PREFIX + name
            register_udf(spark, name, kernel.udf())
            if name != kernel.name:
                warnings.warn(
                    f"this session has a function {kernel.name} already, which stays. "
                    f"In SQL, ndspark's is {name}.",
                    stacklevel=2,
                )


def _exists(spark: SparkSession, name: str) -> bool:
    try:
        return spark.catalog.functionExists(name)
    except AnalysisException:  # Some catalogs do not support functions, and raise for a new name.
        return False


@contextmanager
def _no_empty_warehouse() -> Iterator[None]:
    """Remove the empty folder `spark-warehouse` that a query of the catalog leaves behind."""
    folder = os.path.abspath("spark-warehouse")
    existed = os.path.exists(folder)
    yield
    if not existed:
        with suppress(OSError):
            os.rmdir(folder)
