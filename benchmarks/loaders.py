"""One shuffled epoch into torch batches: ndspark, a NumPy memmap, Lance, datasets and Rikai.

    pip install '.[bench]'
    pip install --no-deps --target build/rikai rikai==0.1.15
    RIKAI=build/rikai python -m benchmarks.loaders

The stores take 6 GB under --folder, and are kept for the next run.
"""

import argparse
import itertools
import statistics
import time
import warnings
from pathlib import Path

import numpy as np

from benchmarks.common import fashion
from benchmarks.loaders_peers import MEMMAP, OURS, PEERS, is_installed
from spark_ext import files


def photos():
    rng = np.random.default_rng(0)
    return rng.random((2000, 3, 224, 224), np.float32), rng.integers(0, 1000, 2000)


# Each has its rows, their count and shape, and the batch size.
CASES = {
    "small": (lambda: fashion("train"), 60_000, (28, 28), 256),
    "large": (photos, 2000, (3, 224, 224), 32),
}
FOLDER = Path("build/loaders")


def store(folder, case, peer):
    """Return where a peer keeps a case, writing it first if need be."""
    path = folder / case / peer.module
    if not path.exists():
        with files.beside(path) as scratch:
            scratch.mkdir()
            peer.write(scratch / "store", *CASES[case][0]())
            (scratch / "store").rename(path)
    return path


def tensorflow_way(path, batch_size):
    from ml.tf import from_table

    dataset = from_table(path, batch_size=batch_size, shuffle=True)
    return lambda _: ((batch["image"], batch["label"]) for batch in dataset)


def tensorflow_floor(count, shape, batch_size):
    """Hand out one batch from memory again and again: what tf.data costs with no loader."""
    import tensorflow as tf

    batch = {"image": np.zeros((batch_size, *shape), np.uint8), "label": np.zeros(batch_size, int)}
    dataset = tf.data.Dataset.from_tensors(batch).repeat(count // batch_size)
    last = {name: column[: count % batch_size] for name, column in batch.items()}
    return lambda _: ((b["image"], b["label"]) for b in itertools.chain(dataset, [last]))


def seconds(way, epoch, count, shape):
    start, seen = time.perf_counter(), 0
    for images, _ in way(epoch):
        seen += len(images)
    elapsed = time.perf_counter() - start
    assert seen == count and tuple(images.shape[1:]) == shape
    return elapsed


def compare(folder, case, peers, rounds):
    _, count, shape, batch_size = CASES[case]
    ways = {
        (peer.name, name): way
        for peer in peers
        for name, way in peer.open(store(folder, case, peer), shape, batch_size).items()
    }
    ways["ndspark, TensorFlow", "tf.data"] = tensorflow_way(store(folder, case, OURS), batch_size)
    ways["TensorFlow alone", "no loading"] = tensorflow_floor(count, shape, batch_size)
    first = {key: seconds(way, 0, count, shape) for key, way in ways.items()}
    times = {key: [] for key in ways}
    for epoch in range(1, rounds + 1):  # in turns, so that any drift falls on all alike
        for key, way in ways.items():
            if sum(times[key]) < 2:  # a slow way needs fewer rounds
                times[key].append(seconds(way, epoch, count, shape))
    rates = {key: count / statistics.median(taken) for key, taken in times.items()}

    def best(*chosen):
        return max(rate for (name, _), rate in rates.items() if name in chosen)

    print(f"\n{count:,} rows of {shape}, in batches of {batch_size}")
    print(f"{'':54}{'rows/s':>11}{'of memmap':>11}{'first epoch':>13}")
    for key, rate in rates.items():
        share = rate / best(MEMMAP.name)
        print(f"{': '.join(key):54}{rate:11,.0f}{share:11.1%}{first[key] * 1000:10,.0f} ms")
    if rivals := [peer.name for peer in PEERS if peer in peers]:
        print(f"ndspark is {best(OURS.name) / best(*rivals):.2f}× the fastest peer.")
    print(f"TensorFlow has {best('ndspark, TensorFlow') / best(OURS.name):.0%} of the torch rate.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("--case", choices=CASES, help="run one case only")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--prepare", action="store_true", help="write the stores and stop")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # the peers hand torch read-only arrays
    peers = [MEMMAP, OURS, *filter(is_installed, PEERS)]
    for peer in PEERS:
        if peer not in peers:
            print(f"{peer.name} is not installed: see --help.")
    cases = [options.case] if options.case else list(CASES)
    for case in cases:
        for peer in peers:
            store(options.folder, case, peer)
    for case in [] if options.prepare else cases:
        compare(options.folder, case, peers, options.rounds)


if __name__ == "__main__":
    main()
