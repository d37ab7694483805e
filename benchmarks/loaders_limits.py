"""The loaders' memory, their start on a table of many files, and their rate on a slow S3.

    python -m benchmarks.loaders_limits [memory] [files] [s3]

The S3 part needs SeaweedFS, as the tests do.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq

from ndspark.ml.data import Reader
from ndspark.spark_ext import files


def epoch_seconds(reader, epoch):
    reader.set_epoch(epoch)
    start = time.perf_counter()
    assert sum(1 for _ in reader) == len(reader)
    return time.perf_counter() - start


def repeat_table(table, folder, count):
    """Make a table of `count` times the rows, out of links to the same files."""
    folder.mkdir()
    for number in range(count):
        for file in table.glob("*.parquet"):
            (folder / f"{number}-{file.name}").hardlink_to(file)
    return folder


def report_peaks(table):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000

    reader = Reader(table, shuffle=True)
    peaks = []
    for epoch in range(4):
        epoch_seconds(reader, epoch)
        peaks.append(peak())
    print(f"{len(reader):,} batches: peak resident MB after each epoch {peaks}")


def report_start(table):
    start = time.perf_counter()
    next(iter(Reader(table, shuffle=True)))
    print(f"1,000 files: opened and first shuffled batch in {time.perf_counter() - start:.2f} s")


def in_new_process(report, table):
    process = multiprocessing.get_context("forkserver").Process(target=report, args=(table,))
    process.start()
    process.join()


def measure_memory(small, large, scratch):
    """Report the peak memory on tables of 1, 10 and 100 times the rows."""
    for count in (1, 10, 100):
        in_new_process(report_peaks, repeat_table(small, scratch / f"times{count}", count))


def measure_many_files(small, large, scratch):
    """Report the time to the first batch of a table of 1,000 small files."""
    rows = pq.read_table(small)
    (scratch / "many").mkdir()
    for number in range(1000):
        pq.write_table(rows.slice(number * 60, 60), scratch / "many" / f"{number}.parquet")
    in_new_process(report_start, scratch / "many")


def measure_s3(small, large, scratch):
    """Report the time of an epoch from a local S3 server, without and with added latency."""
    from tests.s3_server import s3_proxy, s3_server

    with s3_server(scratch) as server:
        for name, table, size, rounds in (("small", small, 256, 5), ("large", large, 32, 2)):
            uri = server.uri()
            for file in table.glob("*.parquet"):
                files.write_bytes(files.join(uri, file.name), file.read_bytes())
            median_seconds = {}
            for delay in (0, 0.03):
                with s3_proxy(server, delay):
                    start = time.perf_counter()
                    reader = Reader(uri, batch_size=size, shuffle=True)
                    opening = time.perf_counter() - start
                    first = epoch_seconds(reader, 0)
                    later = [epoch_seconds(reader, 1 + n) for n in range(rounds)]
                median_seconds[delay] = statistics.median(later)
                print(
                    f"{name}, {delay * 1000:.0f} ms added: opening {opening:.2f} s, "
                    f"first epoch {first:.2f} s, later epochs {median_seconds[delay]:.3f} s"
                )
            print(
                f"{name}: {median_seconds[0] / median_seconds[0.03]:.0%} of the rate with no delay"
            )


def main():
    # At the top of the file, this would load torch into the processes whose memory is measured.
    from benchmarks.loaders import FOLDER, OURS, store

    parts = {"memory": measure_memory, "files": measure_many_files, "s3": measure_s3}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    options = parser.parse_args()
    tables = [store(options.folder, case, OURS) for case in ("small", "large")]
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        for name in options.parts or parts:
            parts[name](*tables, Path(scratch).absolute())


if __name__ == "__main__":
    main()
