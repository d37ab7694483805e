"""Part of the `sample` stage: settle how finished models are judged, and on which rows."""

from collections.abc import Sequence

from ndspark.compress.cascade import suitability
from ndspark.compress.data.sampling import SampledRows
from ndspark.compress.evaluate.check import QualityCheck
from ndspark.compress.evaluate.evaluation_set import EvaluationSet
from ndspark.compress.evaluate.judged_output import JudgedOutput
from ndspark.compress.evaluate.searches.corpus import CorpusSearch
from ndspark.compress.evaluate.searches.embedding import embed_with_queries
from ndspark.compress.evaluate.searches.held_out import OwnRowsSearch
from ndspark.compress.evaluate.searches.table import TableSearch
from ndspark.compress.execution.runner import TaskRunner
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.network import Tensors
from ndspark.compress.options import CompressionOptions
from ndspark.compress.stages import outputs
from ndspark.compress.stages.connect import InputData
from ndspark.compress.stages.corpus import search_corpus
from ndspark.compress.stages.load import SourceModel
from ndspark.spark_ext.errors import UserError


def evaluation_set(
    loaded: SourceModel,
    data: InputData,
    rows: SampledRows,
    answers: Sequence[Tensors],
    judged: JudgedOutput | None,
    options: CompressionOptions,
    runner: TaskRunner,
) -> EvaluationSet:
    """`answers` are the reference's outputs for the first batches."""
    label_names = None
    if options.label and options.judges_row_by_row:
        label_names = data.rows.source.class_names(options.label)
    evaluator, gives_rmse = outputs.choose_evaluator(
        loaded, rows, answers, judged, options, label_names
    )
    row_agreement = None if evaluator else outputs.row_agreement(rows, judged, options)
    search = None if row_agreement else outputs.choose_search(rows, answers, judged, options)
    measures = outputs.choose_measures(loaded, rows, answers, judged)
    random_outputs = {measure.output for measure in measures if measure.noise}
    stable_outputs = outputs.stable_outputs(loaded.network)
    reference = runner.broadcast(loaded.reference.model)
    check = QualityCheck(
        reference,
        judged,
        evaluator,
        gives_rmse,
        [port for port in stable_outputs if port.name not in random_outputs],
        outputs.spill_prefix(loaded.network, rows),
        measures,
        row_agreement,
        search,
        suitability.class_scores(judged, measures) if options.cascade else (),
    )
    if options.max_drop and not check.measures_a_drop:
        raise UserError(
            "max_drop counts points of accuracy or of agreement, and no output is known to give "
            "one class, score or embedding for each row. If one gives a class, give class numbers "
            "as label, and for a reranker give query_key. Or name another metric, with its label, "
            "or use keep. For a language model, first run `ndspark export MODEL --task language`, "
            "and for an embedder the same with `--task embed`."
        )
    wide_search: CorpusSearch | TableSearch | None = None
    if data.corpus is not None:
        macs = Costs.from_shapes(loaded.network, rows.probed_shapes[0]).total_macs
        wide_search = search_corpus(data.corpus, rows, check, macs, options, runner)
    elif options.max_drop and evaluator is None and isinstance(search, OwnRowsSearch):
        chunks = rows.held_out.chunks + rows.confirming.chunks + rows.fit.chunks
        vectors = embed_with_queries(reference, search, chunks, runner)
        wide_search = TableSearch(search, chunks, vectors, rows.is_whole_table)
    return EvaluationSet(
        check,
        rows.held_out,
        rows.confirming,
        rows.row_counts.chunk,
        wide_search,
        rows.fitted_queries,
        rows.training,
    )
