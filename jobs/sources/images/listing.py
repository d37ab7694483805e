"""A listing: the images of a data set and what is known about each, before any of them is read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from pyspark.sql import types as T

from ndspark.jobs.sources.images.labels import ClassNumbers

# An entry has one image's values by column name, with the image's URI under "image". Entries travel
# to the executors as JSON, so they hold only plain values.
Entry = dict[str, Any]
# Given a row's number and its entry, this builds the values that JSON cannot hold, such as boxes.
EntryConverter = Callable[[int, Entry], Entry]


class DecodedSize(NamedTuple):
    """A picture's size as it is shown, and the EXIF orientation that was applied to show it."""

    width: int
    height: int
    orientation: int


@dataclass
class ImageListing:
    """What a folder, a CSV file or a COCO file says about its images."""

    entries: Iterable[Entry]  # This may be a stream, so it is read only once.
    fields: T.StructType  # These are the columns that follow "image".
    facts: dict[str, Any] = field(default_factory=dict)  # These are added to the JSON output.
    notes: list[str] = field(default_factory=list)
    advice: str = ""  # This is added to the error for an image that cannot be read.
    # A listing whose entries state a "width" and a "height" sets this. It is called once all images
    # are checked, with the size of each row whose picture is turned or is not of the stated size.
    make_converter: Callable[[dict[int, DecodedSize]], EntryConverter] | None = None


class ImageLister(Protocol):
    """A folder or a file that lists images."""

    def listing(
        self, table_classes: ClassNumbers, table_types: dict[str, T.DataType]
    ) -> ImageListing:
        """List the images to fit the classes and column types of the table that they will join.

        Both arguments are empty for a new table.
        """
