"""Make other libraries' errors and log lines fit to show: short, and free of secrets."""

import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ndspark.spark_ext.redaction import redact

_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_MAX_MESSAGE_LENGTH = 240


def first_line(error: BaseException) -> str:
    """Return the start of another library's error message, which may run to pages."""
    lines = _TERMINAL_COLOUR.sub("", str(error)).strip().splitlines()
    if not lines:
        return type(error).__name__
    # An address that is cut short would no longer be recognised, so it is redacted first.
    return redact(lines[0])[:_MAX_MESSAGE_LENGTH].rstrip(". ")


@contextmanager
def redacted_logs() -> Iterator[None]:
    """Redact all that is logged within the block. Clients log a whole address when they retry."""
    make_record = logging.getLogRecordFactory()

    def make_redacted_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        message = record.getMessage()
        if record.exc_info:
            message += "\n" + "".join(traceback.format_exception(*record.exc_info))
        record.msg, record.args, record.exc_info = redact(message), (), None
        return record

    logging.setLogRecordFactory(make_redacted_record)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)
