"""Make the int8 that a user has without ndspark, and choose the strongest baseline.

There are two peers: onnxruntime's quantiser, which is called plain int8, and NNCF on OpenVINO.
Each has two variants. Every function here takes a `BenchmarkModel`, in whose folder files are kept.
"""

import functools
import logging
import sys
from typing import NamedTuple

import numpy as np
import onnx
from filelock import FileLock

from benchmarks.compression import runtimes
from benchmarks.compression.model import FLOAT, kept_json
from ndspark.compress.evaluate.int8_baseline import quantize

PLAIN_INT8, NNCF = "plain int8", "NNCF"
MAX_DROP = 1  # A baseline may lose this many points.
UNUSABLE_ERROR = 0.5  # A model with a larger relative error on one batch is not worth a test.
CLEARLY_SLOWER = 1.2  # Noise in the timing does not explain this ratio.


class Baseline(NamedTuple):
    """The best that one peer makes of a model. A draft that was only timed has no `figures`."""

    file: str
    figures: dict[str, float]
    is_accurate: bool  # It says whether the score is within `MAX_DROP` of the float model's.


def _onnxruntime(model, out, *, static):
    """Quantise each channel's weights to 7 bits, which no CPU overflows, at the speed of 8."""
    graph = onnx.load(model.path)
    # The quantiser transposes weights, and trips on their old shapes.
    del graph.graph.value_info[:]
    rows = model.calibration_rows(model.dataset.calibration_rows) if static else None
    onnx.save(quantize(graph, rows, vnni=False), out)


def _nncf(model, out, *, seven_bits, row_count=300):
    """Quantise for OpenVINO. Without VNNI, the products of NNCF's default 8 bits can overflow."""
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    rows = model.calibration_rows(row_count)
    overflow_fix = nncf.OverflowFix.ENABLE if seven_bits else None
    quantised = nncf.quantize(
        openvino.Core().read_model(model.path),
        nncf.Dataset(rows),
        subset_size=len(rows),
        model_type=nncf.ModelType.TRANSFORMER if model.is_transformer else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
    )
    openvino.save_model(quantised, out, compress_to_fp16=False)


_QUANTISERS = {
    "dynamic.onnx": functools.partial(_onnxruntime, static=False),
    "static.onnx": functools.partial(_onnxruntime, static=True),
    "nncf-7-bits.xml": functools.partial(_nncf, seven_bits=True),
    "nncf-default.xml": functools.partial(_nncf, seven_bits=False),
    "nncf-draft.xml": functools.partial(_nncf, seven_bits=True, row_count=2),
}


def _quantised(model, file):
    """Return the path of one of the `_QUANTISERS`' files, which is made if it is not there."""
    path = model.folder / file
    with FileLock(f"{path}.lock"):
        if not path.exists():
            print(f"{model.name}: making {file}", file=sys.stderr)
            _QUANTISERS[file](model, path)
    return path


def _first_accurate(model, files):
    """Test variants until one is accurate. If none is, return the one with the best score."""
    least_score = model.figures(model.path)["score"] - MAX_DROP
    tried = []
    for file in files:
        figures = model.figures(_quantised(model, file))
        tried.append(Baseline(file, figures, bool(round(figures["score"] - least_score, 6) >= 0)))
        if tried[-1].is_accurate:
            break
    return max(tried, key=lambda baseline: baseline.figures["score"])


def _useful_plain_variants(model):
    """List onnxruntime's files, the fastest first. Leave out useless ones, unless all are."""
    paths = {file: _quantised(model, file) for file in ("dynamic.onnx", "static.onnx")}
    paths[FLOAT] = model.path
    batches = model.timed_batches(model.path)[-1:]
    runs = {name: runtimes.open_model(path, batches) for name, path in paths.items()}
    first = {name: next(iter(run(batches[0].feeds).values())) for name, run in runs.items()}
    times = runtimes.time_in_turn(runs, dict.fromkeys(runs, batches), duration=1)
    float_time = times.pop(FLOAT)
    files = sorted(times, key=times.get)
    limit = UNUSABLE_ERROR * np.linalg.norm(first[FLOAT])
    close = [file for file in files if np.linalg.norm(first[file] - first[FLOAT]) < limit]
    return [file for file in close if times[file] < float_time] or (close or files)[:1]


def _nncf_is_slower(model, plain):
    """Time a draft of NNCF's model. Its speed does not depend on how many rows calibrated it."""
    paths = {NNCF: _quantised(model, "nncf-draft.xml"), PLAIN_INT8: model.folder / plain.file}
    batches = model.timed_batches(model.path)[1:2]
    runs = {name: runtimes.open_model(path, batches) for name, path in paths.items()}
    times = runtimes.time_in_turn(runs, dict.fromkeys(runs, batches), duration=1)
    return times[NNCF] > CLEARLY_SLOWER * times[PLAIN_INT8]


def make_baselines(model, nncf):
    """Return each peer's `Baseline`. `nncf` is the choice that `--nncf` makes."""
    useful = kept_json(model.folder / "usable.json", lambda: _useful_plain_variants(model))
    plain = _first_accurate(model, useful)
    if nncf == "skip":
        return {PLAIN_INT8: plain}
    variants = ["nncf-7-bits.xml", "nncf-default.xml"]
    is_made = (model.folder / variants[0]).exists()
    if nncf == "if-faster" and plain.is_accurate and not is_made:
        kept = model.folder / "nncf-is-slower.json"
        if kept_json(kept, lambda: _nncf_is_slower(model, plain)):
            return {PLAIN_INT8: plain, NNCF: Baseline("nncf-draft.xml", {}, is_accurate=False)}
    return {PLAIN_INT8: plain, NNCF: _first_accurate(model, variants)}


def files_of(model, baselines):
    """Return the path of the float model and of each baseline, by name."""
    return {FLOAT: model.path} | {peer: model.folder / one.file for peer, one in baselines.items()}


def kept_times(model, baselines):
    """Time the float model and the baselines once, so that every job gets the same budget."""
    paths = files_of(model, baselines)
    kept = model.folder / f"times-{'-'.join(path.stem for path in paths.values())}.json"
    return kept_json(kept, lambda: model.milliseconds(paths))


def strongest(baselines, times):
    """Name the fastest of the accurate baselines, or the float model if that is faster.

    If no baseline is accurate they all count, since a speed over float would flatter any int8.
    """
    accurate = [name for name, baseline in baselines.items() if baseline.is_accurate]
    return min([FLOAT, *(accurate or baselines)], key=times.get)
