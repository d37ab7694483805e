"""Decide, from a few rows, what is scored while planning and what a result is judged by."""

import functools
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ndspark.compress.analysis.score import ScoredTensor, choose_terms, selected
from ndspark.compress.data.sampling import SampledRows
from ndspark.compress.evaluate.head import Head, find_head, with_rows
from ndspark.compress.evaluate.quality import Exam
from ndspark.compress.execution.runner import Broadcast
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.graph.partial import PartialSession
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.metrics.judge import Judge
from ndspark.spark_ext.errors import UserError

_TAPED_VALUES = 2**18  # of one row's outputs. Larger answers are computed again for each model


def choose_score(
    network: Network, layers: Sequence[Layer], drawn: SampledRows, score: str, metric: Any
) -> tuple[list[ScoredTensor], Head | None]:
    """With no task and no metric to go by, the labels show which output answers them."""
    batch, feeder = drawn.batches[0], drawn.feeder
    choose = functools.partial(choose_terms, network, layers, batch.feeds, batch.mask)
    terms, labels = choose(score), None
    if feeder.label and not feeder.has_task and metric is None:
        column = [np.asarray(cell) for cell in drawn.first[feeder.label]]
        if len({cell.shape for cell in column}) > 1:
            raise UserError(f"the labels in {feeder.label!r} differ in shape, expected one a row.")
        labels = np.stack(column)
    head = find_head(network, terms, drawn.batches, labels)
    if labels is not None and not head:
        raise UserError("no output of the model has a row for each label. Leave out label.")
    if labels is not None and head and head.task == "scores" and score == "auto" and not terms[1:]:
        terms = choose("kl")
    return terms, head


def set_exam(
    network: Network,
    original: Broadcast[Network],
    drawn: SampledRows,
    head: Head | None,
    metric: Any,
    label_names: Mapping[int, str] | None,
) -> Exam:
    """The judge is tried on the first rows, so that its refusals come before the long work."""
    feeder, judge, drops = drawn.feeder, None, True
    labels = drawn.first.get(feeder.label or "")
    if metric is not None or feeder.label or not feeder.task.needs_labels:
        output = head.output if head and metric is None and not feeder.has_task else None
        if output and head:
            drops = head.task != "values"
            metric = "accuracy" if drops else "squared"
        example = None if labels is None else labels[0]
        outline = network.outline()[0]
        judge = Judge(
            outline, metric, output=output, label_names=label_names, label_example=example
        )
        run = PartialSession(network, judge.outputs)
        results = [{n: with_rows(a, b) for n, a in run(b.feeds).items()} for b in drawn.batches]
        judge.observe(feeder, drawn.batches, results, labels)
    unsteady = selected(network, network.activations)
    ports = [port for port in map(Port.of, network.interface.output) if port.name not in unsteady]
    ports = [port for port in ports if port.name in network.main_outputs]
    steady = [port for port in ports if port.dtype is not None and port.dtype.kind == "f"]
    size = sum(int(np.prod(drawn.probes[0].get(name, ()))) for name in network.main_outputs)
    return Exam(
        original, head, judge, steady, uuid.uuid4().hex if size <= _TAPED_VALUES else None, drops
    )
