"""A folder of images, with a subfolder for each class, and perhaps for each split.

The usual layouts are `cat/1.jpg`, `train/cat/1.jpg` and `cat/train/1.jpg`.
"""

import os
import re
from collections.abc import Iterator

from pyarrow import fs
from pyspark.sql import types as T

from ndspark.jobs.sources.image_names import is_image
from ndspark.jobs.sources.images import labels
from ndspark.jobs.sources.images.listing import Entry, ImageListing
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

_MAX_DEPTH = 100
_SEARCHED_LEVELS = 6  # Splits and classes are looked for among so many top levels of folders.
# This matches names such as `train`, `seg_test`, `validation` and `train2017`. Its group is the
# kind of split.
_SPLIT = re.compile(r"(?:\w+_)?(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?:_?set|_?\d+)?")

Folders = tuple[str, ...]  # These are the folders above an image, from the top level, 0, down.


class ImageFolder:
    """Lists the images below a folder.

    Images in deeper subfolders belong to the class folder above them. Those that lie above the
    class folders have no class.
    """

    def __init__(self, source: str) -> None:
        self._root = files.normalize(source)
        self._tree: set[Folders] = set()
        self._ignored_files = 0
        for path in walk_visible_files(self._root):
            if is_image(path):
                self._tree.add(_folders_above(path))
            else:
                self._ignored_files += 1
        if not self._tree:
            raise UserError(
                f"{source} holds no image files ({self._ignored_files} of other kinds)."
            )
        self._split_level, self._class_level = _find_levels(self._tree)

    def listing(
        self, table_classes: labels.ClassNumbers, table_types: dict[str, T.DataType]
    ) -> ImageListing:
        classes = labels.number_classes(_names_at(self._tree, self._class_level), table_classes)
        splits = ", ".join(sorted(_names_at(self._tree, self._split_level)))
        fields = T.StructType(list(labels.CLASS_FIELDS) if classes else []).add("path", "string")
        if splits or "split" in table_types:
            fields.add("split", "string")
        facts = {"classes": classes, "ignored": self._ignored_files}
        notes = [f"Splits: {splits}"] if splits else []
        return ImageListing(self._entries(classes), fields, facts, notes)

    def _entries(self, classes: labels.ClassNumbers) -> Iterator[Entry]:
        """Walk the folder again, so that the paths of all images are never held at once."""
        for path in filter(is_image, walk_visible_files(self._root)):
            folders = _folders_above(path)
            category = _name_at(folders, self._class_level)
            yield {
                "image": files.join(self._root, path),
                "path": path,
                "split": _name_at(folders, self._split_level),
                "label": classes[category] if category else None,
                "category": category,
            }


def holds_parquet_and_no_images(source: str) -> bool:
    has_parquet = False
    for path in walk_visible_files(files.normalize(source)):
        if is_image(path):
            return False
        if path.endswith(".parquet"):
            has_parquet = True
    return has_parquet


def _find_levels(tree: set[Folders]) -> tuple[int | None, int]:
    """Return the level of the split folders, or None if there are none, and that of the classes.

    Levels that have only one folder are passed over in the search for splits, since an unpacked
    archive often wraps its content in such folders.
    """
    for level in range(_SEARCHED_LEVELS - 1):
        if _are_splits(tree, level):
            return level, level + 1
        if len(_names_at(tree, level)) > 1:
            if _are_splits(tree, level + 1):
                return level + 1, level
            break
    return None, 0


def _are_splits(tree: set[Folders], level: int) -> bool:
    """Tell whether the folders at a level are splits, and not classes.

    A folder `train` among `bus` and `car` is a class. It is a split if it stands beside `test`, or
    stands alone and has subfolders.
    """
    names = _names_at(tree, level)
    matches = (_SPLIT.fullmatch(name.lower()) for name in names)
    split_kinds = [match[1] for match in matches if match]
    if len(names) == 1 and split_kinds:
        return bool(_names_at(tree, level + 1))
    # There must be two kinds of split, and at least a third of the folders must be named as one.
    return len(set(split_kinds)) > 1 and 3 * len(split_kinds) >= len(names)


def _folders_above(path: str) -> Folders:
    """Return a file's top folders, without one that only repeats a split or is called `images`.

    Such folders name no class, as in `train/train/cat/1.jpg` and `val/images/1.jpg`.
    """
    folders: list[str] = []
    for name in path.split("/")[:-1]:
        parent = folders[-1].lower() if folders else ""
        if _SPLIT.fullmatch(parent) and name.lower() in (parent, "images"):
            continue
        folders.append(name)
    return tuple(folders[:_SEARCHED_LEVELS])


def _name_at(folders: Folders, level: int | None) -> str | None:
    if level is None or level >= len(folders):
        return None
    return labels.normalize_name(folders[level])


def _names_at(tree: set[Folders], level: int | None) -> set[str]:
    names = (_name_at(folders, level) for folders in tree)
    return {name for name in names if name}


def walk_visible_files(top: str, prefix: str = "", ancestors: Folders = ()) -> Iterator[str]:
    """Yield the relative path of each file below `top` that is not hidden, in sorted order.

    Only the names of one folder at each level are in memory at a time. In the recursion, `prefix`
    is the subfolder to walk, and `ancestors` has the real paths of the folders above it.
    """
    _, root = files.filesystem(top)
    path = f"{root}/{prefix}"
    real_path = path if files.is_remote(top) else os.path.realpath(path)
    if real_path in ancestors:
        raise UserError(f"{path.rstrip('/')} is a link to a folder that holds it. Remove it.")
    if len(ancestors) > _MAX_DEPTH:
        raise UserError(f"{top} is nested past the limit of {_MAX_DEPTH} folders.")
    for name, is_folder in sorted(_list_names(top, prefix).items()):
        if name.startswith(".") or name == "__MACOSX":
            continue
        if is_folder:
            yield from walk_visible_files(top, f"{prefix}{name}/", (*ancestors, real_path))
        else:
            yield prefix + name


def _list_names(top: str, prefix: str) -> dict[str, bool]:
    """Return each name in a subfolder of `top`, and whether it names a folder."""
    system, root = files.filesystem(top)
    path = f"{root}/{prefix}"
    is_folder = {}
    if files.is_remote(top):
        items = list(files.children(f"{top}/{prefix}").values())
    else:
        items = system.get_file_info(fs.FileSelector(path))
        # Arrow leaves out a broken link, which should be reported as an image that is missing.
        is_folder = dict.fromkeys(os.listdir(path), False)
    try:
        return is_folder | {item.base_name: item.type == fs.FileType.Directory for item in items}
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} holds {bytes(error.object)!r}, whose name is not UTF-8. Rename it."
        ) from None
