"""Find the columns of paths and of labels in a file that lists images."""

import re
from collections.abc import Sequence

from pyspark.sql import types as T

# These are the usual names of the two columns, the most telling first.
PATH_NAMES = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file"),
    *("imagefile", "imagename", "image", "img", "uri"),
)
LABEL_NAMES = ("label", "labels", "class", "classname", "category", "target")


def find_column(
    header: Sequence[str], chosen: str | None, usual_names: Sequence[str]
) -> int | None:
    """Return the index of the column that the user chose, or else of the first usual name.

    Case, spaces and punctuation are ignored, so `File Name` is `filename`.
    """
    keys = [_comparable(name) for name in header]
    candidates = [chosen] if chosen else usual_names
    for key in map(_comparable, candidates):
        if key in keys:
            return keys.index(key)
    return None


def unused_name(name: str, fields: T.StructType) -> str:
    """Return a name for one of the file's other columns, with `_` added if the table has it."""
    taken = {existing.lower() for existing in ("image", *fields.names)}
    while name.lower() in taken:
        name += "_"
    return name


def _comparable(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
