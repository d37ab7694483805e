"""Make the column functions callable from SQL."""

from pyspark.sql import SparkSession

from spark_ext.functions import _arrays, _boxes, _images, _videos
from spark_ext.functions._kernels import Kernel


def register_functions(spark: SparkSession) -> None:
    for module in (_arrays, _boxes, _images, _videos):
        for kernel in vars(module).values():
            if isinstance(kernel, Kernel):
                spark.udf.register(kernel.name, kernel.udf())
