"""Small pictures and videos for tests."""

import io

import av
import numpy as np

FRAMES, RATE, SAMPLE_RATE = 20, 10, 8000


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def encoded(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def write_video(path, sound=True):
    """Write two lossless seconds, with a tone of 1 kHz and then 3 kHz. Return the frames."""
    frames = noise(FRAMES, 16, 24, 3)
    with av.open(str(path), "w") as file:
        video = file.add_stream("ffv1", RATE, width=24, height=16, pix_fmt="bgr0")
        audio = sound and file.add_stream("pcm_s16le", SAMPLE_RATE, layout="mono")
        for frame in frames:
            file.mux(video.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(video.encode())
        if audio:
            seconds = np.arange(SAMPLE_RATE) / SAMPLE_RATE
            tones = np.concatenate([np.sin(2 * np.pi * hertz * seconds) for hertz in (1000, 3000)])
            frame = av.AudioFrame.from_ndarray((tones[None] * 3277).astype(np.int16), "s16", "mono")
            frame.sample_rate = SAMPLE_RATE
            file.mux(audio.encode(frame) + audio.encode())
    return frames
