"""Time `ndspark predict --key` on ten new rows, beside scoring the whole table with no key.

The model is one `MatMul`, so that scoring is as cheap as it can be.
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from ndspark.jobs import cli
from ndspark.jobs.resuming import rounds
from ndspark.spark_ext import session

# Each case has its rows, the features of a row, whether the keys are texts, and extra flags.
CASES = {
    "narrow": (2_000_000, 16, False, []),
    "text-keys": (1_000_000, 16, True, []),
    "wide-key-only": (40_000, 784, False, ["--columns", "id"]),
}
RNG = np.random.default_rng(0)


def cpu_seconds():
    """Return the CPU time so far of this process, the JVM and the Python workers."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def add_rows(folder, start, count, features, has_text_keys):
    keys = np.arange(start, start + count)
    if has_text_keys:  # These are in no order, as UUIDs are.
        keys = [f"{key * 0x9E3779B97F4A7C15 % 2**64:016x}" for key in keys.tolist()]
    values = RNG.random(count * features, np.float32)
    x = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * features, values)
    pq.write_table(pa.table({"id": keys, "x": x}), folder / f"{start:09}.parquet")


def timed(*arguments):
    started = cpu_seconds()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            cli.main(["predict", *map(str, arguments)])
        except SystemExit as stop:
            assert not stop.code
    return cpu_seconds() - started


def measure(folder, case, repeats):
    rows, features, has_text_keys, flags = CASES[case]
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[N, {features}] x) => (float[N, 1] y) {{ y = MatMul(x, w) }}"""
    )
    weight = RNG.random((features, 1), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, folder / "model.onnx")
    source = folder / "source"
    source.mkdir()
    for part in range(8):
        add_rows(source, part * rows // 8, rows // 8, features, has_text_keys)

    job = [folder / "model.onnx", "--data", source, *flags, "--out"]
    keyed = [*job, folder / "keyed", "--key", "id"]
    with mock.patch.object(rounds, "_FIRST_ROWS_PER_TASK", rows):  # One round sets it up sooner.
        timed(*keyed)
    whole, ten = [], []
    for repeat in range(repeats):
        add_rows(source, rows + 10 * repeat, 10, features, has_text_keys)
        whole.append(timed(*job, folder / "whole", "--overwrite"))
        ten.append(timed(*keyed))
    print(
        f"{case}: whole table {min(whole):.1f}, ten rows {min(ten):.1f} CPU seconds",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    session("local[2]", {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"})
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), case, arguments.repeats)


if __name__ == "__main__":
    main()
