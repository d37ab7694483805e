"""Serve the module names that stored data refers to. It is installed as `spark_ext.py`.

A Parquet footer names our column types as `spark_ext.NDArrayType` and the like, and a value that
release 0.1 pickled names its class as `spark_ext.types.image.Image`. Programs import `ndspark`.
"""

import importlib
import sys

from ndspark.spark_ext import (  # noqa: F401
    Box2dType,
    Box3dType,
    ImageType,
    MaskType,
    NDArrayType,
    PointType,
    SegmentType,
    VideoType,
)

for _name in ("arrays", "types", "types.geometry", "types.image", "types.mask", "types.video"):
    sys.modules[f"spark_ext.{_name}"] = importlib.import_module(f"ndspark.spark_ext.{_name}")
