"""Read the documents of a corpus that a job searches: all of them, or a sample of a huge one."""

import itertools
import numbers
from collections.abc import Collection, Iterator

from ndspark.compress.data.sources import FedTable, Row, RowSource, row_digest
from ndspark.ml.metrics.search.judgements import key_text
from ndspark.spark_ext.errors import UserError

# The reference embeds as many documents as so many MACs pay for, within these bounds.
_ALLOWED_MACS = 3e14
_FEWEST, _MOST = 2**14, 2**20


def affordable_documents(macs: int) -> int:
    """Return how many documents are searched at most, if one takes so many MACs."""
    return min(max(int(_ALLOWED_MACS / max(macs, 1)), _FEWEST), _MOST)


class Documents:
    """The documents to search, which can be read once.

    Of a corpus with more than `limit`, they are a random sample and those with a `judged` key.
    """

    def __init__(
        self, corpus: FedTable, key: str | None, judged: Collection[str], limit: int, seed: int
    ) -> None:
        self._feeder, self._key, self._seed = corpus.feeder, key, seed
        self.count, self._rows = self._sample(corpus.source, limit + 1)
        self.is_sample = self.count > limit
        if self.is_sample and key is not None and judged:
            source = corpus.source
            count, labelled = self._sample(source.restricted(key, judged), 2 * len(judged))
            self.count, others = self._sample(source.restricted(key, judged, exclude=True), limit)
            self.count, self._rows = self.count + count, itertools.chain(labelled, others)
        self.keys: list[list[str]] = []  # Those of each distinct row that has been read so far.

    def distinct_rows(self) -> Iterator[Row]:
        """Yield the inputs of each document, but not of its copies, which only add their keys."""
        columns = list(self._feeder.columns.values())
        place_by_digest: dict[bytes, int] = {}
        seen_keys: set[str] = set()
        for row in self._rows:
            place = place_by_digest.setdefault(row_digest(row, columns), len(self.keys))
            if place == len(self.keys):
                self.keys.append([])
                yield {name: row[name] for name in columns}
            if self._key is None:
                continue
            if not isinstance(row[self._key], str | numbers.Integral):
                raise UserError(
                    f"the corpus has the key {row[self._key]!r:.60} in {self._key!r}, which cannot "
                    "name a document. Expected text or whole numbers."
                )
            key = key_text(row[self._key])
            if key in seen_keys:
                raise UserError(
                    f"the corpus has the key {key!r:.60} more than once in {self._key!r}, expected "
                    "one row for each key. Drop the duplicates, or name another column."
                )
            seen_keys.add(key)
            self.keys[place].append(key)

    def _sample(self, source: RowSource, limit: int) -> tuple[int, Iterator[Row]]:
        """Count the key among the inputs, so that copies and empty documents stay in."""
        columns = [*self._feeder.columns.values(), *filter(None, [self._key])]
        return source.sample(columns, None, limit, self._seed, self._feeder.pictures)
