"""The executors' side of scoring: run a model that was shipped there over Arrow batches."""

import functools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pyarrow as pa

from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.running import runtime
from ndspark.ml.scoring.chunks import Chunks
from ndspark.ml.scoring.columns import Types, decode
from ndspark.ml.scoring.scored import ScoredChunk
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import ship

MODEL_FILE_NAMES = ("model.onnx", "model.onnx.data")
"""A model's graph, and the file of its weights if they are stored apart."""


@dataclass(frozen=True)
class Scorer:
    """All that a Spark task needs to score rows. It is pickled, but the model's files are not."""

    shipped_files: tuple[ship.ShippedFile, ...]  # These locate the model's files on an executor.
    plan: RowPlan
    options: ScoringOptions

    @property
    def columns(self) -> list[str]:
        """The columns that it reads, each once."""
        return list(dict.fromkeys(self.plan.feeder.columns.values()))

    def session(self) -> ort.InferenceSession:
        """Return this worker's session, which has a thread for each of the task's cores."""
        return _open_session(self.shipped_files, ship.task_cores(), self.options.provider)

    def score_batches(
        self, batches: Iterable[Sequence[pa.Array]], types: Types
    ) -> Iterator[ScoredChunk]:
        """Score a task's Arrow batches, and yield the result of each chunk."""
        chunks = Chunks(self.plan)
        for batch in batches:
            for arrays in chunks.of(batch):
                scored = self.score(arrays, types)
                if scored.valid.any():
                    decoded = [*scored.outputs.values(), *scored.cells.values()]
                    chunks.learn(decoded, scored.prepared)
                yield scored

    def score(self, arrays: Sequence[pa.Array], types: Types) -> ScoredChunk:
        """Score one chunk, which has an array for each column of `types`.

        If bad rows are skipped, a chunk that fails is halved until each bad row stands alone.
        """
        session = self.session()  # A model that cannot load is an error, whatever the rows.
        count = len(arrays[0])
        try:
            return self._score_or_raise(session, arrays, types)
        except UserError as error:
            if not self.options.skips_bad_rows:
                raise
            if count == 1:
                return ScoredChunk.empty(1, self._output_names, types, str(error))
        first_half = self.score([array[: count // 2] for array in arrays], types)
        second_half = self.score([array[count // 2 :] for array in arrays], types)
        return first_half.followed_by(second_half)

    def _score_or_raise(
        self, session: ort.InferenceSession, arrays: Sequence[pa.Array], types: Types
    ) -> ScoredChunk:
        count = len(arrays[0])
        cells, valid = decode(arrays, types, self.plan.feeder.pictures)
        if valid is None:
            valid = np.ones(count, bool)
        elif not valid.any():
            return ScoredChunk.empty(count, self._output_names, types)
        outputs, batches = self.plan.run(session, cells)
        return ScoredChunk(
            valid=valid,
            outputs={name: outputs[name] for name in self._output_names},
            cells=cells,
            facts=self.plan.facts(batches),
            errors={},
            prepared=sum(tensor.nbytes for batch in batches for tensor in batch.feeds.values()),
        )

    @property
    def _output_names(self) -> list[str]:
        return [output.port.name for output in self.plan.outputs]


@functools.lru_cache(maxsize=8)
def _open_session(
    shipped_files: tuple[ship.ShippedFile, ...], threads: int, provider: str | None
) -> ort.InferenceSession:
    """Open a model once in each worker process, however many tasks and jobs it serves."""
    providers = (provider,) if provider else ()
    with tempfile.TemporaryDirectory() as folder:
        # Shipping renames files, but a graph refers to its weights' file by the original name.
        for name, shipped_file in zip(MODEL_FILE_NAMES, shipped_files, strict=False):
            Path(folder, name).symlink_to(shipped_file.path().resolve())
        path = str(Path(folder, MODEL_FILE_NAMES[0]))
        return runtime.make_session(path, threads=threads, providers=providers)
