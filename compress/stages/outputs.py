"""Part of the `sample` stage: from the first rows, decide how models are scored and judged."""

import math
import uuid
from collections.abc import Mapping, Sequence

from onnx import TensorProto

from ndspark.compress.analysis.score import ScoredTensor, choose_scored_tensors, selected_by_value
from ndspark.compress.data.sampling import SampledRows
from ndspark.compress.evaluate.judged_output import (
    JudgedOutput,
    as_embedding,
    choose_judged_output,
    sample_clues,
)
from ndspark.compress.evaluate.measures.base import Measure
from ndspark.compress.evaluate.measures.choosing import MeasureChooser, with_noise
from ndspark.compress.evaluate.output_losses import as_arrays
from ndspark.compress.evaluate.reference import run_batches
from ndspark.compress.evaluate.searches.held_out import OwnRowsSearch, RankedRows, SampleSearch
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.options import CompressionOptions
from ndspark.compress.stages.load import SourceModel
from ndspark.compress.stages.working_model import draws_random_numbers
from ndspark.ml.evaluation.search_options import SEARCH_MEASURES
from ndspark.ml.feeding.pairs import SCORE
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.graph.model.weights import Weights
from ndspark.ml.graph.running import axes, runtime
from ndspark.ml.metrics.bound_metric import BoundMetric
from ndspark.ml.metrics.kinds.entity_agreement import EntityAgreement
from ndspark.ml.metrics.kinds.value_agreement import ValueAgreement
from ndspark.ml.metrics.local_evaluator import LocalEvaluator
from ndspark.ml.metrics.model_info import ModelInfo
from ndspark.ml.metrics.search.judgements import read_grades
from ndspark.spark_ext.errors import UserError, unknown

