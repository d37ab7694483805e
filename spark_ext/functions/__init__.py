"""Column functions for arrays, boxes, images and video. `register` adds them to SQL as well."""

from spark_ext.functions._arrays import (
    astype,
    dtype,
    from_spark_array,
    from_vector,
    reshape,
    shape,
    to_spark_array,
    to_vector,
)
from spark_ext.functions._batch import batch_udf
from spark_ext.functions._boxes import area, box2d, box2d_from_center, box2d_from_top_left, iou
from spark_ext.functions._images import (
    crop,
    crops,
    image_copy,
    image_to_numpy,
    numpy_to_image,
    resize,
    to_image,
)
from spark_ext.functions._videos import spectrogram_image, video_metadata, video_to_images

__all__ = [
    "area",
    "astype",
    "batch_udf",
    "box2d",
    "box2d_from_center",
    "box2d_from_top_left",
    "crop",
    "crops",
    "dtype",
    "from_spark_array",
    "from_vector",
    "image_copy",
    "image_to_numpy",
    "iou",
    "numpy_to_image",
    "reshape",
    "resize",
    "shape",
    "spectrogram_image",
    "to_image",
    "to_spark_array",
    "to_vector",
    "video_metadata",
    "video_to_images",
]
