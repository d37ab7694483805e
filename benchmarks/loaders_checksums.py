"""What `verify=True` adds to a shuffled epoch: to a loader's first, and to its later ones.

    python -m benchmarks.loaders_checksums

The tables take up to 1.5 GB under --folder while it runs.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.loaders import OURS
from ndspark.ml.data import Reader


def array_writer(shape, dtype):
    """Return a function that writes random arrays of this shape with `write_table`."""

    def write(path, rows, rng):
        images = (rng.random((rows, *shape), np.float32) * 255).astype(dtype, copy=False)
        OURS.write(path, images, rng.integers(0, 10, rows))

    return write


def write_lists(path, rows, rng):
    """Write compressed lists with pyarrow, which only Parquet's decoder can read."""
    vectors = pa.FixedSizeListArray.from_arrays(rng.random(rows * 384, np.float32), 384)
    options = {"use_dictionary": False, "write_page_checksum": True, "row_group_size": 5000}
    pq.write_table(pa.table({"x": vectors, "label": rng.integers(0, 10, rows)}), path, **options)


# Each case has its writer, its number of rows and its batch size.
CASES = {
    "uint8 28×28": (array_writer((28, 28), np.uint8), 60_000, 256),
    "float32 3×224×224": (array_writer((3, 224, 224), np.float32), 1000, 32),
    "lists of 384 floats, Snappy": (write_lists, 100_000, 256),
}


def two_epochs(table, batch_size, verify, clock):
    """Return the time to open a table and read it, and to read it again."""
    times = [clock()]
    reader = Reader(table, batch_size=batch_size, shuffle=True, verify=verify)
    for epoch in range(2):
        reader.set_epoch(epoch)
        assert sum(1 for _ in reader) == len(reader)
        times.append(clock())
    return np.diff(times)


def report(name, table, batch_size, rounds, clock):
    runs = {False: [], True: []}  # by `verify`
    for _ in range(rounds):  # Alternating the two lets any drift affect both alike.
        for verify, times in runs.items():
            times.append(two_epochs(table, batch_size, verify, clock))
    for number, epoch in enumerate(["first", "later"]):
        off = statistics.median(times[number] for times in runs[False])
        on = statistics.median(times[number] for times in runs[True])
        print(f"{name:30}{epoch:>6}{off * 1000:10.0f}{on * 1000:10.0f}{on / off - 1:+8.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path("build/loaders"))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the rows")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, for a busy machine")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    clock = time.process_time if options.cpu else time.perf_counter
    print(f"{'':30}{'epoch':>6}{'off, ms':>10}{'on, ms':>10}{'cost':>8}")
    for name, (write, rows, batch_size) in CASES.items():
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            table = Path(scratch, "table").absolute()
            write(table, int(rows * options.scale), np.random.default_rng(0))
            report(name, table, batch_size, options.rounds, clock)


if __name__ == "__main__":
    main()