_MOST_SPILLED_VALUES = 2**18  # If a row's outputs are larger, they are computed for each trial.
_KEEPING_MEANING = {
    *("Cast", "QuantizeLinear", "Clip", "Identity", "Slice"),
    *("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "DepthToSpace"),
}
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


def run_reference(loaded: SourceModel, rows: SampledRows) -> list[Tensors]:
    """Return the outputs of the user's model for each of the first batches."""
    session = runtime.low_memory_session(loaded.reference.model.model, threads=1)
    return list(run_batches(session, loaded.network.main_outputs, rows.first_batches))


def interpret(
    loaded: SourceModel, rows: SampledRows, answers: Sequence[Tensors], options: CompressionOptions
) -> tuple[list[ScoredTensor], JudgedOutput | None]:
    """Return the tensors that plans are scored on, and the output that results are judged by.

    Without a card, the two depend on each other. The graph shows which outputs are made from
    logits, which helps to infer the task. The task and the labels may then change the score.
    """
    network, feeder, batch = loaded.network, rows.feeder, rows.first_batches[0]
    scored_tensors = choose_scored_tensors(
        network, loaded.layers, batch, feeder.task, options.score
    )
    model = _model_info(loaded)
    clues = sample_clues(
        model, rows.first_batches, answers, _made_from_logits(network, scored_tensors)
    )
    if options.chosen_output is not None:
        names = [one.name for one, _ in clues]
        if options.chosen_output not in names:
            raise unknown("output", options.chosen_output, names)
        clues = [clues[names.index(options.chosen_output)]]
    card_task = feeder.task if feeder.has_task else None
    labels = rows.first_rows[feeder.label] if feeder.label and options.judges_row_by_row else None
    judged = choose_judged_output(
        model, clues, card_task, labels, has_metric=options.metric is not None
    )
    if options.corpus is not None:
        judged = as_embedding(judged, clues, card_task)
    if judged is not None and judged.agrees_by_search:
        scored_tensors = choose_scored_tensors(
            network, loaded.layers, batch, judged.task, options.score, embedding=judged.name
        )
    if judged is None or feeder.has_task or not judged.has_agreement:
        return scored_tensors, judged
    labels_show_logits = judged.from_labels and judged.holds_scores and len(scored_tensors) == 1
    scored_tensors = choose_scored_tensors(
        network, loaded.layers, batch, judged.task, options.score, all_logits=labels_show_logits
    )
    return scored_tensors, judged


def _model_info(loaded: SourceModel) -> ModelInfo:
    outline = Weights().outline(loaded.reference.model.model)
    return ModelInfo(outline, axes.analyse(outline))


def choose_measures(
    loaded: SourceModel, rows: SampledRows, answers: Sequence[Tensors], judged: JudgedOutput | None
) -> list[Measure]:
    """Return what estimates the loss of each output without labels."""
    network, batches = loaded.network, rows.first_batches
    pairs = list(zip(map(as_arrays, answers), batches, strict=True))
    measures = MeasureChooser(
        _model_info(loaded),
        pairs,
        judged,
        task_is_known=rows.feeder.has_task or bool(judged and judged.from_labels),
        selected=selected_by_value(network, network.activations),
        rounded=_cast_from_floats(network),
        probed_shapes=rows.probed_shapes,
    ).measures()
    if not draws_random_numbers(network):
        return measures
    # A new session may repeat its random numbers, so this one runs the batches twice.
    session = runtime.low_memory_session(loaded.reference.model.model, threads=1)
    twice = list(run_batches(session, network.main_outputs, [*batches, *batches]))
    return with_noise(measures, pairs, list(map(as_arrays, twice[len(batches) :])))


def _cast_from_floats(network: Network) -> set[str]:
    """Return the integer outputs that are floats, rounded and perhaps rearranged."""
    ports = map(Port.of, network.interface.output)
    integers = [port.name for port in ports if port.dtype is not None and port.dtype.kind in "iu"]
    types = network.infer_types() if integers else {}
    rounded = set()
    for output in integers:
        source = output
        while (node := network.producers.get(source)) and node.op_type in _KEEPING_MEANING:
            source = node.input[0]
        if source in types and types[source].elem_type in _FLOAT_TYPES:
            rounded.add(output)
    return rounded


def _made_from_logits(network: Network, scored_tensors: Sequence[ScoredTensor]) -> set[str]:
    """Return the tensors that have a score for each class. Those that were sorted no longer do."""
    from_logits = network.downstream(
        term.tensor for term in scored_tensors if term.axis is not None
    )
    top_k = (node for node in network.nodes if node.op_type == "TopK")
    return from_logits - network.downstream(name for node in top_k for name in node.output)


def choose_evaluator(
    loaded: SourceModel,
    rows: SampledRows,
    answers: Sequence[Tensors],
    judged: JudgedOutput | None,
    options: CompressionOptions,
    label_names: Mapping[int, str] | None,
) -> tuple[LocalEvaluator | None, bool]:
    """Return what measures the user's metric or the task's, and whether it stands for the RMSE.

    Labels that are values, with no card and no metric, give the report an RMS error and no drop.
    """
    feeder, metric = rows.feeder, options.metric
    if not options.judges_row_by_row:
        return None, False
    if metric is None and not feeder.label and feeder.task.needs_labels:
        return None, False
    task = output = None
    gives_rmse = False
    if metric is None and judged is not None and judged.from_labels:
        task = judged.task
        if not task.finds_boxes:
            output, gives_rmse = judged.name, not task.answers_each_row
    labels = rows.first_rows.get(feeder.label or "")
    evaluator = LocalEvaluator(
        loaded.reference.model.model,
        "squared" if gives_rmse else metric,
        output=output,
        label_names=label_names,
        label_example=None if labels is None else labels[0],
        task=task,
    )
    # Let it refuse the labels now, not later.
    evaluator.check([evaluator.observe(feeder, rows.first_batches, answers, labels)])
    return evaluator, gives_rmse


def choose_search(
    rows: SampledRows,
    answers: Sequence[Tensors],
    judged: JudgedOutput | None,
    options: CompressionOptions,
) -> SampleSearch | None:
    """Return how a sample's rows are ranked or searched among themselves, if they are."""
    if options.query_key is not None:
        if judged is None:
            raise UserError("query_key ranks rows by a score, and no output has one for each row.")
        ranked = RankedRows(judged.name, judged.task, options.query_key, options.relevance_metric)
        ranked.scores(rows.feeder, rows.first_batches, answers)  # It refuses what is no reranker.
        if ranked.metric is not None and options.label:
            read_grades(rows.first_rows[options.label])  # This refuses what is no grade.
        return ranked
    if judged is None or not judged.agrees_by_search:
        return None
    similarity = rows.feeder.card.similarity if rows.feeder.card else None
    if similarity in SEARCH_MEASURES:
        return OwnRowsSearch(judged.name, judged.task, SEARCH_MEASURES[similarity])
    if options.corpus is not None or (options.max_drop and options.label is None):
        raise UserError(
            f"the model compares its vectors by {similarity!r}, and a search needs cosine, dot or "
            "euclidean. Export it with one of those as its similarity_fn_name."
        )
    return None


def row_agreement(
    rows: SampledRows, judged: JudgedOutput | None, options: CompressionOptions
) -> BoundMetric | None:
    """Return what `compare` holds two taggers to, or two embedders that score pairs of texts."""
    feeder = rows.feeder
    if judged is None or options.query_key is not None:
        return None
    if feeder.task.compares_text_pairs and len(feeder.routing.text_inputs) == 2:
        return ValueAgreement(SCORE, SCORE)
    has_tags = feeder.classes and judged.task.default_metric(feeder.classes) == "entity_f1"
    if feeder.classes and has_tags and options.max_drop:
        return EntityAgreement(judged.name, judged.name, feeder.classes)
    return None


def stable_outputs(network: Network) -> list[Port]:
    """Return the float outputs whose entries mean the same in any two models."""
    selected = selected_by_value(network, network.activations)
    return [
        port
        for port in map(Port.of, network.interface.output)
        if port.name in network.main_outputs
        and port.name not in selected
        and port.dtype is not None
        and port.dtype.kind == "f"
    ]


def spill_prefix(network: Network, rows: SampledRows) -> str | None:
    """Return a name under which executors keep the reference's outputs, unless those are large."""
    shapes = rows.probed_shapes[0]
    values = sum(math.prod(shapes.get(name, ())) for name in network.main_outputs)
    return uuid.uuid4().hex if values <= _MOST_SPILLED_VALUES else None
