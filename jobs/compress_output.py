"""Save what `ndspark compress` has made, and keep it even if its destination fails."""

import itertools
import json

from ndspark.compress.report.html import render
from ndspark.compress.result import Result, describe_unregistered, run_record
from ndspark.jobs import saving
from ndspark.ml.publishing.destination import Destination
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError


def save_model(result: Result, destination: Destination) -> tuple[str, str]:
    """Write the model, and return where it is and a line that says so.

    If that fails, the error names the files in the working folder that hold the result instead.
    """
    try:
        written = destination.write(result.model, run_record(result.report))[0]
    except (UserError, OSError) as error:
        stem = _unused_stem()
        result.save(f"{stem}.onnx")
        save_report(result, f"{stem}.html")
        raise UserError(
            f"{str(error).rstrip('.')}. The result is kept in {stem}.onnx, and its report in "
            f"{stem}.html. To try again, run: ndspark export {stem}.onnx --out {destination.out} "
            f"--format {destination.format}"
        ) from None
    if not destination.is_registry:
        written = destination.out
    elif result.report["failures"]:
        return written, describe_unregistered(written)
    return written, saving.describe(destination, written)


def save_report(result: Result, path: str) -> str:
    """Write the report, as JSON or else as a page, and return a line that says so."""
    is_json = path.lower().endswith(".json")
    content = json.dumps(result.report, indent=1) if is_json else render(result.report)
    files.write_bytes(path, content.encode())
    return f"Wrote {path}"


def _unused_stem() -> str:
    stems = (f"compressed-{number}" for number in itertools.count(1))
    return next(s for s in stems if not (files.exists(f"{s}.onnx") or files.exists(f"{s}.html")))
