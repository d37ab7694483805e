"""The one exception for a user's mistake, and helpers that word it."""

import difflib
import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class UserError(ValueError):
    """A mistake that the user can mend. The message names the cause and the way out."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise UserError(
            f"this needs {error.name}, which is not installed. "
            f"In ndspark's folder, run: pip install '.[{extra}]'"
        ) from None


def unknown(what: str, name: str, choices: Iterable[str]) -> UserError:
    """Return the error for a name that does not exist, with near matches and the choices."""
    known = list(choices)
    message = f"no {what} named {name!r}."
    if near := difflib.get_close_matches(name, known):
        message += f" Did you mean {' or '.join(map(repr, near))}?"
    shown = ", ".join(known[:30]) or "none"
    more = f" and {len(known) - 30} more" if len(known) > 30 else ""
    return UserError(f"{message} There are: {shown}{more}.")


# An executor's error arrives as the text of its traceback, followed by the JVM's own frames.
_REMOTE = re.compile(
    r"^spark_ext\.errors\.UserError: (.*?)(?=\n\s*\n|\n\s+at |\s*\Z)", re.MULTILINE | re.DOTALL
)


@contextmanager
def unwrapped() -> Iterator[None]:
    """Raise a `UserError` from an executor as itself, in place of Spark's wrapper around it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if found := _REMOTE.findall(str(error)):
            raise UserError(found[-1]) from None
        raise
