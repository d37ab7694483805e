"""`OnnxModel` is `predict` as a stage of a `pyspark.ml` Pipeline.

A saved stage is a folder. MLlib's usual JSON holds its parameters, and a Parquet table, `data`,
holds the bytes of its graphs. Spark writes both, so any path that MLlib takes will do.
"""

import functools
import itertools
import posixpath
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from pyspark.ml import Transformer
from pyspark.ml.param import Param, Params
from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)
from pyspark.sql import DataFrame, SparkSession

from ndspark.ml.answering.choosing import Outputs
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.graph.model.binding import Inputs
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.scoring.executor import MODEL_FILE_NAMES
from ndspark.ml.scoring.predict import add_predictions
from ndspark.ml.scoring.predictions import RESULT_OPTIONS, changed_options
from ndspark.ml.scoring.scorer import Model
from ndspark.spark_ext.errors import UserError

_PARAMS = ("model", "outputs", *(option.name for option in fields(ScoringOptions)))
_GRAPH_PARAMS = ("model", "pre")  # These are saved as bytes, and the others as JSON.

_VERSION_KEY = "ndsparkFormat"
# `RESULT_OPTIONS` came with version 2. A stage that leaves them at their defaults is stored as
# version 1, without them, so that older releases can load it.
_VERSION = 2
# A stage that was saved without this key gave `[N, 1]` outputs as arrays. It goes on doing so,
# since the later stages of its Pipeline were written for those.
_KEEPS_ARRAYS_KEY = "ndsparkKeepsArrays"
# Each row is a piece of a file: the parameter that the graph belongs to, and then a `FilePiece`.
_PIECE_SCHEMA = "param string, file int, start long, data binary"
_PIECE_BYTES = 2**22
_PIECES_PER_WRITE = 8  # This many fit in the message that starts a Spark task.


def _param(name: str) -> Param[Any]:
    return Param(Params._dummy(), name, f"as `predict`'s {name}")


class OnnxModel(Transformer, MLReadable["OnnxModel"], MLWritable):
    """A Transformer that adds a model's outputs as columns. Its parameters are `predict`'s.

    It adds an answer, such as `prediction`, only if `outputs` names it.

    Saving it stores the model itself, so it loads where the model's file or hub is out of reach.
    """

    __module__ = "ndspark.ml.inference"  # A saved Pipeline records this path, so it never moves.

    model = _param("model")
    inputs = _param("inputs")
    outputs = _param("outputs")
    pre = _param("pre")
    batch_size = _param("batch_size")
    provider = _param("provider")
    errors = _param("errors")
    threshold = _param("threshold")
    prefix = _param("prefix")
    long_texts = _param("long_texts")
    candidate_labels = _param("candidate_labels")
    template = _param("template")

    _keeps_arrays = False

    def __init__(
        self,
        *,
        model: ModelSource | None = None,
        inputs: Inputs = None,
        outputs: Outputs = None,
        batch_size: int | None = None,
        provider: str | None = None,
        pre: ModelSource | None = None,
        errors: str = "raise",
        threshold: float = 0.5,
        prefix: str | None = None,
        long_texts: str = "cut",
        candidate_labels: Sequence[str] | None = None,
        template: str | None = None,
    ) -> None:
        arguments = locals()
        super().__init__()
        self._set(**{name: arguments[name] for name in _PARAMS if arguments[name] is not None})

    def _predict_arguments(self) -> dict[str, Any]:
        if not self.isSet("model"):
            raise UserError("this OnnxModel has no model. Give it one, as OnnxModel(model=...).")
        return {param.name: value for param, value in self.extractParamMap().items()}

    def _transform(self, dataset: DataFrame) -> DataFrame:
        arguments = self._predict_arguments()
        options = ScoringOptions.from_arguments(arguments)
        model, outputs = arguments["model"], arguments.get("outputs")
        return add_predictions(
            dataset, model, outputs, options, adds_answers=False, keeps_arrays=self._keeps_arrays
        )

    def write(self) -> MLWriter:
        """Return a writer, whose `save(path)` stores the parameters and the model."""
        return _OnnxModelWriter(self)

    @classmethod
    def read(cls) -> MLReader["OnnxModel"]:
        """Return a reader, whose `load(path)` opens what `save` stored."""
        return _OnnxModelReader()


