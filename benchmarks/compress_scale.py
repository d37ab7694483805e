"""How the compression job scales with executors, and with the table.

    python -m benchmarks.compress_scale stages REPORT.json
    python -m benchmarks.compress_scale executors [CASE --data FOLDER --photos FOLDER]
    python -m benchmarks.compress_scale memory

`stages` prints a report's stages, its serial share and its estimates. `executors` runs a job on
one executor process of one core and then on two, and prints those of each. Its case is one of
`benchmarks.compression`'s, or by default the reference model. `memory` runs the reference model on
a table of 6,000 rows and on one of 60,000.
"""

import json
from collections import Counter
from pathlib import Path

from benchmarks.common import MODEL
from benchmarks.compress_common import ingest, ndspark, stage_seconds, training_rows
from benchmarks.compression.cases import CASES
from benchmarks.compression.jobs import argument_parser, compress_arguments
from benchmarks.compression.model import BenchmarkModel

ALL_ROWS = 60_000


def stage_row(seconds, stage):
    """Return one stage's figures by their titles in the table."""
    return {
        "seconds": seconds,
        "driver": stage["driver_seconds"],
        "overhead": stage["overhead_seconds"],
        "in tasks": stage["task_seconds"],
        "tasks": stage["tasks"],
        "longest": stage["longest_task"],
        **{f"on {cores}": estimate for cores, estimate in stage["estimate"].items()},
    }


def print_stages(report, command_seconds=None):
    """Print a table of the stages. The command's time outside any stage counts as the driver's."""
    rows = {
        name: stage_row(report["seconds"][name], stage) for name, stage in report["stages"].items()
    }
    if command_seconds:
        rest = command_seconds - sum(report["seconds"].values())
        serial_columns = ("seconds", "driver", "on 1", "on 10", "on 100")
        rows["imports, saving"] = dict.fromkeys(serial_columns, rest)
    total = Counter()
    for row in rows.values():
        total.update(row)
    total["longest"] = max(row.get("longest", 0) for row in rows.values())
    rows["whole job"] = total

    print(" " * 16 + "".join(f"{title:>9}" for title in total))
    for name, row in rows.items():
        cells = [format(row.get(title, 0), "9" if title == "tasks" else "9.1f") for title in total]
        print(f"{name:16}{''.join(cells)}")
    on_one = total["on 1"]
    print(
        f"serial share {(total['driver'] + total['overhead']) / on_one:.0%} "
        f"(the driver alone {total['driver'] / on_one:.0%}). "
        f"Estimates: {on_one / total['on 10']:.1f}x as fast on 10 executors, "
        f"{on_one / total['on 100']:.1f}x on 100",
        flush=True,
    )


def reference_arguments(folder, rows=ALL_ROWS):
    """Return the arguments that compress the reference model on a table of so many rows."""
    table = folder / ("fashion" if rows == ALL_ROWS else str(rows))
    return [MODEL, "--data", ingest(table, **training_rows(rows)), "--keep", 0.2]


def pretrained_arguments(options):
    """Return the arguments for one of the pretrained cases."""
    case = CASES[options.case]
    return compress_arguments(BenchmarkModel(case.model, options), case, options)


def compare_executors(options):
    arguments = pretrained_arguments(options) if options.case else reference_arguments(options.work)
    times, losses, models = [], [], []
    for count in options.executors:
        master = f"local-cluster[{count},1,1024]"
        out = options.work / f"on-{count}.onnx"
        report, seconds, peaks = ndspark(
            "compress", *arguments, "--master", master, "--out", out, "--overwrite"
        )
        out.with_suffix(".json").write_text(json.dumps(report))
        print(f"{master}: peak MB {peaks}")
        print_stages(report, seconds)
        times.append(seconds)
        losses.append([site["sensitivity"] for site in report["sites"]])
        models.append(out.read_bytes())
    print(
        f"{times[0] / times[-1]:.2f}x as fast. The same losses: {losses[0] == losses[-1]}. "
        f"The same model, which a timed budget or fusion may change: {models[0] == models[-1]}"
    )


def compare_table_sizes(folder):
    for rows in (6_000, ALL_ROWS):
        out = ["--out", folder / "small.onnx", "--overwrite"]
        report, seconds, peaks = ndspark("compress", *reference_arguments(folder, rows), *out)
        print(
            f"{rows} rows: {seconds:.1f} s ({stage_seconds(report)}), peak MB {peaks}", flush=True
        )


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("what", choices=["stages", "executors", "memory"])
    parser.add_argument("case", nargs="?", help=f"a report, or one of {list(CASES)}")
    parser.add_argument("--executors", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    if options.what == "stages":
        print_stages(json.loads(Path(options.case).read_text()))
        return
    options.work.mkdir(parents=True, exist_ok=True)
    if options.what == "executors":
        compare_executors(options)
    else:
        compare_table_sizes(options.work)


if __name__ == "__main__":
    main()
