"""Decide which rows a job fits on, and which it holds out to judge its models by."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ndspark.compress.data.rows import IS_QUERY, RowCounts
from ndspark.compress.data.sources import FedTable, Row, row_digest
from ndspark.ml.evaluation.search_options import equal_rows_in_each_query, one_row_per_query
from ndspark.spark_ext.errors import UserError

_FIRST_ROWS = 32
_MOST = RowCounts.affordable(macs=0)  # No model uses more rows than these by default.
_MAX_DROP_FACTOR = 6  # `max_drop` holds out this many times the usual rows, as a metric is coarse.

# In a large corpus, each held-out query adds documents that every model must embed.
_LARGE_CORPUS_FACTOR = 2

_FITTED_QUERIES = 1 / 5  # Where queries are few, this share is fitted on, and the others judge.
_LEAST_QUERIES = 32  # A reranker is judged on so many, times `_MAX_DROP_FACTOR` with `max_drop`,
_MOST_ROWS_FACTOR = 4  # unless that takes more than this many times the usual rows.
_MOST_VALIDATING_DOCUMENTS = 256


@dataclass(frozen=True)
class SampleOptions:
    """What the user's options ask of the sample."""

    rows: int | None  # to fit on
    held_out: int | None
    seed: int
    for_max_drop: bool  # Half the held-out rows are then set aside, to confirm the chosen model.
    for_distilling: bool
    query_key: str | None
    needs_fingerprint: bool  # A cache must recognise the rows.
    label_may_be_mask: bool  # Its pixels are then classes, which decoding as colours would lose.
    least_held_out: int = 0  # unless `held_out` is given, or the data has too few

    def scaled(self, usual: int) -> int:
        """Return a usual number of held-out rows or queries, or the more that `max_drop` needs."""
        return usual * _MAX_DROP_FACTOR if self.for_max_drop else usual

    def held_out_rows(self, usual: int) -> int:
        """Return how many rows to hold out, if the data has enough."""
        return self.held_out or max(self.scaled(usual), self.least_held_out)

    @property
    def most_rows(self) -> int:
        """How many rows any model could use."""
        return (self.rows or _MOST.fit) + self.held_out_rows(_MOST.held_out)

    def confirming(self, held_out: int) -> int:
        """Return how many of so many held-out rows or queries are set aside to confirm."""
        return held_out // 2 if self.for_max_drop else 0


class RowRun(NamedTuple):
    """The next `size` rows of an iterator."""

    size: int = 0
    rows: Iterator[Row] = iter(())


class TrainingTable(NamedTuple):
    """A table that distillation draws from."""

    table: FedTable
    held_out: range  # the places, in the sample's order, of the rows that it must leave out


class Division(NamedTuple):
    """The rows for each use. Runs may share an iterator, so read them in this order."""

    fit: RowRun
    held_out: RowRun
    confirming: RowRun
    training_tables: Sequence[TrainingTable]
    is_whole_table: bool = False  # The data has no usable rows but these.
    fitted_queries: int = 0  # With a corpus, so many of the rows to fit on are not its documents.
    validating_documents: RowRun = RowRun()  # Distillation is checked on these, and not trained.


class Split(Protocol):
    """A way to divide the user's rows."""

    first_rows: list[Row]
    """A few rows that are never held out, which show what a row costs."""

    def divide(self, fit: int, usual_held_out: int) -> Division:
        """Return about so many rows for each use, or fewer if the data is too small."""