class _OnnxModelWriter(MLWriter):
    """Saves a stage with its graphs."""

    def __init__(self, stage: OnnxModel) -> None:
        super().__init__()
        self._stage = stage
        self._json_params = stage._predict_arguments()
        # Read the graphs now, since an overwrite may clear the folder that they are in.
        self._graphs = {}
        for name in _GRAPH_PARAMS:
            if name in self._json_params:
                self._graphs[name] = Model(self._json_params.pop(name))

    def saveImpl(self, path: str) -> None:
        spark = self.sparkSession
        pieces = self._piece_rows()
        mode = "error"
        while rows := list(itertools.islice(pieces, _PIECES_PER_WRITE)):
            writer = spark.createDataFrame(rows, _PIECE_SCHEMA).coalesce(1).write
            # By default Parquet gathers 100 rows before it looks at a page's size.
            writer = writer.option("parquet.page.size.row.check.min", 1)
            writer.parquet(posixpath.join(path, "data"), mode)
            mode = "append"
        changed = changed_options(ScoringOptions.from_arguments(self._json_params))
        params = {name: v for name, v in self._json_params.items() if name not in RESULT_OPTIONS}
        extras = {
            _VERSION_KEY: _VERSION if changed else 1,
            _KEEPS_ARRAYS_KEY: self._stage._keeps_arrays,
        }
        DefaultParamsWriter.saveMetadata(self._stage, path, spark, extras, params | changed)

    def _piece_rows(self) -> Iterator[tuple[str, int, int, bytes]]:
        for name, graph in self._graphs.items():
            for piece in graph.read_pieces(_PIECE_BYTES):
                yield name, piece.file, piece.start, piece.data


class _OnnxModelReader(MLReader[OnnxModel]):
    """Loads a stage, whose graphs become temporary files on the driver."""

    def load(self, path: str) -> OnnxModel:
        metadata = DefaultParamsReader.loadMetadata(path, self.sparkSession)
        version = metadata.get(_VERSION_KEY)
        if version is None:
            raise UserError(f"{path} holds a {metadata['class']}, expected an OnnxModel.")
        if version > _VERSION:
            raise UserError(
                f"{path} is in format version {version}, but this ndspark reads up to "
                f"version {_VERSION}. Upgrade ndspark."
            )
        stage = OnnxModel(**metadata["paramMap"])
        stage._resetUid(metadata["uid"])
        stage._keeps_arrays = metadata.get(_KEEPS_ARRAYS_KEY, True)
        stage._set(**_restore_graphs(self.sparkSession, path))
        return stage


def _restore_graphs(spark: SparkSession, path: str) -> dict[str, str]:
    """Write a saved stage's graphs to local files, and return the path for each parameter."""
    stage_folder = Path(tempfile.mkdtemp(dir=_loaded_models_folder().name))
    graph_paths = {}
    pieces = spark.read.schema(_PIECE_SCHEMA).parquet(posixpath.join(path, "data"))
    for param, file, start, data in pieces.toLocalIterator():  # They may come in any order.
        # No text from the saved table goes into a path, so it cannot lead outside the folder.
        graph_folder = stage_folder / str(_GRAPH_PARAMS.index(param))
        graph_folder.mkdir(exist_ok=True)
        target = graph_folder / MODEL_FILE_NAMES[file]
        target.touch()
        with target.open("r+b") as stream:
            stream.seek(start)
            stream.write(data)
        graph_paths[param] = str(graph_folder / MODEL_FILE_NAMES[0])
    return graph_paths


@functools.cache
def _loaded_models_folder() -> tempfile.TemporaryDirectory[str]:
    """Return the folder for the files of loaded stages, which lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="ndspark-")
