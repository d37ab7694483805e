"""The executors' side of scoring: run a model that was shipped there over Arrow batches."""

import functools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnxruntime as ort
import pyarrow as pa

from ndspark.ml.answering.decoding import Types, decode
from ndspark.ml.answering.scored import Decoder, ScoredChunk, score_chunk
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.feeding.plan import RowPlan
from ndspark.ml.graph.model.buffered import BufferedModel
from ndspark.ml.graph.running import runtime
from ndspark.ml.graph.running.slice_pushdown import push_slices_down
from ndspark.ml.hub.shrinking import accepting_small_pictures
from ndspark.spark_ext.spark import ship

MODEL_FILE_NAMES = ("model.onnx", "model.onnx.data")
"""A model's graph, and the file of its weights if they are stored apart."""


@dataclass(frozen=True)
class Scorer:
    """All that a Spark task needs to score rows. It is pickled, but the model's files are not."""

    shipped_files: tuple[ship.ShippedFile, ...]  # These locate the model's files on an executor.
    plan: RowPlan
    options: ScoringOptions

    as_stored: bool = False
    """Whether the graph runs with no rewrite, as it does when the model itself is judged."""

    @property
    def columns(self) -> list[str]:
        """The columns that it reads, each once."""
        return list(dict.fromkeys(self.plan.feeder.columns.values()))

    def session(self) -> ort.InferenceSession:
        """Return this worker's session, which has a thread for each of the task's cores."""
        return _open_session(
            self.shipped_files,
            ship.task_cores(),
            self.options.provider,
            self.as_stored,
            self.plan.feeder.decodes_small,
        )

    def decoder(self, types: Types) -> Decoder:
        """Return the function that decodes a chunk, which has an array for each of `types`."""
        return functools.partial(decode, types=types, pictures=self.plan.feeder.pictures)

    def score(self, arrays: Sequence[pa.Array], types: Types) -> ScoredChunk:
        """Score one chunk, which has an array for each column of `types`."""
        session = self.session()  # A model that cannot load is an error, whatever the rows.
        skips = self.options.skips_bad_rows
        return score_chunk(self.plan, session, arrays, self.decoder(types), skips_bad_rows=skips)


@functools.lru_cache(maxsize=8)
def _open_session(
    shipped_files: tuple[ship.ShippedFile, ...],
    threads: int,
    provider: str | None,
    as_stored: bool,
    decodes_small: bool,
) -> ort.InferenceSession:
    """Open a model once in each worker process, however many tasks and jobs it serves."""
    providers = (provider,) if provider else ()
    # A model whose weights are stored apart is so large that workers should share the mapped file.
    if not as_stored and not decodes_small and len(shipped_files) == 1:
        model = BufferedModel.read(shipped_files[0].path())
        outline = push_slices_down(model.outline)
        if outline is not model.outline:
            rewritten = replace(model, outline=outline)
            return runtime.make_session(rewritten, threads=threads, providers=providers)
    with tempfile.TemporaryDirectory() as folder:
        # Shipping renames files, but a graph refers to its weights' file by the original name.
        for name, shipped_file in zip(MODEL_FILE_NAMES, shipped_files, strict=False):
            Path(folder, name).symlink_to(shipped_file.path().resolve())
        path = str(Path(folder, MODEL_FILE_NAMES[0]))
        if decodes_small:
            model = BufferedModel.read(path)
            relaxed = replace(model, outline=accepting_small_pictures(model.outline))
            return runtime.make_session(relaxed, threads=threads, providers=providers)
        return runtime.make_session(path, threads=threads, providers=providers)
