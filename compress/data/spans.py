"""Cut short spans out of long texts, so that an embedder is fitted on texts of both lengths.

A table usually holds documents alone, and yet the model will embed short queries too. A model that
is fitted only on long texts loses most on short ones.
"""

import re
import zlib
from dataclasses import dataclass, replace

import numpy as np

from ndspark.compress.data.rows import Cells, Chunk, MixedChunk, Sample, interleave
from ndspark.ml.feeding.feeder import Batch, Feeder

# A span has from about 4 words to about 32. Its length is counted in characters, since some
# languages have no spaces.
_SHORTEST, _LONGEST = 32, 200
_MAX_SPANS_PER_TEXT = 6
_MAX_ADDED_WORK = 0.5  # If a model pads all texts to one length, a span costs as much as a row.

_CUT_WORDS = re.compile(r"\A\S{0,15}\s|\s\S{0,15}\Z")


def cut_spans(text: str) -> list[str]:
    """Return a random span for each `_LONGEST` characters. A text always gives the same ones."""
    count = min(len(text) // _LONGEST, _MAX_SPANS_PER_TEXT)
    if not count:
        return []
    random = np.random.default_rng(zlib.crc32(text.encode(errors="replace")))
    lengths = np.exp(random.uniform(np.log(_SHORTEST), np.log(_LONGEST), count)).astype(int)
    starts = random.integers(len(text) - lengths + 1)
    padded = f" {text} "  # The first and the last word can then be whole too.
    spans = (
        _CUT_WORDS.sub("", padded[start : start + length + 2]).strip()
        for start, length in zip(starts, lengths, strict=True)
    )
    return [span for span in spans if span]


def add_span_batches(
    batches: list[Batch], cells: Cells, feeder: Feeder, query_feeder: Feeder, size: int | None
) -> list[Batch]:
    """Spread batches of spans among the `batches` that `feeder` made of these cells.

    The spans are fed as queries. They are not rows of the table, so their batches list no `rows`.
    Only a model that is fed nothing but texts gets any.
    """
    text_inputs = feeder.routing.text_inputs
    if not text_inputs or set(feeder.columns) != set(text_inputs):
        return batches
    texts = [text for name in text_inputs for text in cells[feeder.columns[name]]]
    spans = [span for text in texts if isinstance(text, str) for span in cut_spans(text)]
    # A model that is fed pairs of texts gets pairs of spans.
    per_input = len(spans) // len(text_inputs)
    span_cells = {
        query_feeder.columns[name]: spans[index * per_input : (index + 1) * per_input]
        for index, name in enumerate(text_inputs)
    }
    added = query_feeder.batches(span_cells, size)
    if not added:
        return batches
    work = sum(batch.mask.size for batch in added) / sum(batch.mask.size for batch in batches)
    added = added[:: max(round(work / _MAX_ADDED_WORK), 1)]
    return interleave(batches, [replace(batch, rows=batch.rows[:0]) for batch in added])


@dataclass(frozen=True)
class _ChunkWithSpans(Chunk):
    """A chunk whose batches are followed here and there by batches of spans of its texts."""

    plain: Chunk

    def batches(self) -> list[Batch]:
        plain = replace(self.plain, cells=self.cells)
        query_feeder = plain.query_feeder if isinstance(plain, MixedChunk) else plain.feeder
        feeders = self.feeder.open(), query_feeder.open()
        return add_span_batches(plain.batches(), self.cells.open(), *feeders, self.batch_size)


def with_spans(sample: Sample) -> Sample:
    """Return the sample with spans of its long texts, which do not count as rows."""
    chunks = (_ChunkWithSpans(one.cells, one.feeder, one.batch_size, one) for one in sample.chunks)
    return replace(sample, chunks=tuple(chunks))
