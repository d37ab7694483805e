"""The driver's side of scoring: read a model, plan how to feed it, and send it to the executors."""

import functools
import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnx.external_data_helper import uses_external_data
from pyspark.sql import DataFrame, SparkSession

from ndspark.ml.answering.outline import ModelOutline
from ndspark.ml.feeding.independence import RoundingBehaviour
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.editing.traversal import tensors
from ndspark.ml.graph.model import loading
from ndspark.ml.graph.model.describe import count_bytes
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.graph.model.weights import ONE_FILE_BYTES, Weights
from ndspark.ml.graph.running import runtime
from ndspark.ml.hub import lineage
from ndspark.ml.hub.sources import resolve
from ndspark.ml.scoring import dry_run
from ndspark.ml.scoring.executor import MODEL_FILE_NAMES, Scorer
from ndspark.spark_ext import files, register
from ndspark.spark_ext.spark import ship

_HASH_PIECE_BYTES = 2**24


class FilePiece(NamedTuple):
    """Some consecutive bytes of one of a model's files."""

    file: int  # The file's index in `MODEL_FILE_NAMES`.
    start: int
    data: bytes


class Model(ModelOutline):
    """A model that the driver has read and can send to executors. Reading it needs no Spark.

    `files` is a private copy of the whole model, so that a lazy DataFrame still scores with it if
    the user's file changes. The copy is deleted with this object.

    The executors' copies last as long as the session, since a lazy DataFrame may run at any time.
    `is_temporary` says that no job outlives this object, so that their space can be given back.
    """

    def __init__(self, source: ModelSource, *, is_temporary: bool = False) -> None:
        self._is_temporary = is_temporary
        self._loans: list[ship.Loan] = []
        proto, source_path = loading.parse_model(resolve(source))
        weights = Weights()
        super().__init__(weights.outline(proto, source_path))
        self.lineage = lineage.recorded(proto)
        # A quantised model with no record was made elsewhere, from weights that are unknown.
        if self.lineage is None and not RoundingBehaviour.of(self.outline).rounds:
            self.lineage = lineage.weights_hash(proto, source_path)

        folder = tempfile.mkdtemp(prefix="ndspark-")
        weakref.finalize(self, _remove_folder, folder, os.getpid())
        graph_file = Path(folder, MODEL_FILE_NAMES[0])
        if count_bytes(proto) >= ONE_FILE_BYTES or any(map(uses_external_data, tensors(proto))):
            outline_copy = weights.outline(self.outline)  # Saving changes the outline it is given.
            saved = weights.save(outline_copy, graph_file)
            self.files = [Path(path) for path in saved]
        else:
            # A file is copied byte for byte, so that `sha256` is the hash of the user's own file.
            content = files.read_bytes(source_path) if source_path else proto.SerializeToString()
            graph_file.write_bytes(content)
            self.files = [graph_file]

    @functools.cached_property
    def sha256(self) -> str:
        """The hash of the model's file, together with its weights if they are stored apart."""
        digest = hashlib.sha256()
        for piece in self.read_pieces(_HASH_PIECE_BYTES):
            digest.update(piece.data)
        return digest.hexdigest()

    def read_pieces(self, size: int) -> Iterator[FilePiece]:
        """Yield the content of the model's files, at most `size` bytes at a time."""
        for index, path in enumerate(self.files):
            with path.open("rb") as file:
                while data := file.read(size):
                    yield FilePiece(index, file.tell() - len(data), data)

    def make_scorer(
        self, df: DataFrame, plan: RowPlan, options: ScoringOptions, *, as_stored: bool = False
    ) -> Scorer:
        """Send the model to the executors, and adjust the plan by a dry run on the first rows."""
        scorer = replace(
            self.send_to_executors(df.sparkSession, plan, options), as_stored=as_stored
        )
        dry_run.adjust_plan(df, scorer)
        return scorer

    def send_to_executors(
        self, spark: SparkSession, plan: RowPlan, options: ScoringOptions
    ) -> Scorer:
        """Send the model's files to the executors, and return what a task needs to run them."""
        register(spark)
        if not runtime.is_cpu(options.provider):
            plan.use_accelerator()
        shipped_files = tuple(self._ship(spark, path) for path in self.files)
        # The plan holds the inputs and the `pre` graph already, so they need not be pickled twice.
        return Scorer(shipped_files, plan, replace(options, inputs=None, pre=None))

    def _ship(self, spark: SparkSession, path: Path) -> ship.ShippedFile:
        if not self._is_temporary:
            return ship.ship_file(spark, path)
        loan = ship.lend_file(spark, path)
        self._loans.append(loan)
        return loan.file


def _remove_folder(folder: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child inherits this finaliser, but not the folder.
        shutil.rmtree(folder, ignore_errors=True)
