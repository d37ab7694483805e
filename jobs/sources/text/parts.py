"""The files of a text source: one file, or a folder of parts as Spark writes it."""

from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

from ndspark.jobs.sources.text.reading import split_suffix
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage.partitions import NULL_NAME

# This gives the format of a text file by its suffix.
FORMATS = {
    "csv": "csv",
    "tsv": "tsv",
    "json": "json",
    "jsonl": "json",
    "ndjson": "json",
    "txt": "txt",
}


class Part(NamedTuple):
    """A file, and the values that its `key=value` folders give to each of its rows."""

    path: str
    partition: dict[str, str] = {}  # noqa: RUF012


def is_data(path: str) -> bool:
    """Tell a folder's data from its README, and from Spark's own files, such as `_SUCCESS`."""
    names = path.split("/")
    is_own = any(name.startswith("_") and "=" not in name for name in names)
    return not is_own and not names[-1].upper().startswith(("README", "LICENSE"))


def list_parts(folder: str, paths: Iterable[str]) -> list[Part]:
    """Return the parts among `paths`, which are those of a folder's visible files."""
    parts: list[Part] = []
    for path in paths:
        if "_temporary" in path.split("/"):
            raise UserError(
                f"{folder} holds _temporary, so the job that writes it has not finished, and rows "
                "may be missing. Run that job to its end, or remove _temporary."
            )
        if not is_data(path):
            continue
        pairs = (name.split("=", 1) for name in path.split("/")[:-1] if "=" in name)
        partition = {
            unquote(key): "" if value == NULL_NAME else unquote(value) for key, value in pairs
        }
        parts.append(Part(files.join(folder, path), partition))
        if _layout(parts[-1]) != _layout(parts[0]):
            raise UserError(
                f"{parts[0].path} and {parts[-1].path} differ in format, or in their key=value "
                "folders, so they are not parts of one table. Move one away, or name one file."
            )
    return parts


def _layout(part: Part) -> tuple[str | None, list[str]]:
    return FORMATS.get(split_suffix(part.path)[0]), list(part.partition)
