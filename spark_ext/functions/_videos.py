"""Functions of video columns. They take a `Video` or a URI, and need the `media` extra."""

import hashlib
import itertools
from pathlib import PurePosixPath
from typing import Any

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.functions._images import Destination, destination_column, store_image
from ndspark.spark_ext.functions._kernels import ColumnOrName, deserialize_argument, row_kernel
from ndspark.spark_ext.types import pixels
from ndspark.spark_ext.types.image import Image, ImageType
from ndspark.spark_ext.types.spectrogram import spectrogram
from ndspark.spark_ext.types.video import Segment, SegmentType, Video, VideoType

# One row's embedded frames may take this much. The JVM holds a row whole, and several times over.
_MAX_EMBEDDED_BYTES = 256 * 2**20
_METADATA_TYPE = (
    T.StructType()
    .add("width", T.IntegerType())
    .add("height", T.IntegerType())
    .add("num_frames", T.LongType())
    .add("duration", T.DoubleType())
    .add("bit_rate", T.LongType())
    .add("frame_rate", T.DoubleType())
    .add("codec", T.StringType())
    .add("size", T.LongType())
)


def video_metadata(video: ColumnOrName) -> Column:
    """Return what `Video.metadata` does, as a struct."""
    return _video_metadata(video)


def video_to_images(
    video: ColumnOrName,
    output_uri: Destination | None = None,
    segment: ColumnOrName | Segment | None = None,
    sample_rate: ColumnOrName | int = 1,
    max_samples: ColumnOrName | int | None = None,
    image_format: str = "png",
) -> Column:
    """Return every `sample_rate`-th frame as an image: embedded, or in the folder `output_uri`."""
    return _video_to_images(
        video,
        destination_column(output_uri),
        _segment_column(segment),
        sample_rate,
        max_samples,
        F.lit(image_format),
    )


def spectrogram_image(
    video: ColumnOrName,
    output_uri: Destination | None = None,
    segment: ColumnOrName | Segment | None = None,
    size: ColumnOrName | int = 224,
) -> Column:
    """Draw the sound as a square image: embedded, or at `output_uri` as `image_copy` does."""
    return _spectrogram_image(video, destination_column(output_uri), _segment_column(segment), size)


def _segment_column(segment: ColumnOrName | Segment | None) -> ColumnOrName | None:
    """Return a `Segment` as a literal struct, and any other argument as it is."""
    if not isinstance(segment, Segment):
        return segment
    return F.struct(*(F.lit(number).alias(name) for name, number in vars(segment).items()))


def _as_video(value: Any) -> Video:
    return Video(value) if isinstance(value, str) else deserialize_argument(value, VideoType())


def _as_segment(value: Any) -> Segment:
    return Segment() if value is None else deserialize_argument(value, SegmentType())


@row_kernel("video_metadata", _METADATA_TYPE)
def _video_metadata(video: Any) -> dict[str, Any]:
    return _as_video(video).metadata()


@row_kernel("video_to_images", T.ArrayType(ImageType()))
def _video_to_images(
    video: Any,
    output_uri: str | None = None,
    segment: Any = None,
    sample_rate: int = 1,
    max_samples: int = -1,
    image_format: str = "png",
) -> list[Image]:
    video = _as_video(video)
    segment = _as_segment(segment)
    frames = video.frames(segment, sample_rate)
    if max_samples >= 0:
        frames = itertools.islice(frames, max_samples)
    # Two videos of the same name may store their frames in one folder, so a hash tells them apart.
    uri_hash = hashlib.sha256(video.uri.encode()).hexdigest()[:8]
    prefix = f"{PurePosixPath(video.uri).stem}-{uri_hash}"
    images = []
    embedded_bytes = 0
    for index, frame in enumerate(frames):
        frame_uri = output_uri
        if output_uri:
            frame_number = segment.start_fno + index * sample_rate
            file_name = f"{prefix}-{frame_number:06d}.{image_format.lower()}"
            frame_uri = f"{output_uri.rstrip('/')}/{file_name}"
        image = store_image(Image.from_array(frame, format=image_format), frame_uri)
        images.append(image)
        embedded_bytes += len(image.data or b"")
        if embedded_bytes > _MAX_EMBEDDED_BYTES:
            raise UserError(
                f"the frames of {video.uri} take over {_MAX_EMBEDDED_BYTES >> 20} MiB in one row. "
                "Give an output_uri, or take fewer frames."
            )
    return images


@row_kernel("spectrogram_image", ImageType())
def _spectrogram_image(
    video: Any, output_uri: str | None = None, segment: Any = None, size: int = 224
) -> Image:
    brightness = spectrogram(_as_video(video), _as_segment(segment), size)
    image = Image.from_array(brightness, format=pixels.format_of_extension(output_uri))
    return store_image(image, output_uri)
