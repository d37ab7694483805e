"""The options that make an evaluation a search, for `evaluate`, `compare` and `compress` alike."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ndspark.spark_ext.errors import UserError, unknown

DEFAULT_RANKING_METRIC = "ndcg@10"
# An embedder is searched by the measure that its card's `similarity` stands for.
SEARCH_MEASURES = {None: "cosine", "dot": "dot", "euclidean": "l2"}
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # sentence-transformers tries these names.


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """What is searched: a corpus by an embedder, or each query's own rows by a reranker."""

    corpus: Any = None
    """The documents that each row, which is then a query, is searched for in."""

    corpus_key: str | None = None
    """The corpus's column that names each document. Labels refer to documents by it."""

    corpus_input: str | None = None
    """The corpus's column that is embedded. `corpus_column` chooses it by default."""

    corpus_prefix: str | None = None
    """What is put before each document, as `prefix` is put before each query."""

    query_key: str | None = None
    """The column that is equal in the rows of one query, which the model's score then ranks."""

    def __post_init__(self) -> None:
        for name in ("corpus_key", "corpus_input", "corpus_prefix", "query_key"):
            value = getattr(self, name)
            if not isinstance(value, str | None):
                raise UserError(f"{name} is {value!r:.60}, expected a text.")
            if value is not None and name != "query_key" and self.corpus is None:
                raise UserError(
                    f"{name} describes a corpus, but none was given. "
                    "Give the documents with --corpus or corpus=."
                )
        if self.corpus is not None and self.query_key is not None:
            raise UserError(
                "corpus and query_key were both given. Give a corpus for an embedder to search, "
                "or a query_key for a reranker to order each query's rows."
            )

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "SearchOptions":
        """Pick the options out of a function's or a command's `locals()`."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    @property
    def is_given(self) -> bool:
        """Whether the user has asked for a search."""
        return self.corpus is not None or self.query_key is not None

    def check_columns(
        self, columns: Collection[str], corpus_columns: Collection[str], label: str | None
    ) -> None:
        """Refuse a column that its table lacks, and labels with no key to find documents by."""
        if self.query_key is not None and self.query_key not in columns:
            raise unknown("column", self.query_key, columns)
        for name in (self.corpus_key, self.corpus_input):
            if name is not None and name not in corpus_columns:
                raise unknown("column of the corpus", name, corpus_columns)
        if self.corpus is not None and label is not None and self.corpus_key is None:
            raise UserError(
                f"the labels in {label!r} name documents by a key. Name the corpus's column of "
                f"keys with --corpus-key or corpus_key=. It has: {', '.join(corpus_columns)}."
            )

    def check_ranking_metric(self, name: str) -> None:
        """Refuse a metric such as ndcg@10 if there is nothing to rank."""
        if not self.is_given:
            raise UserError(
                f"{name} judges a search. For an embedder give the documents, with --corpus and "
                "--corpus-key. For a reranker name the column that tells the queries apart, with "
                "--query-key. In Python these are corpus=, corpus_key= and query_key=."
            )

    def prefixes(
        self, prefix: str | None, prompts: Mapping[str, str] | None
    ) -> tuple[str | None, str | None]:
        """Return what to put before a query and before a document. None is the default prompt.

        Where the user gave none, a search in a corpus takes the model's own named `prompts`.
        """
        if self.corpus is None or not prompts:
            return prefix, self.corpus_prefix
        for_documents = next(
            (prompts[name] for name in _DOCUMENT_PROMPTS if prompts.get(name)), None
        )
        return (
            (prompts.get("query") or None) if prefix is None else prefix,
            for_documents if self.corpus_prefix is None else self.corpus_prefix,
        )

    def corpus_column(self, candidates: Sequence[str], query_column: str, model_input: str) -> str:
        """Return the corpus's column to embed, out of the `candidates` that the model could take.

        By default it is the one that is named like the model's input, such as "text" or "image",
        or else like the queries' column, or else the only one besides the key.
        """
        if self.corpus_input is not None:
            return self.corpus_input
        for name in (model_input, query_column):
            if name in candidates:
                return name
        others = [name for name in candidates if name != self.corpus_key]
        if len(others) == 1:
            return others[0]
        raise UserError(
            "cannot tell which column of the corpus to embed. Name it with --corpus-input or "
            f"corpus_input=. Those that may fit are: {', '.join(others) or 'none'}."
        )


def one_row_per_query(query_key: str) -> UserError:
    """Return the error for a `query_key` whose values do not repeat."""
    return UserError(
        f"each value of {query_key!r} is in one row, so there is nothing to rank. Name the column "
        "that is equal in all the rows of a query, or leave query_key out."
    )


def equal_rows_in_each_query(inputs: Iterable[str]) -> UserError:
    """Return the error for a reranker whose input columns hold only the query."""
    return UserError(
        f"the rows of each query are equal in {' and '.join(map(repr, inputs))}, which is all "
        "that the model is given, so there is nothing to rank. Give it the document too. For "
        "a reranker of texts that is --input text=QUERY --input text_pair=DOCUMENT."
    )
