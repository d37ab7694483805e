"""The model half of `ndspark inspect`. The command calls `inspect_model` and nothing else."""

import sys

from jobs import output
from ml.graph import describe, runtime, to_python, to_svg, to_text
from ml.graph.weights import Weights
from spark_ext import files
from spark_ext.errors import UserError, unknown

VIEWS = {"text": to_text, "svg": to_svg, "python": to_python}


def inspect_model(
    path: str,
    *,
    view: str | None = None,
    out: str | None = None,
    overwrite: bool = False,
    as_json: bool = False,
) -> None:
    """Print the facts about a model, or one of its `VIEWS`, which `out` sends to a file instead.

    Without `view`, the ending of `out` picks one: .txt, .svg or .py. JSON holds the facts, and
    a view under its name, or under "out" the file that it went to.
    """
    if out is not None:
        view = view or {"txt": "text", "svg": "svg", "py": "python"}.get(out.rpartition(".")[2])
        if view is None:
            raise UserError(f"--out needs a view to write. Add --view with {', '.join(VIEWS)}.")
        files.check_free(out, overwrite)
    elif overwrite:
        raise UserError("--overwrite applies to --out, which was not given.")
    if view is not None and view not in VIEWS:
        raise unknown("view", view, VIEWS)
    outline = runtime.load_outline(path, Weights())
    facts = describe.describe(outline)
    if view is None:
        output.show(facts, as_json, describe.summary(outline))
        return
    text = VIEWS[view](path).rstrip("\n") + "\n"
    if out is not None:
        files.write_bytes(out, text.encode())
        output.show(facts | {"out": files.normalize(out)}, as_json, f"Wrote {out}")
    elif as_json:
        output.show(facts | {view: text}, as_json)
    else:
        sys.stdout.write(text)
