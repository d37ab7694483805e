"""`OnnxModel`: `predict` as a stage of a `pyspark.ml` Pipeline."""

import functools
import itertools
import posixpath
import tempfile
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
from pyspark.sql import DataFrame

from ndspark.ml.graph.model.binding import Inputs
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.scoring.predict import predict
from ndspark.ml.scoring.predictions import Outputs
from ndspark.ml.scoring.scorer import FILE_NAMES, Model
from ndspark.spark_ext.errors import UserError

_VERSION_KEY, _VERSION = "ndsparkFormat", 1
_GRAPHS = ("model", "pre")
_PIECE_BYTES = 2**22
_PIECES = "param string, file int, start long, data binary"


def _param(name: str) -> Param[Any]:
    return Param(Params._dummy(), name, f"as `predict`'s {name}")


class OnnxModel(Transformer, MLReadable["OnnxModel"], MLWritable):
    """A Transformer that adds a model's outputs as columns. Its parameters are `predict`'s.

    Saving it stores the model itself, so it loads where the model's file or hub is out of reach.
    """

    __module__ = "ndspark.ml.inference"  # a saved Pipeline records this path, so it never moves

    model, inputs, outputs, pre = map(_param, ("model", "inputs", "outputs", "pre"))
    batch_size, provider, errors = map(_param, ("batch_size", "provider", "errors"))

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
    ) -> None:
        super().__init__()
        given: dict[str, Any] = {"model": model, "inputs": inputs, "outputs": outputs, "pre": pre}
        given |= {"batch_size": batch_size, "provider": provider, "errors": errors}
        self._set(**{name: value for name, value in given.items() if value is not None})

    def _settings(self) -> dict[str, Any]:
        if not self.isSet("model"):
            raise UserError("this OnnxModel has no model. Give it one, as OnnxModel(model=...).")
        return {param.name: value for param, value in self.extractParamMap().items()}

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return predict(dataset, **self._settings())

    def write(self) -> MLWriter:
        """Return a writer, whose `save(path)` stores the parameters and the model."""
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader["OnnxModel"]:
        """Return a reader, whose `load(path)` opens what `save` stored."""
        return _Reader()


class _Writer(MLWriter):
    """Graphs go through Spark as rows of bytes, so that any path that MLlib takes will do."""

    def __init__(self, stage: OnnxModel) -> None:
        super().__init__()
        self._stage, self._settings = stage, stage._settings()
        # Read now, before an overwrite clears the path.
        self._graphs = {n: Model(self._settings.pop(n)) for n in _GRAPHS if n in self._settings}

    def saveImpl(self, path: str) -> None:
        spark = self.sparkSession
        graphs = self._graphs.items()
        pieces = ((name, *piece) for name, graph in graphs for piece in graph.pieces(_PIECE_BYTES))
        lots = iter(lambda: list(itertools.islice(pieces, 8)), [])  # each fits a task's message
        for start, rows in enumerate(lots):
            lot = spark.createDataFrame(rows, _PIECES).coalesce(1)
            writer = lot.write.option("parquet.page.size.row.check.min", 1)
            writer.parquet(posixpath.join(path, "data"), "append" if start else "error")
        version = {_VERSION_KEY: _VERSION}
        DefaultParamsWriter.saveMetadata(self._stage, path, spark, version, self._settings)


class _Reader(MLReader[OnnxModel]):
    def load(self, path: str) -> OnnxModel:
        spark = self.sparkSession
        metadata = DefaultParamsReader.loadMetadata(path, spark)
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
        folder = Path(tempfile.mkdtemp(dir=_loaded().name))
        pieces = spark.read.schema(_PIECES).parquet(posixpath.join(path, "data"))
        for name, file, start, data in pieces.toLocalIterator():
            target = folder / str(_GRAPHS.index(name)) / FILE_NAMES[file]
            target.parent.mkdir(exist_ok=True)
            target.touch()
            with target.open("r+b") as stream:
                stream.seek(start)
                stream.write(data)
            stage._set(**{name: str(target.with_name(FILE_NAMES[0]))})
        return stage


@functools.cache
def _loaded() -> tempfile.TemporaryDirectory[str]:
    """The files of loaded models, which last as long as the process."""
    return tempfile.TemporaryDirectory(prefix="ndspark-")
