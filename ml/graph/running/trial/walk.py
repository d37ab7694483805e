"""Go through a graph's nodes in a trial, and into the subgraphs of If, Loop and Scan."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace

import onnx

from ndspark.ml.graph.running.trial import following, nonstandard, shapes
from ndspark.ml.graph.running.trial.values import RowAxis, Step, TrialValue

Scope = MutableMapping[str, TrialValue]


@dataclass
class GraphTrial:
    """What a trial found."""

    opsets: dict[str, int]
    batch_size: int
    outputs: dict[str, TrialValue]

    takes_rows_for_steps: bool = False
    """Whether a recurrent layer or attention read the rows as the steps of one sequence."""

    @property
    def keeps_rows_apart(self) -> bool:
        return not any(output.mixed_by for output in self.outputs.values())


def run_trial(
    model: onnx.ModelProto, inputs: Mapping[str, TrialValue], batch_size: int
) -> GraphTrial:
    """Follow the rows of `inputs` through a model, which has sorted nodes and no functions."""
    opsets = {one.domain.removesuffix("ai.onnx"): one.version for one in model.opset_import}
    trial = GraphTrial(opsets, batch_size, {})
    results = _walk(trial, model.graph, dict(inputs))
    for output, value in zip(model.graph.output, results, strict=True):
        is_sequence = value.type is not None and value.type.HasField("sequence_type")
        if value.numbers or value.counts_rows or is_sequence:
            value = replace(value, mixed_by=value.mixed_by or f"output {output.name!r}")
        trial.outputs[output.name] = value
    return trial


def _walk(trial: GraphTrial, graph: onnx.GraphProto, scope: Scope) -> list[TrialValue]:
    """Return a graph's outputs. `scope` has its inputs, and gains its other values."""
    for tensor in graph.initializer:
        scope[tensor.name] = shapes.stored_value(tensor)
    for sparse in graph.sparse_initializer:
        scope[sparse.values.name] = TrialValue.of_tensor(sparse.values.data_type, (*sparse.dims,))
    for node in graph.node:
        inputs = [scope.get(name) or TrialValue() for name in node.input]
        step = Step(node, trial.opsets, trial.batch_size, inputs)
        try:
            _take_step(trial, step, scope)
        except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError):
            # The node is malformed, which onnxruntime reports when it loads the model.
            step.outputs = _unknown_outputs(step)
        scope.update(pair for pair in zip(node.output, step.outputs, strict=False) if pair[0])
    return [scope.get(output.name) or TrialValue() for output in graph.output]


def _take_step(trial: GraphTrial, step: Step, scope: Scope) -> None:
    if step.operator == "If":
        step.outputs = _through_branches(trial, step, scope)
    elif step.operator in ("Loop", "Scan"):
        step.outputs = _through_loop(trial, step, scope)
    elif any(attribute.HasField("g") for attribute in step.node.attribute):
        step.outputs = _unknown_outputs(step)
    else:
        step.outputs = nonstandard.infer_outputs(step)
        following.follow_rows(step)
        trial.takes_rows_for_steps |= following.takes_rows_for_steps(step)


def _unknown_outputs(step: Step) -> list[TrialValue]:
    return [TrialValue(mixed_by=following.describe(step)) for _ in step.node.output]


def _steered_by_batch(step: Step, values: Sequence[TrialValue]) -> str | None:
    """If rows have a say in these values, which steer a node for all of them, name the cause."""
    for value in values:
        if value.mixed_by or value.rows or value.counts_rows:
            return value.mixed_by or following.describe(step)
    return None


def _through_branches(trial: GraphTrial, step: Step, scope: Scope) -> list[TrialValue]:
    """Both branches must keep the rows apart, since other sizes may take the other one."""
    condition = step.inputs[0]
    branches = [
        _walk(trial, step.attribute(name), ChainMap({}, scope))
        for name in ("then_branch", "else_branch")
    ]
    if condition.content is not None and not condition.content.item():
        branches.reverse()
    steered_by = _steered_by_batch(step, [condition])
    outputs = []
    for taken, other in zip(*branches, strict=True):
        output = replace(taken, mixed_by=steered_by or taken.mixed_by or other.mixed_by)
        if condition.content is None or steered_by:
            output.content = output.content_alone = None
            output.counts_rows |= other.counts_rows
            if taken.shape != other.shape:
                output.type = output.shape = None
            if (taken.rows, taken.numbers) != (other.rows, other.numbers) or output.shape is None:
                output.rows = None
                output.mixed_by = output.mixed_by or following.describe(step)
        outputs.append(output)
    return outputs


def _through_loop(trial: GraphTrial, step: Step, scope: Scope) -> list[TrialValue]:
    """One pass stands for all, if it leaves each state with the shape and the rows that it had."""
    body = step.attribute("body")
    if step.operator == "Loop":
        steering, states = step.inputs[:2], step.inputs[2:]
        kinds = (onnx.TensorProto.INT64, onnx.TensorProto.BOOL)
        before, after = [TrialValue.of_tensor(kind, ()) for kind in kinds], []
        passes = None  # The condition may end it early.
    else:
        count = step.attribute("num_scan_inputs")
        steering, states, scanned = [], step.inputs[:-count], step.inputs[-count:]
        axes = step.attribute("scan_input_axes", [0] * count)
        before, after = [], [_one_slice(step, *pair) for pair in zip(scanned, axes, strict=True)]
        passes = scanned[0].dims[axes[0]]
    states = [replace(state, content=None, content_alone=None) for state in states]
    names = [value.name for value in body.input]
    inputs = dict(zip(names, [*before, *states, *after], strict=True))
    results = _walk(trial, body, ChainMap(inputs, scope))
    if step.operator == "Loop":
        steering.append(results.pop(0))

    causes = [_steered_by_batch(step, steering), *(value.mixed_by for value in (*states, *results))]
    for old, new in zip(states, results, strict=False):
        if (old.shape, old.rows, old.numbers) != (new.shape, new.rows, new.numbers):
            return _unknown_outputs(step)
    if any(value.counts_rows or value.numbers for value in results):
        return _unknown_outputs(step)
    slices = results[len(states) :]
    axes = step.attribute("scan_output_axes", [0] * len(slices))
    stacked = [_stacked(value, axis, passes) for value, axis in zip(slices, axes, strict=True)]
    mixed_by = next(filter(None, causes), None)
    return [replace(value, mixed_by=mixed_by) for value in (*states, *stacked)]


def _one_slice(step: Step, value: TrialValue, axis: int) -> TrialValue:
    axis %= value.rank
    part = TrialValue.of_tensor(value.element_type, value.dims[:axis] + value.dims[axis + 1 :])
    part.mixed_by, part.counts_rows, part.numbers = value.mixed_by, value.counts_rows, value.numbers
    if value.rows and value.rows.axis == axis:
        part.mixed_by = part.mixed_by or following.describe(step)
    elif value.rows:
        part.rows = RowAxis(value.rows.axis - (value.rows.axis > axis), value.rows.outer)
    return part


def _stacked(part: TrialValue, axis: int, count: int | None) -> TrialValue:
    axis %= part.rank + 1
    shape = None if part.shape is None else (*part.shape[:axis], count, *part.shape[axis:])
    value = TrialValue.of_tensor(part.element_type, shape)
    if part.rows:
        value.rows = RowAxis(part.rows.axis + (part.rows.axis >= axis), part.rows.outer)
    return value
