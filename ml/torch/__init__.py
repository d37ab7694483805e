"""Train PyTorch straight from a Parquet or Delta table, or a DataFrame."""

from ndspark.spark_ext.errors import require

require("torch", "torch")  # If torch is missing, this says which extra installs it.

from ndspark.ml.torch.collating import collate  # noqa: E402
from ndspark.ml.torch.dataset import Dataset  # noqa: E402

__all__ = ["Dataset", "collate"]
