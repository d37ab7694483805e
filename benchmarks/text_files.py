"""The CPU time to read a CSV file of a million rows, and to ingest it as a new Parquet table.

python -m benchmarks.text_files
"""

import csv
import random
import tempfile
import time
from pathlib import Path

from benchmarks.common import PeakMemory
from ndspark.jobs.commands import ingest
from ndspark.jobs.sources.detect import SourceFlags, open_source

WORDS = ["the", "a", "film", "good", "dull", "long,", "very", "story", "acting", "was", "not"]


def write_reviews(path, rows):
    """Write an id, a sentence that is quoted in half of the rows, a score, a label and a date."""
    rng = random.Random(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "score", "label", "day"])
        for row in range(rows):
            text = " ".join(rng.choices(WORDS, k=8))
            day = f"2024-{row % 12 + 1:02}-{row % 28 + 1:02}"
            writer.writerow([row, text, round(5 * rng.random(), 3), rng.choice("pn"), day])


def best_of_three(run):
    seconds = []
    for _ in range(3):
        start = time.process_time()
        run()
        seconds.append(time.process_time() - start)
    return min(seconds)


def main():
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "reviews.csv")
        write_reviews(source, 10**6)

        def read():
            open_source(str(source), None, SourceFlags(), None, numbered=False)

        def write():
            ingest.command(str(source), f"{folder}/table", mode="overwrite")

        reading = best_of_three(read)
        whole = best_of_three(write)
        with PeakMemory() as memory:
            write()
        print(f"{source.stat().st_size / 1e6:.0f} MB, driver's peak {memory.peaks['driver']} MB")
        print(f"Reading: {reading:.2f} s. The whole ingest: {whole:.2f} s.")


if __name__ == "__main__":
    main()
