"""`ndspark merge`: chain ONNX files into one. Weights stream from file to file."""

from typing import Annotated

import onnx
import typer

from ndspark.jobs import options, output
from ndspark.ml.graph.composing import compose
from ndspark.ml.graph.model import describe, loading
from ndspark.ml.graph.model.weights import Weights
from ndspark.ml.hub.sources import resolve
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError


def _chain(
    paths: list[str], matches: list[tuple[str, str]], keep: list[str], held: Weights
) -> onnx.ModelProto:
    """Merge the files in turn. A match applies at each step that has both of its names."""
    whole, label = loading.load_outline(resolve(paths[0]), held), paths[0]
    unused = {f"--match {a}={b}" for a, b in matches} | {f"--keep-output {name}" for name in keep}
    for path in paths[1:]:
        child = loading.load_outline(resolve(path), held)
        match, kept = matches, keep
        if len(paths) > 2:
            gives = {value.name for value in whole.graph.output}
            takes = {value.name for value in child.graph.input}
            match = [(a, b) for a, b in matches if a in gives and b in takes]
            kept = [name for name in keep if name in gives]
        unused -= {f"--match {a}={b}" for a, b in match} | {f"--keep-output {n}" for n in kept}
        sources = {label: whole, path if path != label else f"the second {path}": child}
        whole = compose.merge_outline(sources, match or None, kept, held)
        label = f"{label} + {path}"
    if unused:
        raise UserError(
            f"{min(unused)} fits no step of the chain. `ndspark inspect MODEL` lists the names."
        )
    return whole


def command(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="FIRST SECOND...",
            help="Each model feeds the next. A model is anything that `export` takes.",
        ),
    ],
    out: Annotated[str, typer.Option(metavar="FILE", help="The ONNX file to write.")],
    match: Annotated[
        list[str] | None,
        typer.Option(metavar="OUTPUT=INPUT", help="Needed where more than one pair fits."),
    ] = None,
    keep_output: Annotated[
        list[str] | None,
        typer.Option(metavar="OUTPUT", help="Keep this output although it feeds the next model."),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Merge ONNX models into one that runs them in turn."""
    if len(models) < 2:
        raise UserError("one model was given, expected two or more to merge.")
    files.check_free(out, overwrite)
    held = Weights()
    whole = _chain(models, options.pairs("--match", match, "OUTPUT=INPUT"), keep_output or [], held)
    facts, summary = describe.describe(whole), describe.summary(whole)
    written = held.save(whole, out)
    output.show({"files": written, **facts}, as_json, f"Wrote {' and '.join(written)}", summary)
