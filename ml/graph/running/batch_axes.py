"""Find the axis of each input that counts rows. It is the first, unless the model shows otherwise.

A sequence-first model, such as torch's LSTM by default, takes [steps, batch, features]. The names
of its axes may say so. If they do not, a trial of the graph shows along which axis rows stay apart.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx
from onnx import helper

from ndspark.ml.graph.model.binding import Dim, Port, model_inputs
from ndspark.ml.graph.running.trial.values import FREE_BATCH_SIZE, RowAxis, TrialValue
from ndspark.ml.graph.running.trial.walk import GraphTrial, run_trial

CACHE_NAME = re.compile("past|present|cache", re.IGNORECASE)

# These are for the free axes that do not count rows. The first suits most models of pictures, and
# the second a model of texts that has few positions.
_TRIAL_AXIS_SIZES = (224, 12)
_MAX_TRIALS = 16

_BATCH_NAME = re.compile("batch", re.IGNORECASE)
_SHORT_BATCH_NAME = re.compile("n|b|bs|bsz|rows", re.IGNORECASE)  # These may mean other things.
_STEPS_NAME = re.compile("t|l|s|.*(seq|time|step|len|frame).*", re.IGNORECASE)


@dataclass(frozen=True)
class BatchLayout:
    """The batch axis of each input, and the trial of a batch that is fed along those."""

    axes: Mapping[str, int]
    trial: GraphTrial
    free_size: int  # What the trial took for the size of the other free axes.

    doubt: str | None = None
    """If the batch axis cannot be told, this says so, and `axes` are the first ones."""


def batch_first(port: Port, axis: int) -> Port:
    """Return a port as it would be with its batch axis moved to the front."""
    if not axis or port.shape is None or axis >= len(port.shape):
        return port
    return replace(port, shape=(port.shape[axis], *port.shape[:axis], *port.shape[axis + 1 :]))


def main_input(ports: Sequence[Port]) -> Port:
    """Return the input that the batch's size is read from: the first with two axes, or with one."""
    return max(ports, key=lambda port: min(len(port.shape or ()), 2))


def find_layout(model: onnx.ModelProto) -> BatchLayout:
    """Find the layout of a model, which has sorted nodes and no functions."""
    ports = model_inputs(model)
    main = main_input(ports)
    layout = try_axes(model, _axes_by_name(ports))
    trial = layout.trial
    if trial.keeps_rows_apart or trial.batch_size == 1:
        return layout

    first_dim = _dim(main, 0)
    is_named = _BATCH_NAME.search(str(_dim(main, layout.axes[main.name])))
    counts_steps = (main.shape or ())[:2] == ("N", "B")  # N before B is a sequence's length.
    is_settled = bool(is_named or (_is(_SHORT_BATCH_NAME, first_dim) and not counts_steps))
    for axes in itertools.islice(_other_axes(ports, layout.axes), _MAX_TRIALS):
        dim = _dim(main, axes[main.name])
        moves_main = axes[main.name] != layout.axes[main.name]
        is_likely = _is(_SHORT_BATCH_NAME, dim) and not is_named
        if moves_main and not is_likely and (is_settled or _is(_STEPS_NAME, dim)):
            continue
        if not trial.takes_rows_for_steps and (isinstance(dim, int) or not moves_main):
            continue
        other = try_axes(model, axes)
        if trial.takes_rows_for_steps:
            if not other.trial.takes_rows_for_steps and _has_rows(other.trial):
                return other
        elif other.trial.keeps_rows_apart and not is_settled:
            if is_likely or isinstance(first_dim, int) or _is(_STEPS_NAME, first_dim):
                return other
            return replace(layout, doubt=_doubt(main))
    is_fed_in_steps = trial.takes_rows_for_steps and len(main.shape or ()) > 2 and not is_settled
    return replace(layout, doubt=_doubt(main)) if is_fed_in_steps else layout


def _doubt(port: Port) -> str:
    return (
        f"cannot tell which axis of the model's input {port.name!r} ({port}) counts rows, since "
        "the model computes across the first. Export it with that axis named 'batch', or give "
        "each cell the input's whole shape, with 1 for that axis."
    )