class RandomSplit:
    """Fits on the first rows of a random order, and holds out the next."""

    def __init__(self, data: FedTable, options: SampleOptions) -> None:
        self._data, self._options = data, options
        self._available, rows = _open_rows(data, options)
        self._has_more = self._available == options.most_rows
        self.first_rows, self._rows = _peek(rows)

    def divide(self, fit: int, usual_held_out: int) -> Division:
        options, available = self._options, self._available
        held_out = options.held_out_rows(usual_held_out)
        if fit + held_out > available:
            # Unless the user said how many, hold out a third, or all that fitting leaves if more.
            # Towards `least_held_out`, hold out up to two thirds.
            least = min(options.least_held_out, 2 * available // 3)
            held_out = options.held_out or max(available // 3, available - fit, least, 1)
            held_out = min(held_out, available - 1)
            fit = min(fit, available - held_out)
        confirming = options.confirming(held_out)
        return Division(
            RowRun(fit, self._rows),
            RowRun(held_out - confirming, self._rows),
            RowRun(confirming, self._rows),
            [TrainingTable(self._data, range(fit, fit + held_out))],
            is_whole_table=fit + held_out == available and not self._has_more,
        )


class SplitByQuery:
    """Holds out whole queries of a reranker, and fits on random rows of the other queries."""

    def __init__(self, data: FedTable, query_column: str, options: SampleOptions) -> None:
        self._data, self._column, self._options = data, query_column, options
        # Queries of one row each are the most that the held-out rows can have.
        limit = 2 * options.held_out_rows(_MOST.held_out)
        self._sizes = data.source.count_by(query_column, data.read_columns, limit, options.seed)
        if len(self._sizes) < 2:
            amount = "only one" if self._sizes else "none"
            raise UserError(
                f"the rows are split by whole queries, and the column {query_column!r} has "
                f"{amount} in rows without nulls. At least one is needed to fit on, and one to "
                "measure on."
            )
        self._check_some_query_has_an_order()
        never_held_out = self._without(self._held_out_queries(_MOST.held_out))
        self.first_rows = list(never_held_out.sample(_FIRST_ROWS, options.seed)[1])
        if not self.first_rows:
            raise UserError("every row of the queries that are not held out is empty.")

    def divide(self, fit: int, usual_held_out: int) -> Division:
        queries = self._held_out_queries(usual_held_out)
        choosing = len(queries) - self._options.confirming(len(queries))
        others = self._without(queries)
        return Division(
            RowRun(*others.sample(fit, self._options.seed)),
            self._rows_of(queries[:choosing]),
            self._rows_of(queries[choosing:]),
            [TrainingTable(others, range(0))],
        )

    def _check_some_query_has_an_order(self) -> None:
        """Refuse data in whose first queries the model could not tell any two rows apart."""
        queries = [query for query, rows in self._sizes.items() if rows > 1]
        if not queries:
            raise one_row_per_query(self._column)
        inputs = list(self._data.feeder.columns.values())
        first_by_query: dict[str, bytes] = {}
        for row in self._rows_of(queries[:_LEAST_QUERIES]).rows:
            digest = row_digest(row, inputs)
            if first_by_query.setdefault(str(row[self._column]), digest) != digest:
                return
        raise equal_rows_in_each_query(inputs)

    def _held_out_queries(self, usual_rows: int) -> list[str]:
        """Return the first queries that have enough rows, and leave some to fit on."""
        options, rows = self._options, np.cumsum(list(self._sizes.values()))

        def queries_with(wanted_rows: int) -> int:
            return int(np.searchsorted(rows, wanted_rows)) + 1

        wanted = options.held_out_rows(usual_rows)
        count = queries_with(wanted)
        if options.held_out:
            if count >= len(rows):
                raise UserError(
                    f"held_out is {wanted}, and whole queries are held out. The data has "
                    f"{len(rows)} queries in {rows[-1]} usable rows, which leaves none to fit on."
                )
        else:
            affordable = queries_with(_MOST_ROWS_FACTOR * wanted)
            count = max(count, min(options.scaled(_LEAST_QUERIES), affordable))
            count = min(count, len(rows) - _fitted_share(len(rows)))
        return list(self._sizes)[:count]

    def _without(self, queries: Sequence[str]) -> FedTable:
        source = self._data.source.restricted(self._column, queries, exclude=True)
        return FedTable(source, self._data.feeder)

    def _rows_of(self, queries: Sequence[str]) -> RowRun:
        if not queries:
            return RowRun()
        # Equal passages each take a place in a query's order, as they do in `compare`.
        source = self._data.source.restricted(self._column, queries).with_copies()
        count = sum(self._sizes[query] for query in queries)
        feeder, seed = self._data.feeder, self._options.seed
        # With the key among the inputs, it is read too, and empty passages stay in.
        columns = [*feeder.columns.values(), self._column]
        return RowRun(*source.sample(columns, feeder.label, count, seed, feeder.pictures))


class CorpusSplit:
    """Fits on documents and on some of the queries, and holds out the other queries."""

    def __init__(self, queries: FedTable, corpus: FedTable, options: SampleOptions) -> None:
        self._queries, self._corpus, self._options = queries, corpus, options
        self._query_count, self._query_rows = _open_rows(queries, options)
        limit = max(options.rows or 0, _MOST.fit) + _MOST_VALIDATING_DOCUMENTS
        self._document_count, documents = corpus.sample(limit, options.seed)
        self._is_large = self._document_count > _MOST.fit
        if not self._document_count:
            raise UserError("the corpus has no documents, other than null or empty ones.")
        self.first_rows, self._documents = _peek(documents)

    def divide(self, fit: int, usual_held_out: int) -> Division:
        options, available = self._options, self._query_count
        wanted = options.scaled(usual_held_out)
        if self._is_large and options.for_max_drop:
            wanted = _LARGE_CORPUS_FACTOR * usual_held_out
        held_out = options.held_out or min(wanted, available - _fitted_share(available))
        queries = min(max(fit // 2, 1), available - held_out)
        validating = 0
        if options.for_distilling:
            validating = min(self._document_count // 10, _MOST_VALIDATING_DOCUMENTS)
        documents = min(max(fit - queries, 1), self._document_count - validating)
        confirming = options.confirming(held_out)
        return Division(
            RowRun(queries + documents, self._mixed(queries, documents)),
            RowRun(held_out - confirming, self._query_rows),
            RowRun(confirming, self._query_rows),
            [
                TrainingTable(self._corpus, range(documents, documents + validating)),
                TrainingTable(self._queries, range(queries, queries + held_out)),
            ],
            fitted_queries=queries,
            validating_documents=RowRun(validating, self._documents),
        )

    def _mixed(self, queries: int, documents: int) -> Iterator[Row]:
        """Spread the queries evenly among the documents, under the corpus's column names."""
        total = queries + documents
        for place in range(total):
            is_query = (place + 1) * queries // total > place * queries // total
            table = self._queries if is_query else self._corpus
            row = next(self._query_rows if is_query else self._documents)
            cells = {
                column: row[table.feeder.columns[name]]
                for name, column in self._corpus.feeder.columns.items()
            }
            yield {**cells, IS_QUERY: is_query}


def _fitted_share(queries: int) -> int:
    return max(int(queries * _FITTED_QUERIES), 1)


def _peek(rows: Iterator[Row]) -> tuple[list[Row], Iterator[Row]]:
    """Return the first few rows, and an iterator that still starts with them."""
    first_rows = list(itertools.islice(rows, _FIRST_ROWS))
    return first_rows, itertools.chain(first_rows, rows)


def _open_rows(data: FedTable, options: SampleOptions) -> tuple[int, Iterator[Row]]:
    """Ask for the most rows that any model could use. Return how many there are, and the rows."""
    available, rows = data.sample(
        options.most_rows, options.seed, label_is_image=options.label_may_be_mask
    )
    if available < 2:
        amount = "one distinct row" if available else "no rows"
        raise UserError(
            f"the data is empty or too small: it has {amount} without nulls. "
            "At least one is needed to fit on, and one to measure on."
        )
    if options.held_out and options.held_out >= available:
        raise UserError(
            f"held_out is {options.held_out} and the data has {available} usable rows, which "
            "leaves none to fit on."
        )
    return available, rows
