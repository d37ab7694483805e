"""A folder of images, with a class for each subfolder."""

import os
from collections.abc import Iterator

from pyarrow import fs
from pyspark.sql import types as T

from jobs.sources import labels
from jobs.sources.images import Entry, Listing, is_image
from spark_ext import files
from spark_ext.errors import UserError


class ImageFolder:
    """Images deeper down belong to their top subfolder. Those at the top have no class."""

    def __init__(self, source: str) -> None:
        self._root = files.normalize(source)
        self._classes: set[str] = set()
        images = self._ignored = 0
        for path in self._paths():
            images += is_image(path)
            self._ignored += not is_image(path)
            if is_image(path) and (name := _class_of(path)):
                self._classes.add(name)
        if not images:
            raise UserError(f"{source} holds no image files ({self._ignored} of other kinds).")

    def listing(self, known: dict[str, int]) -> Listing:
        numbers = labels.number(self._classes, known)

        def entries() -> Iterator[Entry]:
            for path in filter(is_image, self._paths()):
                name = _class_of(path)
                label = numbers[name] if name else None
                uri = files.join(self._root, path)
                yield {"image": uri, "label": label, "category": name, "path": path}

        fields = T.StructType(list(labels.CLASS_FIELDS) if numbers else []).add("path", "string")
        return Listing(entries(), fields, facts={"classes": numbers, "ignored": self._ignored})

    def _paths(self, folder: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
        """Yield the visible files in order, holding only one folder's names at a time."""
        system, root = files.filesystem(self._root)
        here = f"{root}/{folder}"
        real = here if files.is_s3(self._root) else os.path.realpath(here)
        if real in above:
            raise UserError(f"{here.rstrip('/')} is a link to a folder that holds it. Remove it.")
        items = system.get_file_info(fs.FileSelector(here))
        try:
            found = {item.base_name: item.type == fs.FileType.Directory for item in items}
        except UnicodeDecodeError as error:
            raise UserError(
                f"{here} holds {bytes(error.object)!r}, whose name is not UTF-8. Rename it."
            ) from None
        if not files.is_s3(self._root):  # Arrow leaves out a link whose file is gone
            found = dict.fromkeys(os.listdir(here), False) | found
        for name, is_folder in sorted(found.items()):
            if name.startswith(".") or name == "__MACOSX":
                continue
            if is_folder:
                yield from self._paths(f"{folder}{name}/", (*above, real))
            else:
                yield folder + name


def _class_of(path: str) -> str | None:
    return labels.canonical(path.partition("/")[0]) if "/" in path else None
