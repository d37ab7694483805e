"""The frames, metadata and sound of a `Video`."""

import av
import numpy as np
import pytest

from ndspark.spark_ext import Segment, UserError, Video, files
from ndspark.spark_ext.types.spectrogram import spectrogram
from tests import outside
from tests.spark_ext.media import noise, write_film, write_video


def test_metadata_and_frames_on_disk_and_on_s3(tmp_path, s3):
    frames = write_video(path := tmp_path / "a b.mkv")
    files.write_bytes(remote := s3.uri() + "/a.mkv", path.read_bytes())
    for video in (Video(path), Video(remote)):
        expected = {"width": 24, "height": 16, "num_frames": 20, "duration": 2.0, "frame_rate": 10}
        assert video.metadata().items() >= (expected | {"codec": "ffv1"}).items()
        assert video.metadata()["size"] == path.stat().st_size
        np.testing.assert_array_equal(list(video.frames()), frames)
        np.testing.assert_array_equal(list(video.frames(Segment(3, 12), 3)), frames[3:12:3])


def decoded(path):
    with av.open(str(path)) as file:
        return sum(1 for _ in file.decode(video=0))


@pytest.mark.parametrize("path", outside.params("media/*.mp4"))
def test_the_frames_of_a_real_film_are_counted(path):
    assert Video(path).metadata()["num_frames"] == decoded(path)


def test_a_video_trimmed_by_an_edit_list_counts_what_it_shows(tmp_path):
    write_film(path := tmp_path / "trimmed.mp4", shift=7)
    with av.open(str(path)) as file:
        assert file.streams.video[0].frames == 60
    assert Video(path).metadata()["num_frames"] == len(list(Video(path).frames())) == 53


@pytest.mark.parametrize("name", ["cut.mkv", "cut.mp4", "cut.ts"])
def test_a_video_cut_between_key_frames_counts_what_can_be_decoded(tmp_path, name):
    write_film(whole := tmp_path / "whole.mp4")
    with av.open(str(whole)) as source, av.open(str(path := tmp_path / name), "w") as file:
        stream = file.add_stream_from_template(source.streams.video[0])
        for packet in list(source.demux(video=0))[7:-1]:
            packet.stream = stream
            file.mux(packet)
    assert Video(path).metadata()["num_frames"] == decoded(path) == 40


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mkv", "libx264"), ("a.mp4", "libx264"), ("a.avi", "mpeg4")]
)
def test_a_file_that_ends_early_is_counted_as_it_is_or_refused(tmp_path, name, codec):
    write_film(path := tmp_path / name, codec, movflags="faststart")
    whole = path.read_bytes()
    with av.open(str(path)) as file:
        boundary = list(file.demux(video=0))[40].pos
    path.write_bytes(whole[:boundary])
    facts = Video(path).metadata()
    assert (facts["num_frames"], facts["duration"]) == (40, pytest.approx(4, abs=0.21))
    for kept in range(boundary, len(whole), len(whole) // 20):
        path.write_bytes(whole[:kept])
        try:
            count = decoded(path)
        except av.FFmpegError:
            with pytest.raises(UserError, match="corrupt"):
                Video(path).metadata()
        else:
            assert Video(path).metadata()["num_frames"] == count


def test_a_tag_that_is_not_utf8_does_no_harm_and_an_unknown_codec_is_named(tmp_path):
    write_film(path := tmp_path / "a.avi", "mpeg4")
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b"Lavf", b"L\xe9vf"))
    assert Video(path).metadata()["num_frames"] == 60
    path.write_bytes(whole.replace(b"FMP4", b"ZZZZ").replace(b"\0\0\1", b"abc"))
    with pytest.raises(UserError, match="cannot decode"):
        Video(path).metadata()


def test_a_video_stored_on_its_side_is_turned_upright(tmp_path):
    frame = noise(16, 24, 3)
    with av.open(str(path := tmp_path / "phone.mov"), "w") as file:
        stream = file.add_stream("png", 10, width=24, height=16, pix_fmt="rgb24")
        file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")) + stream.encode())
    data = bytearray(path.read_bytes())
    matrix = data.index(b"tkhd") + 44
    clockwise = np.array([0, 1, 0, -1, 0, 0, 16, 0, 2**14]) << 16
    data[matrix : matrix + 36] = clockwise.astype(">i4").tobytes()
    path.write_bytes(data)
    np.testing.assert_array_equal(next(Video(path).frames()), frame[::-1].swapaxes(0, 1))
    assert Video(path).metadata()["width"] == 16


def test_a_spectrogram_shows_each_tone_at_its_time_pitch_and_level(tmp_path):
    write_video(path := tmp_path / "tones.mkv")
    picture = spectrogram(Video(path), Segment(), 40)[::-1]  # 100 Hz a row
    assert picture.argmax(axis=0).tolist() == [10] * 20 + [30] * 20
    assert picture.max() == round(255 * (1 - 20 / 100))  # a tenth of full scale is -20 dB
    assert set(spectrogram(Video(path), Segment(10, 11), 40)[::-1].argmax(axis=0)) == {30}


def test_files_that_cannot_be_read_are_named(tmp_path):
    write_video(silent := tmp_path / "silent.mkv", sound=False)
    with pytest.raises(UserError, match=r"silent\.mkv has no audio"):
        spectrogram(Video(silent), Segment(), 8)
    playlist = b"ffconcat version 1.0\nfile silent.mkv\n"  # it must not lead to another file
    for content in (b"", b"some text" * 99, silent.read_bytes()[:200], playlist):
        (path := tmp_path / "bad.mp4").write_bytes(content)
        with pytest.raises(UserError, match=r"bad\.mp4"):
            Video(path).metadata()
    with pytest.raises(UserError, match="start_fno <= end_fno"):
        Segment(5, 2)
