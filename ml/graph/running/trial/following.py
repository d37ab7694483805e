"""Follow the rows through one node, whose results have their shapes already."""

import math

from ndspark.ml.graph.running.trial import row_numbers
from ndspark.ml.graph.running.trial.rules import RECURRENT, RULES
from ndspark.ml.graph.running.trial.values import RESHAPES, RowAxis, RowNumbers, Step, TrialValue

_REPEATS = ("ConstantOfShape", "Expand", "Tile")
# These inputs give a result its size, so they may hold the size of the batch.
_SIZE_SLOTS = {"ConstantOfShape": 0, "Expand": 1, "Range": 1, "Reshape": 1, "Resize": 3, "Tile": 1}
_POOLED_POSITIONS = RowNumbers(stride=0)  # MaxPool's indices count through the whole batch.


def follow_rows(step: Step) -> None:
    """Note in each result of a node where it has the rows, and whether they may be mixed."""
    first = step.outputs[0]
    if first.content is not None:
        return  # No row's data reaches it.
    data = step.inputs[:1] if step.operator == "CastLike" else step.inputs
    mixed_by = next((value.mixed_by for value in data if value.mixed_by), None)
    if step.operator in ("Shape", "Size"):
        first.mixed_by = mixed_by
        return

    slots = [slot for slot, value in enumerate(data) if value.rows]
    counts_rows = any(value.counts_rows for value in data)
    rows = None
    if slots:
        found = set(_result_axes(step, slots))
        rows = found.pop() if len(found) == 1 else None
        first.numbers = row_numbers.numbers_in_result(step)
    elif counts_rows:
        rows = _axis_made_for_rows(step)
        first.numbers = RowNumbers() if rows and step.operator == "Range" else None
    if step.operator == "MaxPool" and len(step.outputs) > 1:
        step.outputs[1].numbers = _POOLED_POSITIONS

    is_apart = _place_rows(step, rows) if rows else not (slots or counts_rows)
    shares_scale = bool(slots) and "DynamicQuantize" in step.operator
    if not is_apart or shares_scale or _depends_on_batch(step, rows):
        mixed_by = mixed_by or describe(step)
    for output in step.outputs:
        output.mixed_by = mixed_by


def describe(step: Step) -> str:
    """Name a node for a message."""
    name = step.node.name or next(filter(None, step.node.output), "")
    return f"{step.node.op_type} node {name!r}"


def takes_rows_for_steps(step: Step) -> bool:
    """Say whether a recurrent layer or attention finds the rows where it expects something else."""
    slots = [slot for slot, value in enumerate(step.inputs) if value.rows]
    if step.operator in (*RECURRENT, "Attention"):
        return None in _result_axes(step, slots)
    if step.operator == "MatMul" and len(slots) == 2:
        left, right = _result_axes(step, slots)
        return bool(left and right and left.axis != right.axis)
    return False


def _result_axes(step: Step, slots: list[int]) -> list[RowAxis | None]:
    """Return where the rows of each of these inputs come out. None says that they do not."""
    rule = RULES.get(step.operator)
    named = [value for name, value in zip(step.node.output, step.outputs, strict=True) if name]
    is_known = named and named[0].shape is not None
    axes: list[RowAxis | None] = []
    for slot in slots:
        rows = step.inputs[slot].rows
        assert rows is not None
        if is_known and step.operator in RESHAPES and slot == 0:
            axes.append(_reshaped(step, rows))
        elif rule and (is_known or step.operator in RECURRENT):
            axis = rule(step, slot, rows.axis)
            axes.append(None if axis is None else rows._replace(axis=axis))
        else:
            axes.append(None)
    return axes


def _reshaped(step: Step, rows: RowAxis) -> RowAxis | None:
    """Find the axis that goes through the rows as often as they are gone through in memory."""
    passes = rows.outer * math.prod(dim or 0 for dim in step.inputs[0].dims[: rows.axis])
    before = 1
    for axis, size in enumerate(step.outputs[0].dims):
        if not size or not passes or passes % before:
            return None
        outer = passes // before
        if size % (outer * step.batch_size) == 0:
            return RowAxis(axis, outer)
        before *= size
    return None


def _batch_sized_axes(step: Step, value: TrialValue) -> list[int]:
    return [axis for axis, size in enumerate(value.dims) if size and size % step.batch_size == 0]


def _axis_made_for_rows(step: Step) -> RowAxis | None:
    """Return the axis on which a constant is repeated for each row, or the rows are numbered."""
    axes = _batch_sized_axes(step, step.outputs[0])
    if step.operator == "Range":
        contents = [value.content is not None and value.content.item() for value in step.inputs]
        return RowAxis(0) if contents == [0, step.batch_size, 1] and axes else None
    return RowAxis(axes[0]) if step.operator in _REPEATS and len(axes) == 1 else None


def _place_rows(step: Step, rows: RowAxis) -> bool:
    """Give each result its axis of rows, and say whether their sizes bear that out."""
    is_apart = True
    for index, (name, output) in enumerate(zip(step.node.output, step.outputs, strict=True)):
        if not name or (index and step.operator == "DynamicQuantizeLinear"):
            continue
        is_last_state = index and step.operator in RECURRENT
        axis = max(rows.axis - 1, 0) if is_last_state else rows.axis
        if not 0 <= axis < output.rank:
            is_apart = False
            continue
        output.rows = rows._replace(axis=axis)
        if (output.dims[axis] or 0) % (rows.outer * step.batch_size):
            is_apart = False
        if not step.is_batch_fixed and set(_batch_sized_axes(step, output)) - {axis}:
            is_apart = False
    return is_apart


def _depends_on_batch(step: Step, rows: RowAxis | None) -> bool:
    """Say whether a node computes with the size of the batch, or with the rows' places in it."""
    for slot, value in enumerate(step.inputs):
        if step.operator == "CastLike" and slot:
            continue
        if value.counts_rows and slot != _SIZE_SLOTS.get(step.operator):
            # `x[:N]` takes all the rows, and so does no harm.
            axes = step.integers("axes", 3, ()) if step.operator == "Slice" and slot == 2 else None
            if not rows or axes != [rows.axis]:
                return True
        if value.numbers and not step.outputs[0].numbers:
            is_unpooling = step.operator == "MaxUnpool" and value.numbers == _POOLED_POSITIONS
            if slot != 1 or not (is_unpooling or row_numbers.axis_of_own_rows(step) is not None):
                return True
    return False
