"""Ingest at one and at ten times the rows: time, peak memory, and the table against raw bytes.

python -m benchmarks.tables
"""

import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import PeakMemory, fashion


def arrays(folder, rows):
    """Write an .npz file. Return the arguments that ingest it, and the bytes of its values."""
    images, labels = fashion("train")
    order = np.arange(rows) % len(images)
    np.savez(folder / "data.npz", image=images[order], label=labels[order])
    return [folder / "data.npz"], rows * (28 * 28 + 8)


def pictures(folder, rows):
    """Write JPEG files of 112×112. Return the arguments that ingest them, and their bytes."""
    encoded = []
    for image in fashion("test")[0][:1000]:
        file = io.BytesIO()
        Image.fromarray(image).resize((112, 112)).save(file, "JPEG", quality=95)
        encoded.append(file.getvalue())
    for row in range(rows):
        path = folder / "pictures" / f"class{row // 500}" / f"{row}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded[row % 1000])
    return [folder / "pictures", "--embed"], sum(len(encoded[row % 1000]) for row in range(rows))


def measure(write_source, rows, format):
    """Ingest so many rows in a new process, and print its time, table size and peak memory."""
    with tempfile.TemporaryDirectory() as name:
        source, raw_bytes = write_source(Path(name), rows)
        table = Path(name, "table")
        command = [Path(sys.executable).with_name("ndspark"), "ingest", *source, table]
        start = time.perf_counter()
        job = subprocess.Popen([*command, "--format", format], stdout=subprocess.DEVNULL)
        with PeakMemory(job.pid) as memory:
            assert job.wait() == 0
        seconds = time.perf_counter() - start
        size = sum(path.stat().st_size for path in table.rglob("*") if path.is_file())
    print(
        f"{write_source.__name__:9}{format:8}{rows:>8,} rows {seconds:5.1f} s  "
        f"{size / raw_bytes:.3f}× raw  peak MB {memory.peaks}"
    )


if __name__ == "__main__":
    for write_source, rows in [(arrays, 60_000), (pictures, 5_000)]:
        for times in (1, 10):
            measure(write_source, rows * times, "parquet")
    measure(arrays, 60_000, "delta")