def _has_rows(trial: GraphTrial) -> bool:
    return trial.batch_size == 1 or any(output.rows for output in trial.outputs.values())


def _dim(port: Port, axis: int) -> Dim:
    return port.shape[axis] if port.shape else None


def _is(name: re.Pattern[str], dim: Dim) -> bool:
    return isinstance(dim, str) and bool(name.fullmatch(dim))


def _axes_by_name(ports: Sequence[Port]) -> dict[str, int]:
    """Return the axis of each input that is named as the batch, or as the main input's batch is."""

    def named_axis(port: Port) -> int:
        dims = [str(dim) for dim in port.shape or ()]
        if dims and _is(_STEPS_NAME, dims[0]) and len(dims) > 2 and _is(_SHORT_BATCH_NAME, dims[1]):
            return 1
        return next((axis for axis, dim in enumerate(dims) if _BATCH_NAME.search(dim)), 0)

    main = main_input(ports)
    name = _dim(main, named_axis(main))
    return {
        port.name: port.shape.index(name)
        if isinstance(name, str) and port.shape and name in port.shape
        else named_axis(port)
        for port in ports
    }


def _other_axes(ports: Sequence[Port], tried: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Yield the other choices of an axis for each input, in which all those have one size."""
    main = main_input(ports)
    for main_axis, dim in enumerate(main.shape or ()):
        choices = []
        for port in ports:
            dims = port.shape or ()
            alike = [axis for axis, other in enumerate(dims) if other == dim]
            if not isinstance(dim, int) and not (dim and alike):
                alike = [axis for axis, other in enumerate(dims) if not isinstance(other, int)]
            choices.append([main_axis] if port is main else alike or [0])
        for axes in itertools.product(*choices):
            chosen = {port.name: axis for port, axis in zip(ports, axes, strict=True)}
            if chosen != tried:
                yield chosen


def try_axes(model: onnx.ModelProto, axes: Mapping[str, int]) -> BatchLayout:
    """Run a trial with the rows on these axes, at the first size that the graph can take."""
    ports = model_inputs(model)
    main = main_input(ports)
    batch_size = batch_first(main, axes[main.name]).fixed_batch or FREE_BATCH_SIZE
    takes_tokens = main.dtype is not None and main.dtype.kind == "i"
    layouts = []
    for size in _TRIAL_AXIS_SIZES:
        inputs = {}
        for port in ports:
            is_cache = takes_tokens and len(port.shape or ()) == 4 and CACHE_NAME.search(port.name)
            inputs[port.name] = _trial_input(
                port, axes[port.name], batch_size, 0 if is_cache else size
            )
        layouts.append(BatchLayout(axes, run_trial(model, inputs, batch_size), size))
        has_free_axes = any(value.dims.count(size) for value in inputs.values())
        outputs = layouts[-1].trial.outputs.values()
        if not has_free_axes or all(output.shape is not None for output in outputs):
            return layouts[-1]
    return layouts[0]


def _trial_input(port: Port, batch_axis: int, batch_size: int, free_size: int) -> TrialValue:
    if port.dtype is None or not port.shape:
        value = TrialValue(mixed_by=f"input {port.name!r}")
        if port.dtype is not None:
            value.type = helper.make_tensor_type_proto(_element_type(port), port.shape)
            value.shape = None if port.shape is None else ()
        return value
    # transformers may declare a fixed axis as a named one, whose name is its size.
    sizes = [
        int(str(dim)) if str(dim).isdecimal() and len(str(dim)) < 20 else free_size
        for dim in port.shape
    ]
    if not isinstance(port.shape[batch_axis], int):
        sizes[batch_axis] = batch_size
    value = TrialValue.of_tensor(_element_type(port), tuple(sizes))
    value.rows = RowAxis(batch_axis)
    return value


def _element_type(port: Port) -> int:
    assert port.dtype is not None
    return helper.np_dtype_to_tensor_dtype(port.dtype)
