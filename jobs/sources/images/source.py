"""Turn a listing of image files into rows, in two passes on the executors.

The first pass decodes every file, so that a corrupt one is found before anything is written. The
second builds the rows.
"""

import bisect
import json
from collections.abc import Iterator

import pyarrow as pa
from pyspark.sql import DataFrame, Row, SparkSession
from pyspark.sql import types as T

from ndspark.jobs.sources.chunking import chunks
from ndspark.jobs.sources.images import labels
from ndspark.jobs.sources.images.listing import (
    DecodedSize,
    Entry,
    EntryConverter,
    ImageLister,
    ImageListing,
)
from ndspark.jobs.sources.source import ROW_NUMBER, SourceRows, column_types
from ndspark.jobs.sources.spill import SpillFile
from ndspark.spark_ext import Image, ImageType, versions
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.storage.table import Table
from ndspark.spark_ext.types import exif, pixels

_ENTRIES_PER_BATCH = 64
_BATCHES_PER_TASK = 32
_MIN_TASKS = 4
_MAX_OUTPUT_ROWS = 1024
_MAX_OUTPUT_BYTES = 16 * 2**20

# The first pass returns a *finding* for each image that is bad, with the `reason`, and for each
# that is turned or is not of its stated size, with its `DecodedSize`.
_FINDING_SCHEMA = (
    T.StructType()
    .add("row", "long")
    .add("uri", "string")
    .add("reason", "string")
    .add("size", T.ArrayType(T.LongType()))
)


class ImageSource:
    """The images of a listing, as a column "image" followed by the listing's own columns."""

    def __init__(self, lister: ImageLister, *, embed: bool, skip_bad: bool) -> None:
        self._lister = lister
        self._embed = embed
        self._skip_bad = skip_bad

    def read(self, spark: SparkSession, table: Table | None) -> SourceRows:
        listing = self._lister.listing(labels.read_table_classes(spark, table), column_types(table))
        entry_texts = map(json.dumps, listing.entries)
        self._spill = SpillFile.of_texts(chunks(entry_texts, len, max_items=_ENTRIES_PER_BATCH))

        findings = self._check_images(spark, listing)
        bad = [finding for finding in findings if finding.reason]
        if len(bad) == self._spill.row_count:
            raise UserError(
                f"none of the {len(bad)} images can be read. The first: {bad[0].reason}"
                + listing.advice
            )
        convert = None
        if listing.make_converter:
            sizes = {item.row: DecodedSize(*item.size) for item in findings if item.size}
            convert = listing.make_converter(sizes)

        df = self._build_rows(spark, listing.fields, convert, [finding.row for finding in bad])
        reasons = [{"uri": finding.uri, "reason": finding.reason} for finding in bad]
        facts = {"skipped": len(bad), "bad": reasons, **listing.facts}
        return SourceRows(df, self._spill.row_count - len(bad), listing.notes, facts)

    def _check_images(self, spark: SparkSession, listing: ImageListing) -> list[Row]:
        """Decode every image, and return the findings in the order of their rows."""
        # The closure is sent to the executors, so it must not refer to `self` or to the listing.
        skip_bad = self._skip_bad
        advice = listing.advice
        states_sizes = listing.make_converter is not None
        schema = versions.to_arrow_schema(_FINDING_SCHEMA)

        def check(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for row, entry in _numbered_entries(batches):
                finding = {"row": row, "uri": entry["image"]}
                try:
                    size = _verify_image(entry, states_sizes)
                except UserError as error:
                    if not skip_bad:
                        message = f"{error} Pass --skip-bad to leave it out.{advice}"
                        raise UserError(message) from None
                    yield pa.RecordBatch.from_pylist([finding | {"reason": str(error)}], schema)
                    continue
                if size is not None:
                    yield pa.RecordBatch.from_pylist([finding | {"size": list(size)}], schema)

        return sorted(self._spill.map(spark, check, _FINDING_SCHEMA, self._task_count()).collect())

    def _build_rows(
        self,
        spark: SparkSession,
        fields: T.StructType,
        convert: EntryConverter | None,
        bad_rows: list[int],
    ) -> DataFrame:
        """Return the rows other than `bad_rows`, which is sorted, numbered again without gaps."""
        schema = T.StructType([T.StructField("image", ImageType()), *fields])
        schema.add(ROW_NUMBER, "long")
        embed = self._embed

        def good_rows(batches: Iterator[pa.RecordBatch]) -> Iterator[Entry]:
            for row, entry in _numbered_entries(batches):
                bad_before = bisect.bisect_left(bad_rows, row)
                if bad_before < len(bad_rows) and bad_rows[bad_before] == row:
                    continue
                image = Image(entry["image"])
                if embed:
                    image = image.to_embedded()
                values = convert(row, entry) if convert else entry
                yield values | {"image": image, ROW_NUMBER: row - bad_before}

        def build(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            rows = good_rows(batches)
            for chunk in chunks(
                rows, _embedded_bytes, max_items=_MAX_OUTPUT_ROWS, max_size=_MAX_OUTPUT_BYTES
            ):
                yield from versions.from_rows(chunk, schema).to_batches()

        return self._spill.map(spark, build, schema, self._task_count())

    def _task_count(self) -> int:
        batch_count = self._spill.batch_count
        return max(min(batch_count, _MIN_TASKS), batch_count // _BATCHES_PER_TASK)


def _verify_image(entry: Entry, states_size: bool) -> DecodedSize | None:
    """Decode an entry's image, and raise a `UserError` if that fails.

    If the entry states a size, and the picture is turned or has another size, return its own.
    """
    uri = entry["image"]
    data = Image(uri).to_bytes()
    width, height = pixels.verify(data, uri)
    if not states_size:
        return None
    size = DecodedSize(width, height, pixels.orientation(data, uri))
    return None if size == (entry["width"], entry["height"], exif.UPRIGHT) else size


def _embedded_bytes(row: Entry) -> int:
    return len(row["image"].data or b"")


def _numbered_entries(batches: Iterator[pa.RecordBatch]) -> Iterator[tuple[int, Entry]]:
    for batch in batches:
        entries = map(json.loads, batch[0].to_pylist())
        yield from zip(batch[ROW_NUMBER].to_pylist(), entries, strict=True)
