"""Part of the `sample` stage: search the corpus with the reference, which is done only once."""

import functools

from ndspark.compress.data.documents import Documents, affordable_documents
from ndspark.compress.data.rows import Cells, Chunk
from ndspark.compress.data.sampling import SampledRows
from ndspark.compress.data.sources import FedTable
from ndspark.compress.evaluate.check import QualityCheck
from ndspark.compress.evaluate.searches import pooling
from ndspark.compress.evaluate.searches.corpus import CorpusSearch, relevance_in_pool
from ndspark.compress.evaluate.searches.embedding import embed
from ndspark.compress.evaluate.searches.held_out import OwnRowsSearch
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.options import CompressionOptions
from ndspark.ml.metrics.search.in_memory import Embedded
from ndspark.ml.metrics.search.judgements import read_judgements
from ndspark.spark_ext.errors import UserError

_LEAST_TEXTS_IN_CHUNK = 128  # Each chunk is a broadcast, and a corpus may need thousands.


def search_corpus(
    corpus: FedTable,
    rows: SampledRows,
    check: QualityCheck,
    macs: int,
    options: CompressionOptions,
    runner: TaskRunner,
) -> CorpusSearch:
    """Return the reference's results for the held-out queries. `macs` are those of a document."""
    assert isinstance(check.search, OwnRowsSearch) and check.reference is not None
    output, task, measure = check.search.output, check.search.task, check.search.measure
    metric = options.relevance_metric
    judgements = [read_judgements(label) for label in rows.query_labels]
    if metric is not None and not any(judgements):
        raise UserError(metric.undefined)
    judged_keys = sorted({key for of_query in judgements for key in of_query})
    documents = Documents(
        corpus, options.corpus_key, judged_keys, affordable_documents(macs), options.seed
    )

    feeder, batch_size = runner.broadcast(corpus.feeder), rows.fit.chunks[0].batch_size
    chunk_rows = rows.row_counts.chunk
    if corpus.feeder.routing.text:
        chunk_rows = max(chunk_rows, _LEAST_TEXTS_IN_CHUNK)

    def make_chunk(cells: Cells) -> Chunk:
        return Chunk(runner.broadcast(cells), feeder, batch_size)

    embed_chunks = functools.partial(embed, check.reference, output, runner=runner)
    vectors = embed_chunks(rows.held_out.chunks + rows.confirming.chunks)
    embedder = pooling.DocumentEmbedder(make_chunk, chunk_rows, embed_chunks, runner)
    depth = pooling.pool_depth(metric.k if metric else 0)
    pool = pooling.choose_pool(documents, vectors, depth, measure, embedder)
    values = None
    if metric is not None:
        of_reference = Embedded(vectors, pool.vectors)
        values = relevance_in_pool(metric, of_reference, pool, judgements, measure)
    return CorpusSearch(output, task, measure, metric, judgements, values, pool)
