"""The `ndspark` command: find the job, run it, and turn a mistake into a short message."""

import importlib
import io
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr
from typing import Any, TextIO, cast

import typer

from ndspark.jobs import commands
from ndspark.jobs.help_text import JobCommand
from ndspark.jobs.stopping import stop_on_signals
from ndspark.spark_ext.errors import UserError, explain_spark_errors
from ndspark.spark_ext.redaction import redact
from ndspark.spark_ext.spark.sessions import submitted


def application(arguments: Sequence[str]) -> typer.Typer:
    """Build the command line, with only the job that `arguments` names, or else with every job.

    Importing a job can be slow, so one that will not run is not imported.
    """
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Typer's own panels would show each flag's Python type.
    )
    # Without a callback, Typer would make a lone job the whole program, and not expect its name.
    app.callback(help="From a Spark table of tensors to a small, fast model.")(lambda: None)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    if arguments and arguments[0] in names:
        names = [arguments[0]]
    for name in names:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        summary = module.command.__doc__.partition("\n")[0]
        app.command(name, cls=JobCommand, short_help=summary)(module.command)
    return app


class _RedactingStream:
    """A text stream that hides secrets in addresses, whichever library's message quotes them."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _stderr_on_failure() -> Iterator[None]:
    """Capture stderr, and print it only if the block exits with an error code."""
    captured = io.StringIO()
    try:
        with redirect_stderr(captured):
            yield
    except SystemExit as stop:
        if stop.code:
            sys.stderr.write(captured.getvalue())
        raise


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one job, and end in `SystemExit`.

    The code is 0 for success, 1 for a fault in ndspark, 2 for a user's mistake, 3 for a result that
    failed its gate, and 128 plus the signal's number for a job that was stopped.
    """
    with stop_on_signals(), redirect_stderr(cast(TextIO, _RedactingStream(sys.stderr))):
        _run(sys.argv[1:] if arguments is None else arguments)


def _run(arguments: Sequence[str]) -> None:
    # spark-submit joins our stderr to its stdout, where JSON must stand alone.
    hide_stderr = submitted() and "--json" in arguments
    try:
        with explain_spark_errors(), _stderr_on_failure() if hide_stderr else nullcontext():
            application(arguments)(list(arguments), prog_name="ndspark")
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except Exception:
        sys.stderr.write(traceback.format_exc())  # Python's own report would not be redacted.
        raise SystemExit(1) from None
