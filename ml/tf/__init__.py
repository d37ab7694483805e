"""Train TensorFlow and Keras straight from a Parquet or Delta table, or a DataFrame."""

from ndspark.spark_ext.errors import require

require("tensorflow", "tf")  # If TensorFlow is missing, this says which extra installs it.

from ndspark.ml.tf.dataset import from_table  # noqa: E402

from_rikai = from_table

__all__ = ["from_rikai", "from_table"]
