"""Draw the sound of a video, or of an audio file, as a spectrogram."""

import numpy as np

from ndspark.spark_ext.errors import UserError, require
from ndspark.spark_ext.types import pixels
from ndspark.spark_ext.types.video import Segment, Video, open_stream

_DYNAMIC_RANGE_DB = 100  # White is a full-scale tone, and black is this many decibels quieter.
_MIN_POWER = 1e-30  # This keeps the logarithm of silence finite.


def spectrogram(video: Video, segment: Segment, size: int) -> np.ndarray:
    """Return uint8 `size` × `size`: time to the right, and 0 Hz to half the sample rate upward.

    Each column is the mean power spectrum of its share of the sound, over Hann windows that overlap
    by half.
    """
    pixels.check_size(size, size, "a spectrogram")
    samples = _mono_samples(video, segment)
    window_length = 2 * size  # Its Fourier transform has one frequency for each row.
    window = np.hanning(window_length + 2)[1:-1]  # The two zeros at its ends are left off.
    full_scale = window.sum() / 2  # This is the magnitude that a tone of amplitude 1 gives.
    power = np.empty((size, size))
    for column, sound in enumerate(np.array_split(samples, size)):
        if len(sound) < window_length:  # The clip is short, so neighbouring columns share samples.
            sound = _window_at(samples, column * len(samples) // size, window_length)
        frames = np.lib.stride_tricks.sliding_window_view(sound, window_length)[::size]
        spectra = np.fft.rfft(frames * window)[:, :size] / full_scale
        power[::-1, column] = np.mean(abs(spectra) ** 2, axis=0)
    decibels = 10 * np.log10(power + _MIN_POWER)
    brightness = 1 + decibels / _DYNAMIC_RANGE_DB
    return (brightness.clip(0, 1) * 255).round().astype(np.uint8)


def _window_at(samples: np.ndarray, start: int, length: int) -> np.ndarray:
    """Return `length` samples from `start`, or the last ones, padded with silence if too few."""
    start = max(min(start, len(samples) - length), 0)
    sound = samples[start : start + length]
    return np.pad(sound, (0, length - len(sound)))


def _frame_rate(video: Video) -> float:
    with open_stream(video.uri, "video") as stream:
        rate = stream.average_rate or stream.guessed_rate
        if not rate:
            raise UserError(f"{video.uri} states no frame rate. Leave the segment out.")
        return float(rate)


def _mono_samples(video: Video, segment: Segment) -> np.ndarray:
    """Return the segment's sound, mixed to one channel."""
    # A segment counts video frames. The whole file needs no frame rate, and an audio file has none.
    frame_rate = 1.0 if segment == Segment() else _frame_rate(video)
    with open_stream(video.uri, "audio") as stream:
        start = round(segment.start_fno / frame_rate * stream.rate)
        end = None if segment.end_fno == -1 else round(segment.end_fno / frame_rate * stream.rate)
        to_planar_float = require("av", "media").AudioResampler(format="fltp")
        pieces = [np.empty(0, np.float32)]
        position = 0  # This counts the samples that have been decoded.
        for frame in stream.container.decode(stream):
            for converted in to_planar_float.resample(frame):
                first = max(start - position, 0)
                stop = None if end is None else max(end - position, 0)
                pieces.append(converted.to_ndarray()[:, first:stop].mean(axis=0))
                position += converted.samples
            if end is not None and position >= end:
                break
    samples = np.concatenate(pieces)
    if not len(samples):
        raise UserError(f"{video.uri} has no sound in {segment}.")
    return samples
