"""Say what was searched, for the HTML page and the terminal alike."""

from ndspark.ml import wording
from ndspark.ml.evaluation.formatting import describe_counts
from ndspark.ml.evaluation.partial_result import DOCUMENT_COUNTS
from ndspark.ml.evaluation.results import EvaluationResults
from ndspark.ml.evaluation.roles import BASELINE
from ndspark.ml.metrics.search.query_mean import SearchAgreement


def measured_sources(results: EvaluationResults) -> dict[str, str]:
    """Return the corpus or the query key, if there is one, and the counts, under their titles."""
    search, counts = results.search, results.counts()
    if search is None or (search.corpus is None and search.query_key is None):
        return {"Measured": describe_counts(counts)}
    corpus = search.corpus and f"{search.corpus}, column {search.corpus_input}"
    named = wording.search_sources(corpus, search.corpus_prefix, search.query_key)
    if corpus is None:
        unit = f"rows of {counts['queries']:,} queries"
        return named | {"Measured": describe_counts(counts, unit)}
    of_corpus = results.document_counts()
    documents = {name: of_corpus.get(key, 0) for name, key in DOCUMENT_COUNTS.items()}
    named["Measured"] = describe_counts(counts, "queries")
    return named | {"Searched": describe_counts(documents, "documents")}


def describe_agreement_search(results: EvaluationResults) -> list[str]:
    """Say which search an embedder's agreement judges, and whether that was a sample."""
    search = results.search
    if search is None or search.searched is None:
        return []
    name = next(
        name
        for name in results.metric_names
        if isinstance(results.metrics[name][BASELINE], SearchAgreement)
    )
    queries = f"{results.draws(name):,} queries"
    if search.corpus is not None:
        what = f"{queries} find among {search.searched:,} distinct documents"
    else:
        what = f"{queries}, each made from a row, find among {search.searched:,} distinct rows"
    sentences = [f"{name} is how well the candidate keeps the top ten that {what}."]
    if search.sampled:
        sentences.append("They are a sample, chosen by a hash of each row's input.")
    return sentences
