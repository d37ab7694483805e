"""Turn a listing of image files into rows: check every file on the executors, then read them."""

import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T
from pyspark.sql.conversion import LocalDataToArrowConversion

from spark_ext import Image, ImageType, ship
from spark_ext.errors import UserError

# HEIC cannot be decoded, but a phone's photos must not be passed over as if they were stray files.
_SUFFIXES = "jpg jpeg jpe jfif png bmp gif tif tiff webp avif ppm pgm pbm pnm jp2 heic heif"
_CHUNK = 64  # entries in one record batch of the manifest
_TASK_CHUNKS = 32
_BATCH_BYTES = 16 * 2**20

Entry = dict[str, Any]  # "image" is a URI; all must be JSON


@dataclass
class Listing:
    """What a source says about its images. `entries` may be a stream, and is read once."""

    entries: Iterable[Entry]
    fields: T.StructType  # the columns after "image"
    build: Callable[[Entry], Entry] = dict  # on an executor, makes an entry's values those types
    facts: dict[str, Any] = field(default_factory=dict)


def is_image(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in _SUFFIXES.split()


class Manifest:
    """A listing as a file on each executor, so that the driver holds none of it in memory."""

    def __init__(self, spark: SparkSession, listing: Listing) -> None:
        self._spark, self._listing = spark, listing
        self.rows = self._chunks = 0
        entries = iter(listing.entries)
        with tempfile.NamedTemporaryFile() as file:
            with pa.ipc.new_file(file.name, pa.schema({"entry": pa.string()})) as writer:
                while chunk := [json.dumps(entry) for entry in itertools.islice(entries, _CHUNK)]:
                    writer.write_batch(pa.record_batch({"entry": chunk}))
                    self.rows += len(chunk)
                    self._chunks += 1
            self._shipment = ship.ship_file(spark, file.name)

    def find_bad(self, *, stop: bool) -> list[tuple[str, str]]:
        """Decode every image, and return each bad URI with its fault. `stop` raises the first."""

        def check(entries: Iterator[Entry]) -> Iterator[pa.RecordBatch]:
            for entry in entries:
                try:
                    Image(entry["image"]).to_pil()
                except UserError as error:
                    if stop:
                        raise UserError(f"{error} Pass --skip-bad to leave it out.") from None
                    yield pa.record_batch({"uri": [entry["image"]], "reason": [str(error)]})

        return sorted(map(tuple, self._map(check, "uri string, reason string").collect()))

    def frame(self, *, embed: bool, omit: set[str]) -> DataFrame:
        schema = T.StructType([T.StructField("image", ImageType()), *self._listing.fields])
        build = self._listing.build

        def read(entries: Iterator[Entry]) -> Iterator[pa.RecordBatch]:
            rows, size = [], 0
            for entry in entries:
                if entry["image"] not in omit:
                    image = Image(entry["image"]).to_embedded() if embed else Image(entry["image"])
                    rows.append(build(entry) | {"image": image})
                    size += len(image.data or b"")
                if size >= _BATCH_BYTES:
                    yield from LocalDataToArrowConversion.convert(rows, schema, False).to_batches()
                    rows, size = [], 0
            if rows:
                yield from LocalDataToArrowConversion.convert(rows, schema, False).to_batches()

        return self._map(read, schema)

    def _map(
        self, work: Callable[[Iterator[Entry]], Iterator[pa.RecordBatch]], schema: Any
    ) -> DataFrame:
        shipment = self._shipment

        def task(numbers: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            with pa.memory_map(str(shipment.path())) as file:
                manifest = pa.ipc.open_file(file)
                chunks = (manifest.get_batch(n) for b in numbers for n in b["id"].to_pylist())
                yield from work(json.loads(e) for c in chunks for e in c["entry"].to_pylist())

        tasks = max(min(self._chunks, 4), self._chunks // _TASK_CHUNKS)
        return self._spark.range(self._chunks, numPartitions=tasks).mapInArrow(task, schema)
