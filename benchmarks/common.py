"""What the benchmarks share: the reference model, Fashion-MNIST, and a memory gauge."""

import gzip
import os
import threading
from pathlib import Path

import numpy as np
import psutil

MODEL = Path(__file__).parents[1] / "jobs" / "demo" / "fashion_resnet14.onnx"


def fashion(split):
    """Return the uint8 images (N, 28, 28) and int64 labels of "train" or "test"."""
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    if not folder.is_dir():
        raise SystemExit(
            "Install Debian's dataset-fashion-mnist, or set FASHION_MNIST to its four IDX files."
        )
    prefix = {"train": "train", "test": "t10k"}[split]

    def read(name, header):
        data = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8).astype(np.int64)


def scaled(images):
    """Return images as the reference model takes them: float32 (N, 1, 28, 28) in [-1, 1]."""
    return (images[:, None].astype(np.float32) / 255 - 0.5) / 0.5


class PeakMemory:
    """Within a `with`, track the peak resident MB of a process and of each of its descendants."""

    def __init__(self, pid=None):
        self._root = psutil.Process(pid)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self.peaks = {}  # "driver" is the process itself; the others go by their program's name

    def _watch(self):
        while not self._stop.wait(0.1):
            try:
                for process in [self._root, *self._root.children(recursive=True)]:
                    name = "driver" if process == self._root else process.name()
                    megabytes = process.memory_info().rss // 10**6
                    self.peaks[name] = max(self.peaks.get(name, 0), megabytes)
            except psutil.Error:  # it ended while we looked
                continue

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._stop.set()
        self._thread.join()
