"""Compress pretrained models with `ndspark compress`, and measure them beside both baselines.

    python -m benchmarks.compression CASE... --data FOLDER --photos FOLDER [--flags "--rows 64"]
    python -m benchmarks.compression CASE --result FILE
    python -m benchmarks.compression --baselines MODEL...

Tables, exports, baselines, results and their outputs on the test stay in `--work`, and are reused.
Each measurement is also added to `results.jsonl` there.
"""

import hashlib
import json
import shlex
from pathlib import Path

from benchmarks.compress_common import ndspark, print_means, record, training_figures
from benchmarks.compression.baselines import files_of, kept_times, make_baselines, strongest
from benchmarks.compression.cases import CASES, MODELS
from benchmarks.compression.jobs import argument_parser, compress_arguments
from benchmarks.compression.model import FLOAT, RESULT, BenchmarkModel


def print_baselines(model, options):
    """Print the score of the float model and of each baseline, and its speed over float."""
    baselines = make_baselines(model, options.nncf)
    times = kept_times(model, baselines)
    print(f"{model.name}, {FLOAT}: score {model.figures(model.path)['score']:.2f}")
    for peer, baseline in baselines.items():
        figures = [f"{name} {value:.2f}" for name, value in baseline.figures.items()]
        figures.append(f"{times[FLOAT] / times[peer]:.2f}x as fast as float")
        print(f"{model.name}, {peer} ({baseline.file}): {', '.join(figures)}")
    print(f"{model.name}: the baseline is {strongest(baselines, times)}", flush=True)


def run_job(model, name, seed, options):
    """Return the file and the figures of a case's job. A job with the same flags is not rerun."""
    arguments = [*compress_arguments(model, CASES[name], options, options.speed), "--seed", seed]
    arguments += shlex.split(options.flags)
    digest = hashlib.sha256(shlex.join(map(str, arguments)).encode()).hexdigest()[:6]
    out = model.folder / f"{name}-{digest}-{seed}.onnx"
    kept = out.with_suffix(".json")
    if options.again or not kept.exists():
        print(f"ndspark compress {shlex.join(map(str, arguments))} --out {out}", flush=True)
        report, seconds, peaks = ndspark("compress", *arguments, "--out", out, "--overwrite")
        kept.write_text(json.dumps({"seconds": seconds, "peaks": peaks, "report": report}))
    else:
        print(f"Reusing {out}. --again runs its job once more.", flush=True)
    job = json.loads(kept.read_text())
    macs = job["report"]["after"]["macs"] / job["report"]["before"]["macs"]
    figures = {"job s": job["seconds"], "peak MB": max(job["peaks"].values()), "MACs": macs}
    if job["report"].get("distillation"):
        figures |= training_figures(job["report"])
    return out, figures


def measure(model, case, result, options):
    """Return a result's figures on the test, and its speed over each other model."""
    figures = {"float score": model.figures(model.path)["score"], **model.figures(result)}
    baselines = make_baselines(model, options.nncf)
    others = files_of(model, baselines)
    cascades = [RESULT] if "--cascade" in case.flags else []
    times = model.milliseconds(others | {RESULT: result}, on_all_rows=cascades)
    baseline = strongest(baselines, times)
    figures |= {"baseline": baseline, "speed": times[baseline] / times[RESULT]}
    figures |= {f"over {name}": times[name] / times[RESULT] for name in others}
    return figures | {"MB": result.stat().st_size / 1e6, "file": result.name}


def run_case(name, options):
    case = CASES[name]
    model = BenchmarkModel(case.model, options)
    runs = []
    for seed in [None] if options.result else range(options.first_seed, options.seeds):
        result, job = (options.result, {}) if seed is None else run_job(model, name, seed, options)
        test = model.figures(result) if options.untimed else measure(model, case, result, options)
        runs.append(test | job)
        record(options.work, name, seed, runs[-1])
    print_means(name, runs)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--baselines", nargs="+", default=[], choices=MODELS, metavar="MODEL")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--first-seed", type=int, default=0, help="to go on from an earlier run")
    parser.add_argument("--speed", type=float, help="to ask for, in place of the case's own")
    parser.add_argument("--flags", default="", help="to add to those of the case's job")
    parser.add_argument("--again", action="store_true", help="rerun jobs whose results are kept")
    parser.add_argument("--result", type=Path, help="measure this model, and run no job")
    parser.add_argument("--untimed", action="store_true", help="only score, with no baselines")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}. The cases are {', '.join(CASES)}.")
    if options.result and len(options.cases) != 1:
        parser.error("--result is measured as the result of one case")
    for name in options.baselines:
        print_baselines(BenchmarkModel(name, options), options)
    for name in options.cases:
        run_case(name, options)


if __name__ == "__main__":
    main()
