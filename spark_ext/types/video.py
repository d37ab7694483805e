"""The `Video` and `Segment` values and their column types. Reading needs the `media` extra."""

import itertools
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image as PIL
from pyspark.sql import types as T

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, require
from ndspark.spark_ext.kinds import BuiltinType, ToNumpy
from ndspark.spark_ext.types import pixels
from ndspark.spark_ext.types.geometry import structs_to_matrix

_MICROSECONDS_PER_SECOND = 1e6


class VideoType(BuiltinType):
    """The type of a column of `Video`."""

    kind = "video"

    @classmethod
    def sqlType(cls) -> T.StructType:
        return T.StructType().add("uri", T.StringType())

    def serialize(self, obj: "Video") -> tuple[str]:
        return (obj.uri,)

    def deserialize(self, datum: Any) -> "Video":
        return Video(*datum)


class SegmentType(BuiltinType):
    """The type of a column of `Segment`."""

    kind = "segment"

    @classmethod
    def sqlType(cls) -> T.StructType:
        return T.StructType().add("start_fno", T.IntegerType()).add("end_fno", T.IntegerType())

    def serialize(self, obj: "Segment") -> tuple[int, int]:
        return obj.start_fno, obj.end_fno

    def deserialize(self, datum: Any) -> "Segment":
        return Segment(*datum)

    def batch_to_numpy(self, structs: pa.StructArray) -> np.ndarray:
        return structs_to_matrix(self.conformed(structs)).astype(np.int32)


@dataclass(frozen=True)
class Segment(ToNumpy):
    """The frames numbered from `start_fno` up to, but without, `end_fno`. -1 means to the end."""

    __UDT__ = SegmentType()

    start_fno: int = 0
    end_fno: int = -1

    def __post_init__(self) -> None:
        for name in ("start_fno", "end_fno"):  # Spark needs Python's ints, not NumPy's.
            object.__setattr__(self, name, operator.index(getattr(self, name)))
        if self.start_fno < 0 or (self.end_fno != -1 and self.end_fno < self.start_fno):
            raise UserError(f"{self}: expected 0 <= start_fno <= end_fno, or an end_fno of -1.")

    def to_numpy(self) -> np.ndarray:
        return np.array([self.start_fno, self.end_fno], np.int32)


class Video:
    """A video file, given by a local path or a URI. It is read only when used."""

    __UDT__ = VideoType()

    def __init__(self, uri: files.Location) -> None:
        self.uri = os.fspath(uri)

    def metadata(self) -> dict[str, Any]:
        """Return width, height, num_frames, duration, bit_rate, frame_rate, codec and size.

        Width and height are those of the frames as shown. Duration is in seconds, size in bytes.
        `num_frames` is the number that `frames` yields, whatever the header says.
        """
        with open_stream(self.uri, "video") as stream:
            container = stream.container
            frame_rate = stream.average_rate or stream.guessed_rate
            width, height = self._first_frame(stream).size
            frame_count = self._count_frames()
            duration = _stated_duration(stream)
            if duration and frame_rate and frame_count.seconds:
                is_truncated = frame_count.seconds < duration - 2 / frame_rate
                if is_truncated:  # More than two frames that the header promises are missing.
                    duration = frame_count.seconds
            return {
                "width": width,
                "height": height,
                "num_frames": frame_count.frames,
                "duration": duration,
                "bit_rate": stream.bit_rate or container.bit_rate or None,
                "frame_rate": float(frame_rate) if frame_rate else None,
                "codec": stream.codec.canonical_name,
                "size": files.info(self.uri).size,
            }

    def frames(self, segment: Segment | None = None, sample_rate: int = 1) -> Iterator[np.ndarray]:
        """Yield every `sample_rate`-th frame of the segment, as uint8 height × width × 3."""
        if sample_rate < 1:
            raise UserError(f"sample_rate is {sample_rate}, expected 1 or more.")
        segment = segment or Segment()
        end = None if segment.end_fno == -1 else segment.end_fno
        with open_stream(self.uri, "video") as stream:
            decoded = stream.container.decode(stream)
            for frame in itertools.islice(decoded, segment.start_fno, end, sample_rate):
                yield _upright_pixels(frame, self.uri)

    def to_pil(self) -> PIL.Image:
        """Return the first frame."""
        with open_stream(self.uri, "video") as stream:
            return self._first_frame(stream)

    def _repr_png_(self) -> bytes:
        return pixels.notebook_png(self.to_pil())

    def _first_frame(self, stream: Any) -> PIL.Image:
        for frame in stream.container.decode(stream):
            return PIL.fromarray(_upright_pixels(frame, self.uri))
        raise UserError(f"{self.uri} holds no whole frame.")

    def _count_frames(self) -> "_FrameCount":
        """Count the frames that can be shown, without decoding them if possible.

        Usually each packet is one frame. In a trimmed or truncated video, some packets only help to
        decode others, and some cannot be decoded. Only such a file is decoded to count its frames.
        """
        with open_stream(self.uri, "video") as stream:
            packets = (packet for packet in stream.container.demux(stream) if packet.size)
            count = _count(packets, stream.time_base)
            header_agrees = stream.frames in (0, count.frames)  # 0 means that it states no count.
            if count.all_shown and header_agrees:
                return count
        with open_stream(self.uri, "video") as stream:
            return _count(stream.container.decode(stream), stream.time_base)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Video) and self.uri == other.uri

    def __hash__(self) -> int:
        return hash(self.uri)

    def __repr__(self) -> str:
        return f"Video({self.uri!r})"


