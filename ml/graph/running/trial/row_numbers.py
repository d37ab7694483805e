"""Follow indices that are made from each row's number, as in `x[arange(N), position]`.

Exporters write such indexing as a GatherND with tuples that start with the row's number, or as a
Gather from the flattened tensor. Each row then reads only itself. Any other use of a row's number
makes its result depend on its place in the batch.
"""

from ndspark.ml.graph.running.trial.values import RESHAPES, RowAxis, RowNumbers, Step

_COPIES = ("Cast", "Expand", "Identity", "Transpose", *RESHAPES)


def numbers_in_result(step: Step) -> RowNumbers | None:
    """Return the row numbers that a node passes on, if it does."""
    numbered = [slot for slot, value in enumerate(step.inputs) if value.numbers]
    if len(numbered) != 1:
        return None
    (slot,) = numbered
    source = step.inputs[slot]
    numbers = source.numbers
    assert numbers is not None
    if numbers.in_tuples:
        return numbers if step.operator in ("Cast", "Identity") else None
    if step.operator in _COPIES and slot == 0:
        return numbers
    if step.operator == "Add" and numbers.stride > 1:
        return numbers
    if step.operator == "Mul":
        factor = step.inputs[1 - slot].content
        if factor is not None and factor.size == 1 and factor.dtype.kind == "i":
            return RowNumbers(numbers.stride * factor.item())
    if step.operator == "Concat" and slot == 0 and numbers.stride == 1:
        is_last_axis = step.attribute("axis") in (-1, source.rank - 1)
        return RowNumbers(in_tuples=True) if is_last_axis else None
    return None


def axis_of_own_rows(step: Step) -> int | None:
    """If each row indexes only itself at this node, return the indices' axis of rows."""
    data, indices = step.input(0), step.input(1)
    axis = step.attribute("axis", 0) % max(data.rank, 1)
    if step.operator not in ("Gather", "GatherND", "ScatterND") or data.rows != RowAxis(axis):
        return None
    if step.attribute("batch_dims"):
        return None
    stride = (data.dims[axis] or 0) // step.batch_size
    is_flat = step.operator == "Gather"
    if indices.rows and indices.numbers:
        is_tuple = indices.numbers.in_tuples or indices.dims[-1] == 1
        fits = not indices.numbers.in_tuples if is_flat else is_tuple
        return indices.rows.axis if fits and indices.numbers.stride == stride else None
    if step.is_batch_fixed and indices.dims[:1] == (step.batch_size,):
        # The exporter has computed the numbers already. If they were other rows', that would show
        # in every batch, where the check on real rows finds it.
        indexes_within_rows = stride > 1 if is_flat else (indices.dims[-1] or 0) > 1
        return 0 if indexes_within_rows else None
    return None
