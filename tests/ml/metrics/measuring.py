"""Compute metrics from given outputs and labels, in chunks, with no model run and no Spark."""

import numpy as np
import onnx
from onnx import helper

from ndspark.ml.graph.running import axes
from ndspark.ml.metrics.binding import bind_metric
from ndspark.ml.metrics.local_evaluator import ChunkObservation, drop_between, estimate
from ndspark.ml.metrics.metric import Metric
from ndspark.ml.metrics.model_info import ModelInfo
from ndspark.ml.metrics.predictions import Predictions


def identity_model(outputs, card=None):
    """Return a model that gives each of its inputs back, as `{name: (dtype, shape of a row)}`."""

    def value(name, dtype, shape):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, kind, ["N", *shape])

    graph = helper.make_graph(
        [helper.make_node("Identity", [f"{name}_in"], [name]) for name in outputs],
        "identity",
        [value(f"{name}_in", *kind) for name, kind in outputs.items()],
        [value(name, *kind) for name, kind in outputs.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    if card:
        card.write(model)
    return model


def parsed(text):
    head = '<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]> g '
    return onnx.parser.parse_model(head + text)


def _dtype_and_row_shape(rows):
    """Rows that come as a list may differ in length, so their first axis is declared free."""
    cell = np.asarray(rows[0])
    shape = cell.shape if isinstance(rows, np.ndarray) else ["K", *cell.shape[1:]]
    return cell.dtype, shape


def _by_name(outputs):
    return outputs if isinstance(outputs, dict) else {"y": outputs}


def bound(name, outputs, card=None, stored=None, **settings):
    """Bind a metric to a model that has such outputs. `stored` names the table's class numbers."""
    model = identity_model({key: _dtype_and_row_shape(rows) for key, rows in outputs.items()}, card)
    model_info = ModelInfo(model, axes.analyse(model))
    return bind_metric(Metric(name, **settings), model_info, label_names=stored)


def observed(metric, outputs, labels, pieces=1, **fields):
    """Observe the rows in so many chunks. `fields` are further fields of the predictions."""
    chunks = []
    for rows in np.array_split(np.arange(len(labels)), pieces):
        part = slice(rows[0], rows[-1] + 1)
        chunk_outputs = {name: cells[part] for name, cells in outputs.items()}
        chunk_fields = {name: cells[part] for name, cells in fields.items()}
        predictions = Predictions(len(rows), chunk_outputs, labels[part], **chunk_fields)
        chunks.append(ChunkObservation(len(rows), metric.observe(predictions)))
    return chunks


def results(name, outputs, labels, pieces=3, facts=None, **settings):
    """Return the entries that `evaluate` would give for one metric."""
    outputs = _by_name(outputs)
    metric = bound(name, outputs, **settings)
    chunks = observed(metric, outputs, labels, min(pieces, len(labels)), **facts or {})
    overall, _ = estimate(metric, chunks)
    return metric.report_entries(name, overall.value, overall.totals, overall.reading)


def measured(name, *arguments, **settings):
    """Return one metric's value."""
    return results(name, *arguments, **settings)[name]


def drop(name, baseline, candidate, labels):
    """Return the drop between two models' outputs, with its interval."""
    baseline, candidate = _by_name(baseline), _by_name(candidate)
    metric = bound(name, baseline)
    return drop_between(
        metric, observed(metric, baseline, labels), observed(metric, candidate, labels)
    )
