"""`ndspark entrypoint`: print the path of the script that spark-submit runs."""

from pathlib import Path


def command() -> None:
    """Print the script for spark-submit: spark-submit "$(ndspark entrypoint)" JOB ..."""
    print(Path(__file__).resolve().parents[1] / "submit.py")
