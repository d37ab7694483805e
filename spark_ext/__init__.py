"""Arrays, images and boxes as Spark columns, and tables that hold them."""

from spark_ext import functions
from spark_ext.arrays import NDArrayType, array, empty, view
from spark_ext.convert import to_structs
from spark_ext.display import preview
from spark_ext.errors import UserError
from spark_ext.kinds import ToNumpy
from spark_ext.sessions import register, session
from spark_ext.tables import read_table, write_table
from spark_ext.types.geometry import Box2d, Box2dType, Box3d, Box3dType, Point, PointType
from spark_ext.types.image import Image, ImageType
from spark_ext.types.mask import Mask, MaskType
from spark_ext.types.video import Segment, SegmentType, Video, VideoType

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
