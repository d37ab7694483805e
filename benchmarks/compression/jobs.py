"""The options that say where a benchmark's data is, and the arguments of a case's job."""

import argparse
from pathlib import Path

from benchmarks.compression.baselines import kept_times, make_baselines, strongest
from benchmarks.compression.model import FLOAT


def argument_parser(description):
    """Return a parser with the options that a model and its baselines are made by."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="holds sst2, stsb, cranfield and photos")
    parser.add_argument("--photos", type=Path, help="other photos, to fit on")
    parser.add_argument("--coco", type=Path, help="holds annotations, train2017 and val2017")
    parser.add_argument("--cifar100", type=Path, help="holds train and test")
    parser.add_argument("--cifar100-model", type=Path, help="a ResNet-18 that was trained on it")
    parser.add_argument("--work", type=Path, default=Path("build/compression"))
    parser.add_argument("--test-rows", type=int, help="measure on only so many")
    parser.add_argument(
        "--nncf",
        choices=["test", "if-faster", "skip"],
        default="test",
        help="if-faster only times NNCF, where plain int8 is accurate and clearly faster",
    )
    return parser


def compress_arguments(model, case, options, speed=None):
    """Return the arguments of `ndspark compress`. `speed` replaces the case's own."""
    dataset = model.dataset
    arguments = [model.path, "--data", dataset.table(case.split), "--input", dataset.column]
    arguments += case.flags.split()
    speed = speed or case.speed
    if speed:
        baselines = make_baselines(model, options.nncf)
        times = kept_times(model, baselines)
        keep = times[strongest(baselines, times)] / times[FLOAT] / speed
        arguments += ["--keep", f"{keep:.3g}"]
    return arguments
