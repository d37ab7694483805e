"""`ndspark entrypoint`: where an installed ndspark keeps its script for spark-submit."""

from pathlib import Path


def command() -> None:
    """Print the script for spark-submit: spark-submit "$(ndspark entrypoint)" JOB ..."""
    print(Path(__file__).resolve().parents[1] / "submit.py")
