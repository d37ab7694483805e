"""The `ndspark` command: find the job, run it, and turn a mistake into a short message."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence

import typer

from jobs import commands
from spark_ext.errors import UserError, unwrapped


def _application(arguments: Sequence[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="From a Spark table of tensors to a small, fast model.")(lambda: None)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in set(arguments[:1]) & set(names) or names:  # a job imports only what it runs
        app.command(name)(importlib.import_module(f"jobs.commands.{name}").command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one job. It always ends in `SystemExit`: 0, or 2 for a user's mistake."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with unwrapped():
            _application(arguments)(list(arguments), prog_name="ndspark")
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
