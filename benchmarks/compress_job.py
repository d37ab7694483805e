"""Time the whole `--keep 0.2` job on the 60,000 training images.

python -m benchmarks.compress_job FOLDER [FLAGS OF NDSPARK COMPRESS]
"""

import sys
from pathlib import Path

from benchmarks.common import MODEL
from benchmarks.compress_common import ingest, ndspark, stage_seconds, test_accuracy, training_rows


def main(folder, extra_flags):
    folder.mkdir(parents=True, exist_ok=True)
    table = ingest(folder / "fashion", **training_rows())
    out = folder / "small.onnx"
    flags = ["--data", table, "--label", "label", "--keep", 0.2, "--out", out, "--overwrite"]
    report, seconds, peaks = ndspark("compress", MODEL, *flags, *extra_flags)
    print(f"{seconds:.1f} s ({stage_seconds(report)}), peak MB {peaks}")
    print(f"test accuracy {test_accuracy(out):.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
