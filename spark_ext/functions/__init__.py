"""Column functions for arrays, boxes, media, scores and parts. `register` adds them to SQL."""

# Each module holds the public functions first, and then the kernels that run on the executors.
# `_kernels` explains what a kernel is.

from ndspark.spark_ext.functions._arrays import (
    astype,
    dtype,
    from_spark_array,
    from_vector,
    reshape,
    shape,
    to_spark_array,
    to_vector,
)
from ndspark.spark_ext.functions._batch import batch_udf
from ndspark.spark_ext.functions._boxes import (
    area,
    box2d,
    box2d_from_center,
    box2d_from_top_left,
    iou,
)
from ndspark.spark_ext.functions._classes import class_name
from ndspark.spark_ext.functions._images import (
    crop,
    crops,
    image_copy,
    image_to_numpy,
    numpy_to_image,
    resize,
    to_image,
)
from ndspark.spark_ext.functions._nms import nms
from ndspark.spark_ext.functions._parts import part
from ndspark.spark_ext.functions._scores import (
    argmax,
    cosine,
    dot,
    l2_normalize,
    sigmoid,
    softmax,
    top_k,
)
from ndspark.spark_ext.functions._videos import spectrogram_image, video_metadata, video_to_images

__all__ = [
    "area",
    "argmax",
    "astype",
    "batch_udf",
    "box2d",
    "box2d_from_center",
    "box2d_from_top_left",
    "class_name",
    "cosine",
    "crop",
    "crops",
    "dot",
    "dtype",
    "from_spark_array",
    "from_vector",
    "image_copy",
    "image_to_numpy",
    "iou",
    "l2_normalize",
    "nms",
    "numpy_to_image",
    "part",
    "reshape",
    "resize",
    "shape",
    "sigmoid",
    "softmax",
    "spectrogram_image",
    "to_image",
    "to_spark_array",
    "to_vector",
    "top_k",
    "video_metadata",
    "video_to_images",
]
