"""Write a model's folder all at once, and never over files that are not ndspark's."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from pyarrow import fs

from ndspark.ml.hub import manifest
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage import commit

# No library opens a folder that lacks these files, so a store gets them last.
_ENTRY_FILES = ("config.json", "modules.json", "MLmodel")


def check(location: str, overwrite: bool) -> None:
    """Refuse a folder that cannot be written, or that holds something that must not be lost."""
    file_type = files.info(location).type
    if file_type == fs.FileType.File:
        raise UserError(f"{location} is a file, and this format is a folder. Name another.")
    if file_type == fs.FileType.NotFound:
        files.check_writable(location, overwrite)
        return
    found = {name for name, info in files.walk(location).items() if info.is_file}
    if not found:
        return
    if files.is_remote(location):
        raise UserError(
            f"{location} is not empty, and a store cannot replace a folder all at once. "
            "Name another, or delete it first."
        )
    written = manifest.read(location)
    if others := sorted(found - {*written, manifest.NAME} if written else found):
        raise UserError(
            f"{location} holds files that ndspark did not write, such as {others[0]}, so it is "
            "not replaced. Name a new or an empty folder."
        )
    if not overwrite:
        raise UserError(f"{location} already exists. Pass --overwrite to replace it.")


def write(location: str, fill: Callable[[Path], None], overwrite: bool) -> None:
    """Let `fill` put files into an empty local folder, and then make that the folder `location`."""
    target = files.normalize(location)
    if files.is_remote(target):
        with tempfile.TemporaryDirectory() as scratch:
            _fill(Path(scratch), fill)
            check(location, overwrite)
            with commit.creating(target, replace=False):
                _upload(scratch, target)
    else:
        with commit.creating(target, replace=overwrite) as staged:
            _fill(Path(staged), fill)
            check(location, overwrite)  # A long job may have run since the first check.


def _fill(folder: Path, fill: Callable[[Path], None]) -> None:
    folder.mkdir(exist_ok=True)
    fill(folder)
    manifest.write(folder)


def _upload(folder: str, target: str) -> None:
    names = [name for name, info in files.walk(folder).items() if info.is_file]
    for name in sorted(names, key=lambda name: name in _ENTRY_FILES):
        filesystem, path = files.filesystem(files.join(target, name))
        fs.copy_files(files.join(folder, name), path, destination_filesystem=filesystem)
