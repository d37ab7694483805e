"""Tell from the names of nested folders which level has the splits, and which the classes."""

import re
from collections import defaultdict

from ndspark.jobs.sources.images import labels

_SEARCHED_LEVELS = 6  # Splits and classes are looked for among so many top levels of folders.
# This matches names such as `train`, `seg_test`, `validation` and `train2017`. Its group is the
# kind of split.
_SPLIT = re.compile(r"(?:\w+_)?(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?:_?set|_?\d+)?")

Folders = tuple[str, ...]  # These are the folders above an image, from the top level, 0, down.


def find_levels(tree: set[Folders], has_metadata: bool) -> tuple[int | None, int]:
    """Return the level of the split folders, or None if there are none, and that of the classes.

    Levels that have only one folder are passed over in the search for splits, since an unpacked
    archive often wraps its content in such folders.
    """
    for level in range(_SEARCHED_LEVELS - 1):
        if _are_splits(tree, level, has_metadata):
            return level, level + 1
        if len(names_at(tree, level)) > 1:
            if _are_splits(tree, level + 1, has_metadata):
                return level + 1, level
            break
    return None, 0


def _are_splits(tree: set[Folders], level: int, has_metadata: bool) -> bool:
    """Tell whether the folders at a level are splits, and not classes.

    A folder `train` among `bus` and `car` is a class. It is a split if it stands beside `test`, or
    stands alone and has subfolders or metadata.
    """
    names = names_at(tree, level)
    matches = (_SPLIT.fullmatch(name.lower()) for name in names)
    split_kinds = [match[1] for match in matches if match]
    if len(names) == 1 and split_kinds:
        return has_metadata or bool(names_at(tree, level + 1))
    # There must be two kinds of split, and at least a third of the folders must be named as one.
    return len(set(split_kinds)) > 1 and 3 * len(split_kinds) >= len(names)


def folders_above(path: str) -> Folders:
    return tuple(path.split("/")[:-1])


def without_wrappers(tree: set[Folders]) -> dict[Folders, Folders]:
    """Map the folders above each image to the top ones, less those that only wrap a split.

    Such folders name no class, as in `train/train/cat/1.jpg` and `val/images/1.jpg`. But
    `train/train` is a class if it has siblings, such as `train/bus`.
    """
    subfolders = defaultdict(set)
    for folders in tree:
        for level, name in enumerate(folders):
            subfolders[folders[:level]].add(name)
    unwrapped = {}
    for folders in tree:
        kept: list[str] = []
        for level, name in enumerate(folders):
            parent = kept[-1].lower() if kept else ""
            repeats_parent = name.lower() == parent and len(subfolders[folders[:level]]) == 1
            if not (_SPLIT.fullmatch(parent) and (repeats_parent or name.lower() == "images")):
                kept.append(name)
        unwrapped[folders] = tuple(kept[:_SEARCHED_LEVELS])
    return unwrapped


def name_at(folders: Folders, level: int | None) -> str | None:
    if level is None or level >= len(folders):
        return None
    return labels.normalize_name(folders[level])


def names_at(tree: set[Folders], level: int | None) -> set[str]:
    names = (name_at(folders, level) for folders in tree)
    return {name for name in names if name}
