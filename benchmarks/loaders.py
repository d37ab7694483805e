"""Shuffled epochs of photos, large arrays and small ones: ndspark against other loaders.

    pip install '.[bench,torch,tf]'
    python -m benchmarks.loaders --photos FOLDER_OF_JPEGS

The stores take 6 GB under --folder, and are kept for the next run, which needs no --photos.
To have Rikai too:

    pip install --no-deps --target build/rikai rikai==0.1.15
    RIKAI=build/rikai python -m benchmarks.loaders
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from benchmarks import loaders_peers as arrays
from benchmarks import loaders_photos as photos
from benchmarks.common import fashion
from ndspark.spark_ext import files

FOLDER = Path("build/loaders")
OURS = arrays.NdsparkArrays()
FIRST, LATER = "first epoch", "later epochs"
# These are imported once, in the process from which every timed run is forked.
PRELOAD = ["benchmarks.loaders_peers", "datasets", "torchvision", "webdataset", "ndspark.ml.tf"]


@dataclass
class LoaderCase:
    """One kind of data, and the loaders that are timed on it."""

    count: int
    shape: tuple
    batch_size: int
    peers: list
    # Each ratio names a loader, and then those whose fastest it is compared with.
    ratios: list


ARRAYS = [OURS, arrays.Memmap(), arrays.Lance(), arrays.HuggingFaceDatasets(), arrays.Rikai()]
CASES = {
    "photos": LoaderCase(
        2000,
        (3, 224, 224),
        32,
        [
            photos.NdsparkPhotos(),
            photos.TorchvisionFolder(),
            photos.WebDataset(),
            photos.TorchvisionTensors(),
        ],
        [("ndspark", "ImageFolder", "WebDataset"), ("ndspark", "ImageFolder on tensors")],
    ),
    "large": LoaderCase(2000, (3, 224, 224), 32, ARRAYS, [("ndspark", "Hugging Face datasets")]),
    "small": LoaderCase(
        60_000,
        (28, 28),
        256,
        [
            *ARRAYS,
            arrays.NdsparkInTensorFlow(),
            arrays.NdsparkInTfFunction(),
            arrays.TensorFlowAlone(),
        ],
        [
            ("ndspark", "Lance"),
            ("ndspark in tf.data", "ndspark"),
            ("ndspark in a tf.function", "ndspark"),
            ("tf.data alone", "ndspark"),
        ],
    ),
}


def make_rows(case, jpegs):
    """Return a case's images and labels. `jpegs` is the folder that the photos come from."""
    count = CASES[case].count
    rng = np.random.default_rng(0)
    if case == "small":
        return fashion("train")
    if case == "large":
        return rng.random((count, *CASES[case].shape), np.float32), rng.integers(0, 1000, count)
    paths = []
    if jpegs:
        paths = sorted(p for p in jpegs.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        raise SystemExit("Name a folder of JPEG files with --photos.")
    chosen = itertools.islice(itertools.cycle(paths), count)
    return [path.read_bytes() for path in chosen], rng.integers(0, 10, count)


def store(folder, case, peer, jpegs=None):
    """Return where a peer keeps a case, writing it first if need be."""
    path = folder / case / peer.module
    if not path.exists():
        with files.temporary_sibling(path) as scratch:
            scratch.mkdir()
            peer.write(scratch / "store", *make_rows(case, jpegs))
            (scratch / "store").rename(path)
    return path


def reload_page_cache(path):
    """Put a store in the page cache afresh. Pages left by a writer are slower to copy from."""
    for name in filter(Path.is_file, path.rglob("*")):
        with open(name, "rb", buffering=0) as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while file.read(2**22):
                pass


def cpu_time():
    """Return the CPU seconds of this process and its workers."""
    children = [child.cpu_times() for child in psutil.Process().children()]
    return time.process_time() + sum(child.user + child.system for child in children)


def time_epochs(case, peer, mode, path, clock):
    """Return the seconds of opening, of the first epoch, and of each of one to five later ones."""
    warnings.simplefilter("ignore")  # The peers hand torch read-only arrays, and it warns of that.
    if hasattr(peer, "start"):
        peer.start()
    start = clock()
    read_epoch = peer.open(path, case.shape, case.batch_size, mode)
    opening = clock() - start
    epochs = []
    while len(epochs) < 2 or (len(epochs) < 6 and sum(epochs[1:]) < 0.5):
        start = clock()
        rows = 0
        for images, _ in read_epoch(len(epochs)):
            rows += len(images)
        epochs.append(clock() - start)
        assert rows == case.count and tuple(images.shape[1:]) == case.shape
    return [opening, *epochs]


def run_case(case, paths, seconds, clock):
    """Time every mode of every peer, in rounds, for as long as `seconds` allow.

    Each run has a new process. Taking the peers in rounds lets any drift affect them all alike.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    runs = {(peer, mode): [] for peer in paths for mode in peer.modes}
    deadline = time.monotonic() + seconds
    contenders = list(runs)
    while contenders:
        durations = {}
        for peer, mode in contenders:
            start = time.monotonic()
            with ProcessPoolExecutor(1, context) as process:
                times = process.submit(time_epochs, case, peer, mode, paths[peer], clock).result()
            runs[peer, mode].append(times)
            durations[peer, mode] = time.monotonic() - start
        contenders = [key for key in contenders if is_worth_repeating(case, runs, *key)]
        if time.monotonic() + sum(durations[key] for key in contenders) >= deadline:
            break
    return runs


def is_worth_repeating(case, runs, peer, mode):
    """Tell whether a ratio names the peer, and this mode is within 1.5× of the peer's best."""
    if not any(peer.name in names for names in case.ratios):
        return False
    by_mode = {other: medians(runs[peer, other]) for other in peer.modes}
    return any(
        by_mode[mode][epoch] < 1.5 * min(times[epoch] for times in by_mode.values())
        for epoch in (FIRST, LATER)
    )


def medians(runs):
    return {
        "opening": statistics.median(times[0] for times in runs),
        FIRST: statistics.median(times[1] for times in runs),
        LATER: statistics.median(seconds for times in runs for seconds in times[2:]),
    }


def report(name, case, runs):
    results = {(peer.name, mode): medians(times) for (peer, mode), times in runs.items()}
    print(f"\n{name}: {case.count:,} rows of {case.shape}, in batches of {case.batch_size}")
    print(f"{'':52}{'opening, ms':>12}{'first, ms':>11}{'later, ms':>11}{'rows/s':>11}  runs")
    for (key, result), times in zip(results.items(), runs.values(), strict=True):
        figures = "".join(f"{seconds * 1000:11,.0f}" for seconds in result.values())
        print(f"{': '.join(key):53}{figures}{case.count / result[LATER]:11,.0f}{len(times):6}")

    def best(epoch, *names):
        seconds = [result[epoch] for (peer, _), result in results.items() if peer in names]
        return min(seconds, default=np.nan)

    for ours, *others in case.ratios:
        ratios = [
            f"{best(epoch, *others) / best(epoch, ours):.2f}× in its {epoch}"
            for epoch in (FIRST, LATER)
        ]
        print(f"{ours} against {' or '.join(others)}: {', '.join(ratios)}", flush=True)


def prepare_stores(options):
    """Return the store of each installed peer, by case."""
    names = [options.case] if options.case else CASES
    stores = {name: {} for name in names}
    for name in names:
        for peer in CASES[name].peers:
            if options.only and peer.name not in options.only:
                continue
            if arrays.is_installed(peer):
                stores[name][peer] = store(options.folder, name, peer, options.photos)
            else:
                print(f"{peer.name} is not installed: see --help.")
    return stores


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("--photos", type=Path, help="JPEG files, repeated up to 2,000")
    parser.add_argument("--case", choices=CASES, help="run one case only")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run these loaders only")
    parser.add_argument("--seconds", type=float, default=140, help="for all the timed runs")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, for a busy machine")
    parser.add_argument("--as-cached", action="store_true", help="leave the page cache as it is")
    parser.add_argument("--prepare", action="store_true", help="write the stores and stop")
    options = parser.parse_args()
    stores = prepare_stores(options)
    if options.prepare:
        return
    clock = cpu_time if options.cpu else time.perf_counter
    # The photos get more of the time, since their epochs are long.
    weights = {name: 3 if name == "photos" else 1 for name in stores}
    for name, paths in stores.items():
        if not options.as_cached:
            for path in set(paths.values()):
                reload_page_cache(path)
        seconds = options.seconds * weights[name] / sum(weights.values())
        report(name, CASES[name], run_case(CASES[name], paths, seconds, clock))


if __name__ == "__main__":
    main()
