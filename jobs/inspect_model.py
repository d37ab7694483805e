"""What `ndspark inspect` shows of a model. `ndspark export` prints the same description."""

import posixpath
import sys
from collections.abc import Iterable
from typing import Any

import onnx

from ndspark.jobs import output
from ndspark.ml import wording
from ndspark.ml.graph import to_python, to_svg, to_text
from ndspark.ml.graph.composing.compose import check_usable
from ndspark.ml.graph.model import describe, external_data, loading
from ndspark.ml.graph.model.weights import Weights
from ndspark.ml.hub import summary
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.shrinking import Shrinking
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, unknown

VIEWS = {"text": to_text, "svg": to_svg, "python": to_python}
_VIEW_FOR_EXTENSION = {"txt": "text", "svg": "svg", "py": "python"}


def describe_with_card(model: onnx.ModelProto) -> tuple[dict[str, Any], str]:
    """Describe a model and its card, if it has one, both for JSON and as text."""
    facts = describe.describe(model)
    text = describe.summary(model)
    card = Card.of(model)
    if card is None:
        return facts, text
    facts, lines = facts | summary.as_json(card), summary.as_lines(card)
    if shrinking := Shrinking.of(model):
        facts["preprocessing"]["decoded_size"] = list(shrinking.small)
        lines.append(describe.line("decoded", "straight to {}×{}".format(*shrinking.small)))
    return facts, "\n".join([*lines, text])


def with_size(facts: dict[str, Any], text: str, paths: Iterable[str]) -> tuple[dict[str, Any], str]:
    """Add to a model's description the size of its files, as `compress` and `compare` give it."""
    size = sum(files.info(path).size or 0 for path in paths)
    return facts | {
        "file_bytes": size
    }, f"{text}\n{describe.line('size', wording.format_size(size))}"


def inspect_model(
    path: str,
    *,
    view: str | None = None,
    out: str | None = None,
    overwrite: bool = False,
    as_json: bool = False,
) -> None:
    """Print the facts about a model, or one of its `VIEWS`, which `out` sends to a file instead.

    Without `view`, the ending of `out` picks one: .txt, .svg or .py. With `as_json`, the facts are
    always printed. The view is then added under its name, or the file that it went to under "out".
    """
    if out is not None:
        if not view:
            view = _VIEW_FOR_EXTENSION.get(out.rpartition(".")[2])
        if view is None:
            raise UserError(f"--out needs a view to write. Add --view with {', '.join(VIEWS)}.")
        files.check_writable(out, overwrite)
    elif overwrite:
        raise UserError("--overwrite applies to --out, which was not given.")
    if view is not None and view not in VIEWS:
        raise unknown("view", view, VIEWS)
    _show(path, view, out, as_json)
    check_usable(path, path)  # This comes last, since a broken graph is worth seeing too.


def _show(path: str, view: str | None, out: str | None, as_json: bool) -> None:
    model, model_file = loading.parse_model(path)
    assert model_file is not None
    folder = posixpath.dirname(model_file)
    paths = [model_file, *(files.join(folder, name) for name in external_data.locations(model))]
    facts, text = with_size(*describe_with_card(Weights().outline(model, model_file)), paths)
    del model  # A view reads the file again, and a large model should not be in memory twice.
    if view is None:
        output.show(facts, as_json, text)
        return
    text = VIEWS[view](path).rstrip("\n") + "\n"
    if out is not None:
        files.write_bytes(out, text.encode())
        output.show(facts | {"out": files.normalize(out)}, as_json, f"Wrote {out}")
    elif as_json:
        output.show(facts | {view: text}, as_json)
    else:
        sys.stdout.write(text)
