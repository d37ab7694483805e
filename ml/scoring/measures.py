"""Decide what each metric asked for means for this model: which output, and which loss graph."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from ml import losses, metrics
from ml.graph import binding
from ml.graph.binding import Inputs, Port
from ml.graph.describe import gives_probabilities
from ml.scoring.scorer import Model
from spark_ext.errors import UserError, unknown

Metric = str | os.PathLike[str] | onnx.ModelProto | Callable[..., Any]
Metrics = Iterable[Metric] | Mapping[str, Metric] | Metric
COUNTS = ("rows", "skipped")


@dataclass
class Measures:
    """The metrics by their names in the result, sorted by how each is computed."""

    names: list[str] = field(default_factory=list)
    classification: dict[str, str] = field(default_factory=dict)
    averaged: dict[str, str] = field(default_factory=dict)  # outputs of the model itself
    losses: dict[str, Any] = field(default_factory=dict)
    scored: str | None = None  # the output that is compared with the labels

    @property
    def outputs(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.scored, *self.averaged.values()])))


def _name(metric: Metric) -> str:
    if isinstance(metric, str | os.PathLike):
        return os.fspath(metric)
    return getattr(metric, "__name__", "loss") if callable(metric) else "loss"


def _is_graph(loss: Metric) -> bool:
    return not callable(loss) and (not isinstance(loss, str) or loss.endswith(".onnx"))


def measures_for(model: Model, asked: Metrics, output: str | None) -> Measures:
    if isinstance(asked, str) or not isinstance(asked, Iterable):
        asked = [asked]
    items = asked.items() if isinstance(asked, Mapping) else [(_name(m), m) for m in asked]
    found = Measures()
    for name, metric in items:
        if name in (*found.names, *COUNTS):
            raise UserError(f"two results would be named {name!r}. Pass {{name: metric}}.")
        found.names.append(name)
        if not isinstance(metric, str) or _is_graph(metric):
            found.losses[name] = metric
        elif metrics.is_classification(metric):
            found.classification[name] = metric
        elif metric in model.outputs:
            found.averaged[name] = metric
        elif metric.replace("-", "_") in losses.NAMES:
            found.losses[name] = metric
        else:
            raise unknown("metric", metric, [*metrics.NAMES, *losses.NAMES, *model.outputs])
    if not found.names:
        raise UserError(f"no metric was given. There are: {', '.join(metrics.NAMES)} and losses.")
    if found.classification or found.losses:
        found.scored = output or _only_output(model, found)
    elif output is not None:
        raise UserError(f"no metric compares the output {output!r} with the labels.")
    for name in found.outputs:
        if model.output(name).port.dtype is None:
            raise UserError(f"the output {name!r} is not a tensor, so it cannot be scored.")
    return found


def _only_output(model: Model, found: Measures) -> str:
    tensors = [name for name, output in model.outputs.items() if output.port.dtype is not None]
    choices = [name for name in tensors if name not in ("loss", *found.averaged.values())]
    if len(choices) != 1:
        listed = ", ".join(f"{name} ({output.port})" for name, output in model.outputs.items())
        raise UserError(
            f"cannot tell which output to compare with the labels. The model gives: {listed}. "
            "Name one with --output or output=. To average a loss, name its output as the metric."
        )
    return choices[0]


def bind_with_label(
    model: Model, columns: list[str], inputs: Inputs, label: str, found: Measures
) -> dict[str, str]:
    """Bind the inputs. If a loss is attached to the model, one of them takes the label."""
    if label not in columns:
        raise unknown("column", label, columns)
    given = inputs if isinstance(inputs, Mapping) else {}
    free = [port.name for port in model.inputs[1:] if port.name not in given]
    takers = [name for name in free if name in (label, "label")]
    if found.averaged and not takers:
        takers = [name for name in free if name not in columns][-1:]
    ports = [port for port in model.inputs if port.name not in takers]
    offered = columns if inputs else [column for column in columns if column != label]
    return binding.bind(ports, offered, inputs) | dict.fromkeys(takers, label)


def loss_model(loss: Any, scored: Model, name: str, label: np.ndarray) -> Model:
    """Return an output's loss as a model of two inputs. `label` is one row's, as an example."""
    output = scored.output(name)
    if _is_graph(loss):
        model = Model(loss)
    else:
        function = losses.named(loss)
        shape = output.port.shape or (None,) * (output.rank or 0)
        port = Port(output.port.name, output.port.dtype, ("N", *shape[output.has_rows :]))
        options: dict[str, Any] = {}
        if "reduction" in function.signature.parameters:
            options["reduction"] = "none"
        if function in losses.OF_LOGITS:
            options["logits"] = not gives_probabilities(scored.outline.graph, name)
        if function is losses.cross_entropy:
            number = np.zeros(1) if label.dtype.kind == "f" else np.int64  # MLlib's are doubles
            options["label"] = label[None] if label.size > 1 else number
        elif not any(function is losses.named(own) for own in losses.NAMES):
            options["label"] = _example(label, port)
        model = Model(losses.graph_for(function, port, **options))
    if len(model.inputs) != 2 or len(model.outputs) != 1:
        raise UserError(
            f"the loss {_name(loss)} takes {', '.join(port.name for port in model.inputs)} and "
            f"gives {', '.join(model.outputs)}, expected a prediction and a label, and one result."
        )
    return model


def _example(label: np.ndarray, prediction: Port) -> np.ndarray:
    """Shape a lone label like a lone prediction: (N,) against (N, 1) would broadcast to (N, N)."""
    lone = label.size == 1 and (prediction.shape or ())[1:] == (1,)
    wide = np.int64 if label.dtype.kind in "iub" else np.float64
    real = label.dtype.kind == "f" and np.dtype(prediction.dtype).kind == "f"
    return np.zeros((1, 1) if lone else (1, *label.shape), prediction.dtype if real else wide)
