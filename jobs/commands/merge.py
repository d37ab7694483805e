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
    files.check_writable(out, overwrite)
    matches = options.parse_pairs("--match", match, "OUTPUT=INPUT")
    weights = Weights()
    merged = _merge_chain(models, matches, keep_output or [], weights)
    # The model is described first, because saving uses it up.
    facts = describe.describe(merged)
    summary = describe.summary(merged)
    written = weights.save(merged, out)
    output.show({"files": written, **facts}, as_json, f"Wrote {' and '.join(written)}", summary)


def _merge_chain(
    paths: list[str], matches: list[tuple[str, str]], kept_outputs: list[str], weights: Weights
) -> onnx.ModelProto:
    """Merge each model onto those before it. Their large tensors are left in `weights`.

    With more than two models, a match or a kept output applies at each step that has its names.
    With two, all of them apply, so that a wrong name gets the merge's own, more exact error.
    """
    merged = loading.load_outline(resolve(paths[0]), weights)
    merged_label = paths[0]
    unused_flags = _as_flags(matches, kept_outputs)
    for path in paths[1:]:
        child = loading.load_outline(resolve(path), weights)
        step_matches = matches
        step_kept = kept_outputs
        if len(paths) > 2:
            outputs = {value.name for value in merged.graph.output}
            inputs = {value.name for value in child.graph.input}
            step_matches = [pair for pair in matches if pair[0] in outputs and pair[1] in inputs]
            step_kept = [name for name in kept_outputs if name in outputs]
        unused_flags -= _as_flags(step_matches, step_kept)

        # Errors call the two models by these labels, which must differ even for the same file.
        child_label = f"the second {path}" if path == merged_label else path
        labelled = {merged_label: merged, child_label: child}
        # None, unlike an empty list, has the merge look for the only pair that fits.
        io_match = step_matches if step_matches else None
        merged = compose.merge_outline(labelled, io_match, step_kept, weights)
        merged_label = f"{merged_label} + {path}"
    if unused_flags:
        raise UserError(
            f"{min(unused_flags)} fits no step of the chain. "
            "`ndspark inspect MODEL` lists the names."
        )
    return merged


def _as_flags(matches: list[tuple[str, str]], kept_outputs: list[str]) -> set[str]:
    """Return the matches and kept outputs as the user typed them on the command line."""
    flags = {f"--match {output_name}={input_name}" for output_name, input_name in matches}
    return flags | {f"--keep-output {name}" for name in kept_outputs}
