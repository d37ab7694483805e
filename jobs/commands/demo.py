"""`ndspark demo`: the main job from end to end, on the model and the sample that we ship."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ndspark import compress
from ndspark.compress.options import check_share
from ndspark.jobs import compress_output, compress_summary, options, output
from ndspark.jobs.commands.compress import conclude, results_of
from ndspark.jobs.sources.arrays import NumpyFile
from ndspark.spark_ext import files, write_table
from ndspark.spark_ext.storage.targets import check_target

_DEMO_FOLDER = Path(__file__).parents[1] / "demo"
OptionalText = str | None


def command(
    keep: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Keep this share of the parameters.")
    ] = None,
    table: Annotated[
        OptionalText, typer.Option(help="Keep the table here. A cluster needs one.")
    ] = None,
    out: Annotated[
        OptionalText, typer.Option(metavar="FILE", help="Write the compressed model here.")
    ] = None,
    report: Annotated[
        OptionalText, typer.Option(metavar="FILE", help="Write a report: .html, or else .json.")
    ] = None,
    master: options.Master = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Put 3,000 Fashion-MNIST images in a table, and compress a ResNet-14 against it.

    With no --keep, it asks for a fifth of the latency in int8.
    """
    if keep is None:
        goal: dict[str, Any] = {"keep": 0.2, "budget": "latency", "int8": True}
    else:
        goal = {"keep": check_share("keep", keep)}
    for target in (out, report):
        if target:
            files.check_writable(target, overwrite)
    mode = "overwrite" if overwrite else "error"
    with tempfile.TemporaryDirectory() as folder, output.progress() as progress:
        table = table or f"{folder}/fashion"
        check_target(table, None, mode)
        progress("Writing the table", 0, 1)
        spark = options.start_spark(master, table, light=True)
        scaled_sample = f"{folder}/scaled.npz"
        _save_scaled_sample(scaled_sample)
        write_table(NumpyFile(scaled_sample).to_dataframe(spark), table, mode=mode)
        progress("Writing the table", 1, 1)
        model = _DEMO_FOLDER / "fashion_resnet14.onnx"
        goal |= {"data": table, "label": "label", "spark": spark, "progress": progress}
        (result,) = results_of(lambda: [compress.compress(model, **goal)])
    written = []
    if out:
        result.save(out, overwrite=overwrite)
        written.append(f"Wrote {out}")
    if report:
        written.append(compress_output.save_report(result, report))
    output.show(result.report, as_json, *compress_summary.summary(result.report), *written)
    conclude([result], as_json)


def _save_scaled_sample(path: str) -> None:
    """Save the sample as the model takes it: float32 from -1 to 1, with a channel axis."""
    with np.load(_DEMO_FOLDER / "fashion_sample.npz") as sample:
        images = (sample["image"][:, None].astype(np.float32) / 255 - 0.5) / 0.5
        np.savez(path, image=images, label=sample["label"])
