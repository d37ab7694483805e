"""How the job scales: `compress_scale executors FOLDER` or `compress_scale memory FOLDER`.

`executors` runs it on one executor process of one core, then on two. `memory` runs it on a table
of 6,000 rows and on one of 60,000.
"""

import sys
from pathlib import Path

from benchmarks.common import MODEL
from benchmarks.compress_common import ingest, ndspark, stages, training_rows


def job(folder, rows, *flags):
    table = ingest(folder / ("fashion" if rows == 60_000 else f"{rows}"), **training_rows(rows))
    out = ["--keep", 0.2, "--out", folder / "small.onnx", "--overwrite"]
    report, seconds, peaks = ndspark("compress", MODEL, "--data", table, *out, *flags)
    print(f"{rows} rows {flags}: {seconds:.1f} s ({stages(report)}), peak MB {peaks}", flush=True)
    return report


def executors(folder):
    one, two = (job(folder, 60_000, "--master", f"local-cluster[{n},1,1024]") for n in (1, 2))
    ratio = one["seconds"]["sensitivity"] / two["seconds"]["sensitivity"]
    print(f"sensitivity is {ratio:.2f}x as fast; the same plan: {one['layers'] == two['layers']}")


def memory(folder):
    for rows in (6_000, 60_000):
        job(folder, rows)


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    {"executors": executors, "memory": memory}[sys.argv[1]](Path(sys.argv[2]))
