"""Replay a Delta log: its newest complete checkpoint, then each later commit."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import pyarrow.parquet as pq

from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError, blame_table_file

Action = dict[str, Any]  # one record of the log, as Delta's protocol defines it

_COMMIT_NAME = re.compile(r"(?P<version>\d{20})\.json")
# A checkpoint is one file, several numbered parts, or one file with a unique id in its name.
_CHECKPOINT_NAME = re.compile(
    r"(?P<version>\d{20})\.checkpoint"
    r"(?:\.\d{10}\.(?P<parts>\d{10})|(?P<id>\.[\w-]+))?"
    r"\.(?:parquet|json)"
)
_ADD_FIELDS = ("path", "size", "partitionValues", "stats", "deletionVector")
_CHECKPOINT_COLUMNS = ["protocol", "metaData", "sidecar", *(f"add.{name}" for name in _ADD_FIELDS)]


@dataclass
class DeltaSnapshot:
    """The state of a Delta table at one version."""

    version: int
    protocol: Action = field(default_factory=dict)
    metadata: Action = field(default_factory=dict)
    # The `add` action of each live file, by `_file_key`.
    added: dict[tuple[object, ...], Action] = field(default_factory=dict)


def has_commits(uri: str) -> bool:
    """Tell whether the log has any version. A failed first write leaves an empty log."""
    return any(name[0].isdigit() for name in files.files_in(files.join(uri, "_delta_log")))


def replay(uri: str, version: int | None) -> DeltaSnapshot:
    """Return the table's state at a version, by default the latest."""
    log = files.join(uri, "_delta_log")
    # A writer that is killed can leave an empty checkpoint, which Delta's own reader passes over.
    listed = [
        name
        for name, info in files.files_in(log).items()
        if info.size or not _CHECKPOINT_NAME.fullmatch(name)
    ]
    version, names = _log_segment(uri, listed, version)
    snapshot = DeltaSnapshot(version)
    with ThreadPoolExecutor(8 if files.is_remote(uri) else 1) as pool:
        contents = pool.map(lambda name: list(_read_actions(uri, f"{log}/{name}")), names)
        for name, actions in zip(names, contents, strict=True):
            with blame_table_file(f"{log}/{name}"):
                for action in actions:
                    _apply(snapshot, action)
    return snapshot


def resolve_path(folder: str, path: str) -> str:
    """Return the URI of a path in the log, which is URL-encoded and usually relative to `folder`.

    A shallow clone has absolute paths.
    """
    if path.startswith("file:/"):
        return files.normalize(path)
    if re.match(r"/|\w+:/", path):
        return files.normalize(unquote(path))
    return f"{folder}/{unquote(path)}"


def _log_segment(uri: str, names: list[str], version: int | None) -> tuple[int, list[str]]:
    """Return the version to read, and the log's files that make it up, oldest first."""
    commits = {int(match["version"]) for match in map(_COMMIT_NAME.fullmatch, names) if match}
    checkpoints = _complete_checkpoints(names)
    if not commits and not checkpoints:
        raise UserError(f"the write of {uri} never finished. Write it again.")
    oldest = 0 if 0 in commits else min(checkpoints, default=0)
    newest = max(commits | checkpoints.keys())
    if version is not None and version not in range(oldest, newest + 1):
        raise UserError(f"{uri} has versions {oldest} to {newest}, not {version!r}.")
    version = newest if version is None else int(version)
    checkpoint = max((number for number in checkpoints if number <= version), default=-1)
    segment = list(checkpoints.get(checkpoint, ()))
    for number in range(checkpoint + 1, version + 1):
        name = f"{number:020d}.json"
        # A listing can miss a commit that is written while it runs, and still see later ones.
        if number not in commits and not files.exists(f"{uri}/_delta_log/{name}"):
            raise UserError(f"the log of {uri} lacks {name}. Restore it from a copy.")
        segment.append(name)
    return version, segment


def _complete_checkpoints(names: list[str]) -> dict[int, list[str]]:
    """Return, by version, the files of each checkpoint of which no part is missing."""
    parts = defaultdict(list)
    for name in names:
        if match := _CHECKPOINT_NAME.fullmatch(name):
            parts[int(match["version"]), int(match["parts"] or 1), match["id"]].append(name)
    return {
        version: present
        for (version, part_count, _), present in parts.items()
        if len(present) == part_count
    }


def _read_actions(uri: str, path: str, is_sidecar: bool = False) -> Iterator[Action]:
    """Yield the actions of a commit or a checkpoint, with those of the sidecar files it names."""
    with blame_table_file(path):
        if path.endswith(".json"):
            lines = files.read_bytes(path).splitlines()
            actions = [json.loads(line) for line in lines if line.strip()]
        else:
            with files.open_file(path) as source:
                checkpoint = pq.ParquetFile(source, page_checksum_verification=True)
                actions = checkpoint.read(_CHECKPOINT_COLUMNS, use_threads=False).to_pylist()
        if not actions and not is_sidecar:
            raise ValueError("it is empty")
        for action in actions:
            if not is_sidecar and action.get("sidecar"):
                sidecar = resolve_path(f"{uri}/_delta_log/_sidecars", action["sidecar"]["path"])
                yield from _read_actions(uri, sidecar, is_sidecar=True)
            yield action


def _apply(snapshot: DeltaSnapshot, action: Action) -> None:
    if protocol := action.get("protocol"):
        snapshot.protocol = protocol
    if metadata := action.get("metaData"):
        snapshot.metadata = metadata
    if added := action.get("add"):
        snapshot.added[_file_key(added)] = added
    if removed := action.get("remove"):
        snapshot.added.pop(_file_key(removed), None)


def _file_key(action: Action) -> tuple[object, ...]:
    """Identify a file by its path and its deletion vector.

    The path is not enough: one DELETE removes a file with its old vector, and adds it with the new.
    """
    vector = action.get("deletionVector") or {}
    return resolve_path("", action["path"]), vector.get("pathOrInlineDv"), vector.get("offset")
