"""The entry point for spark-submit: `spark-submit jobs/submit.py JOB [FLAGS]`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # spark-submit puts this script's folder first on the path. The packages are one level up.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

    from jobs.cli import main

    main()