class _FrameCount(NamedTuple):
    """How many packets or frames a stream has, and the time that they span."""

    frames: int
    seconds: float
    all_shown: bool  # It is true if a player would show every one of them.


def _count(items: Iterator[Any], time_base: Any) -> _FrameCount:
    """Count and time packets or decoded frames, whose timestamps are in units of `time_base`."""
    count = 0
    start = None
    end = 0
    all_shown = True
    for item in items:
        lacks_key_frame = count == 0 and not getattr(item, "is_keyframe", True)
        if lacks_key_frame or item.is_corrupt or getattr(item, "is_discard", False):
            all_shown = False
        count += 1
        if item.pts is None:
            continue
        if start is None:
            start = item.pts
        if item.pts < start:  # It depends on a frame from before the first key frame.
            all_shown = False
        end = max(end, item.pts + (item.duration or 0))
    seconds = 0.0 if start is None else float((end - start) * time_base)
    return _FrameCount(count, seconds, all_shown)


def _stated_duration(stream: Any) -> float | None:
    """Return the seconds that the stream's header gives, or else the container's, if either."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    microseconds = stream.container.duration
    return None if microseconds is None else microseconds / _MICROSECONDS_PER_SECOND


@contextmanager
def open_stream(uri: str, track: str) -> Iterator[Any]:
    """Yield a file's main "video" or "audio" stream. FFmpeg's errors are blamed on the file."""
    av = require("av", "media")
    # A file may be a playlist, which must not make FFmpeg open the files or URLs that it names.
    options = {"protocol_whitelist": "none"}
    try:
        with (
            files.open_file(uri) as file,
            av.open(file, "r", options=options, metadata_errors="replace") as container,
        ):
            stream = container.streams.best(track)
            if stream is None:
                raise UserError(f"{uri} has no {track} track.")
            if stream.codec_context is None:
                raise UserError(f"{uri} has its {track} in a codec that FFmpeg cannot decode.")
            if track == "video":
                pixels.check_size(stream.width, stream.height, uri)
            yield stream
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"{uri} is corrupt, or is no video or audio file: {error}") from None


def _upright_pixels(frame: Any, uri: str) -> np.ndarray:
    """Return a frame in RGB, rotated as a player would. Phones store upright video on its side."""
    pixels.check_size(frame.width, frame.height, uri)  # The size can change within a stream.
    quarter_turns = round(frame.rotation / 90)
    return np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), quarter_turns))
