"""The one exception for a user's mistake, and helpers that turn other failures into it."""

import difflib
import importlib
import re
import struct
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

import pyarrow as pa

from ndspark.spark_ext.redaction import redact

_MAX_CHOICES_SHOWN = 30
# What a parser may raise when a file's content is not what its format promises.
_PARSING_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    AssertionError,
    struct.error,
    pa.ArrowException,
    OSError,
)

_MEMORY_ADVICE = (
    "Raise spark.driver.memory, as by starting again with SPARK_DRIVER_MEMORY=8g, or on a cluster "
    "spark.executor.memory. For large cells, also lower spark.sql.parquet.columnarReaderBatchSize "
    "and spark.sql.execution.arrow.maxRecordsPerBatch, or use fewer cores."
)
_JVM_STOPPED = f"Spark's JVM has stopped, most likely for lack of memory. {_MEMORY_ADVICE}"
_OUT_OF_MEMORY = re.compile(
    r"(java\.lang\.|Spark)OutOfMemoryError|OutOfMemoryException|Cannot reserve additional"
    r"|exited with code 52"  # An executor exits with this code when its heap is full.
)
# An executor's error arrives as the text of its traceback, followed by the JVM's own frames.
_EXECUTOR_USER_ERROR = re.compile(
    r"^ndspark\.spark_ext\.errors\.UserError: (.*?)(?=\n\s*\n|\n\s+at |\s*\Z)",
    re.MULTILINE | re.DOTALL,
)
# Spark's error for a file that it cannot read. The groups are its subclass and the file's path.
_FAILED_READ = re.compile(r"FAILED_READ_FILE\.(\w+)\] .*? file (\S+?)\.(?: |$)", re.MULTILINE)


class UserError(ValueError):
    """A mistake that the user can mend. The message names the cause and the way out.

    A password or a signature in any address that the message quotes is left out.
    """

    def __init__(self, message: object = "") -> None:
        super().__init__(redact(str(message)))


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
    names = list(choices)
    message = f"no {what} named {name!r}."
    if near_matches := difflib.get_close_matches(name, names):
        message += f" Did you mean {' or '.join(map(repr, near_matches))}?"
    shown = ", ".join(names[:_MAX_CHOICES_SHOWN]) or "none"
    if len(names) > _MAX_CHOICES_SHOWN:
        shown += f" and {len(names) - _MAX_CHOICES_SHOWN} more"
    return UserError(f"{message} There are: {shown}.")


@contextmanager
def blame_table_file(path: str) -> Iterator[None]:
    """Turn any failure to parse a table's file into a `UserError` that names the file."""
    try:
        yield
    except UserError as error:
        # For a Delta log, it is enough that the message names the table's folder.
        if path.removesuffix("/_delta_log") in str(error):
            raise error from None
        raise UserError(f"{path}: {error}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a table's file.") from None
    except _PARSING_ERRORS as error:
        # A KeyError's text is only the key. Another error's may quote much of the file.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:300]
        raise UserError(f"{path} is damaged: {cause}. Restore it from a copy.") from None


@contextmanager
def explain_spark_errors() -> Iterator[None]:
    """Replace a Spark error with a short `UserError`, if its cause is one that the user can mend.

    Those causes are a `UserError` on an executor, a lack of memory, and an unreadable file.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if message := _explain_spark_error(error):
            raise UserError(message) from None
        raise


def _explain_spark_error(error: Exception) -> str | None:
    """Return a message for the user, or None if the error has no known cause."""
    try:
        text = str(error)
    except Exception:  # Py4J asks the JVM for an error's text, which fails if the JVM is gone.
        return _JVM_STOPPED
    if messages := _EXECUTOR_USER_ERROR.findall(text):
        return str(messages[-1])
    if _OUT_OF_MEMORY.search(text):
        return f"Spark ran out of memory. {_MEMORY_ADVICE}"
    if "Python worker" in text and "Cannot convert pyarrow.lib.ChunkedArray" in text:
        return (
            "a UDF made more than 2 GiB from one batch of rows. "
            "Lower spark.sql.execution.arrow.maxRecordsPerBatch, to 4 for cells of 50 MB."
        )
    if failed_read := _FAILED_READ.search(text):
        subclass, path = failed_read.groups()
        if subclass == "FILE_NOT_EXIST":
            return f"{path} is missing. Restore it, or read the table again if it was rewritten."
        # A Java trace has lines such as "Caused by: java.io.IOException: why", the root cause last.
        causes = re.findall(r"Caused by: [\w.$]+: (.*)", text)
        return f"cannot read {path}: {causes[-1] if causes else subclass}"
    if _lost_the_jvm(error, text):
        return _JVM_STOPPED
    return None


def _lost_the_jvm(error: Exception, text: str) -> bool:
    """Tell whether a call through Py4J failed because the JVM gave no answer."""
    got_no_answer = (
        isinstance(error, ConnectionError)
        or type(error).__name__ == "Py4JNetworkError"
        # When the JVM did answer, Py4J adds the Java exception after these words.
        or re.fullmatch(r"An error occurred while calling \S+", text) is not None
    )
    frames = traceback.extract_tb(error.__traceback__)
    return got_no_answer and any("/py4j/" in frame.filename for frame in frames)
