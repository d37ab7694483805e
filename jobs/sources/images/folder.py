"""A folder of images, with a subfolder for each class, and perhaps for each split.

The usual layouts are `cat/1.jpg`, `train/cat/1.jpg` and `cat/train/1.jpg`. Metadata files
may describe the images, and their labels then take the place of the folders'.
"""

import itertools
import os
from collections.abc import Iterator

import pyarrow as pa
from pyarrow import fs
from pyspark.sql import types as T

from ndspark.jobs.sources.image_names import is_image
from ndspark.jobs.sources.images import columns, folder_metadata, labels
from ndspark.jobs.sources.images.folder_levels import (
    Folders,
    find_levels,
    folders_above,
    name_at,
    names_at,
    without_wrappers,
)
from ndspark.jobs.sources.images.folder_metadata import MetadataFile
from ndspark.jobs.sources.images.listing import Entry, ImageListing
from ndspark.spark_ext import files
from ndspark.spark_ext.errors import UserError

_MAX_DEPTH = 100


class ImageFolder:
    """Lists the images below a folder.

    Images in deeper subfolders belong to the class folder above them. Those that lie above the
    class folders have no class.
    """

    def __init__(
        self, source: str, *, label_column: str | None = None, labels_are_names: bool = False
    ) -> None:
        self._root = files.normalize(source)
        self._labels_are_names = labels_are_names
        image_folders: set[Folders] = set()
        self._ignored_files = 0
        metadata_paths = []
        for path in walk_visible_files(self._root):
            if is_image(path):
                image_folders.add(folders_above(path))
            elif folder_metadata.is_metadata(path):
                metadata_paths.append(path)
            else:
                self._ignored_files += 1
        if not image_folders:
            raise UserError(
                f"{source} holds no image files ({self._ignored_files} of other kinds)."
            )
        self._unwrapped = without_wrappers(image_folders)
        self._tree = set(self._unwrapped.values())
        self._split_level, self._class_level = find_levels(self._tree, bool(metadata_paths))
        self._metadata: list[MetadataFile] = []
        self._unlisted: list[str] = []  # These are the images that no metadata file names.
        self._notes: list[str] = []
        if metadata_paths:
            self._open_metadata(metadata_paths, label_column)
        if label_column and not any(file.has_labels for file in self._metadata):
            raise UserError(f"no metadata file in {source} has a column named {label_column!r}.")

    def _open_metadata(self, paths: list[str], label_column: str | None) -> None:
        images = {labels.normalize_name(path): path for path in self._image_paths()}
        unrelated = []
        for path in paths:
            if file := folder_metadata.open_metadata(self._root, path, images, label_column):
                self._metadata.append(file)
            else:
                unrelated.append(path)
        if unrelated:
            problem = f"{unrelated[0]} has no column file_name that names any of the images"
            if len(names_at(self._tree, self._class_level)) < 2:
                raise UserError(
                    f"{self._root}/{problem}, and no folders give their classes. Give each "
                    "image's path from that file's own folder, or move the file away."
                )
            self._ignored_files += len(unrelated)
            self._notes.append(f"{problem}, so it is ignored.")
        listed = {path for file in self._metadata for path in (*file.paths, *file.other_images)}
        if self._metadata:
            self._unlisted = [path for path in images.values() if path not in listed]
        if self._unlisted:
            self._notes.append(
                f"Images with no metadata: {len(self._unlisted):,}, such as {self._unlisted[0]}"
            )

    def listing(
        self, table_classes: labels.ClassNumbers, table_types: dict[str, T.DataType]
    ) -> ImageListing:
        described = pa.table({})
        if self._metadata:
            described = folder_metadata.read_together(self._metadata, table_types)
        if any(file.label_column for file in self._metadata):
            encoding = self._encode_metadata(described, table_classes)
        else:
            encoding = self._encode_folders(table_classes)
        fields = T.StructType(list(encoding.fields)).add("path", "string")
        splits = ", ".join(sorted(names_at(self._tree, self._split_level)))
        if splits or "split" in (*table_types, *described.column_names):
            fields.add("split", "string")

        is_encoded = "label" in encoding.fields.names
        renamed = {}  # This has the table's name for each of the metadata's other columns.
        for field in described.schema:
            if field.name not in ("path", "split") and not (field.name == "label" and is_encoded):
                renamed[field.name] = columns.unused_name(field.name, fields)
                fields.add(renamed[field.name], folder_metadata.column_type(field, table_types))
        facts = {"classes": encoding.classes, "ignored": self._ignored_files}
        notes = [f"Splits: {splits}", *self._notes] if splits else self._notes
        return ImageListing(self._entries(described, encoding, renamed), fields, facts, notes)

    def _encode_folders(self, table_classes: labels.ClassNumbers) -> labels.LabelEncoding:
        names = names_at(self._tree, self._class_level)
        if any(file.has_labels for file in self._metadata):  # The labels are lists.
            return labels.encode_folders(set(), {}, are_names=True)
        if self._metadata and len(names) < 2 and not table_classes:
            names = set()  # A lone folder, such as `images`, only holds what the metadata lists.
        return labels.encode_folders(names, table_classes, are_names=self._labels_are_names)

    def _encode_metadata(
        self, described: pa.Table, table_classes: labels.ClassNumbers
    ) -> labels.LabelEncoding:
        texts = [_label_text(cell) for cell in described["label"].to_pylist()]
        are_numbers = all(text.isdecimal() for text in texts if text)
        if are_numbers and "category" in described.column_names:
            # The metadata numbers its own classes, so those numbers are checked, and not changed.
            names = zip(texts, described["category"].to_pylist(), strict=True)
            by_number = {int(text): name for text, name in names if text}
            if len(set(by_number.values())) == len(by_number):
                labels.check_same_numbers(by_number, table_classes, self._metadata[0].uri)
            table_classes = {}
        return labels.encode_labels(
            set(texts), table_classes, are_names=self._labels_are_names, delimiter=","
        )

    def _entries(
        self, described: pa.Table, encoding: labels.LabelEncoding, renamed: dict[str, str]
    ) -> Iterator[Entry]:
        """Yield an entry for each row of the metadata, and then for each other image."""
        by_metadata = any(file.label_column for file in self._metadata)
        rows = (row for batch in described.to_batches(1024) for row in batch.to_pylist())
        others = self._unlisted if self._metadata else self._image_paths()
        for row in itertools.chain(rows, ({"path": path} for path in others)):
            folders = folders_above(row["path"])
            folders = self._unwrapped.get(folders, folders)  # Metadata may name a missing image.
            label = row.get("label") if by_metadata else name_at(folders, self._class_level)
            split = row.get("split")
            yield {
                "image": files.join(self._root, row["path"]),
                "path": row["path"],
                "split": name_at(folders, self._split_level) if split is None else str(split),
                "label": None,
                "category": None,
                **encoding.values.get(_label_text(label) if by_metadata else label or "", {}),
                **{name: row.get(column) for column, name in renamed.items()},
            }

    def _image_paths(self) -> Iterator[str]:
        """Walk the folder again, so that without metadata its paths are never all held at once."""
        return filter(is_image, walk_visible_files(self._root))


def _label_text(cell: str | None) -> str:
    return (cell or "").strip()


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
