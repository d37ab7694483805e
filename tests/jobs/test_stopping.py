"""A job that is told to stop cleans up, and prints one line."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

from tests.conftest import NEEDS_DELTA
from tests.spark_ext.storage.writers import put


@pytest.mark.parametrize(
    ("number", "send", "format"),
    [
        (signal.SIGTERM, os.kill, "parquet"),
        pytest.param(signal.SIGINT, os.killpg, "delta", marks=NEEDS_DELTA),
    ],
)
def test_a_signal_in_the_middle_of_a_write(tmp_path, number, send, format):
    graph = "g (float[N] x) => (float[N] y) { y = Add(x, x) }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    onnx.save(model, tmp_path / "m.onnx")
    put(tmp_path / "rows/0.parquet", {"x": np.ones(20_000_000, "f4")})
    (temporary := tmp_path / "temporary").mkdir()
    results = tmp_path / "results"
    arguments = f"predict m.onnx --data rows --out results/t --format {format} --batch-size 1"
    with subprocess.Popen(
        [sys.executable, "-m", "ndspark", *arguments.split(), "--master", "local[1]"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(temporary)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        try:
            while not any(results.rglob("*.parquet")):
                assert job.poll() is None, job.stderr.read()
                time.sleep(0.05)
            send(job.pid, number)
            _, printed = job.communicate(timeout=120)
        finally:
            job.kill()
    assert job.returncode == 128 + number
    assert printed.endswith(f"stopped by {number.name}.\n") and "Traceback" not in printed
    assert os.listdir(temporary) == []
    assert [path for path in results.rglob("*") if path.is_file()] == []
