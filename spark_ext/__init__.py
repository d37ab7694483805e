"""Arrays, images and boxes as Spark columns, and tables that hold them."""

import importlib

from ndspark.spark_ext import functions
from ndspark.spark_ext.arrays import NDArrayType, array, empty, view
from ndspark.spark_ext.convert import to_structs
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.kinds import ToNumpy
from ndspark.spark_ext.spark.display import preview
from ndspark.spark_ext.spark.sessions import register, session
from ndspark.spark_ext.spark.tables import read_table, write_table
from ndspark.spark_ext.types.geometry import Box2d, Box2dType, Box3d, Box3dType, Point, PointType
from ndspark.spark_ext.types.image import Image, ImageType
from ndspark.spark_ext.types.mask import Mask, MaskType
from ndspark.spark_ext.types.video import Segment, SegmentType, Video, VideoType

__all__ = [
    "Box2d",
    "Box2dType",
    "Box3d",
    "Box3dType",
    "Image",
    "ImageType",
    "Mask",
    "MaskType",
    "NDArrayType",
    "Point",
    "PointType",
    "Segment",
    "SegmentType",
    "ToNumpy",
    "UserError",
    "Video",
    "VideoType",
    "array",
    "empty",
    "functions",
    "preview",
    "read_table",
    "register",
    "session",
    "to_structs",
    "view",
    "write_table",
]

# In a checkout, this folder hides the installed `spark_ext.py`, so it must do that file's job.
if __name__ == "spark_ext":
    importlib.import_module("ndspark._stored_names")
