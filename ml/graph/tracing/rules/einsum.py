"""The rule for `np.einsum`, which breaks it into diagonals, sums and matrix products.

ONNX has an Einsum operator, but onnxruntime's kernel rounds integers, and kills the process on an
empty batch.

`expected` is NumPy's own result on the example values: `rules/__init__.py` has a rule's contract.
"""

import string
from typing import Any, NamedTuple

import numpy as np

from ndspark.ml.graph.tracing.refusals import refuse
from ndspark.ml.graph.tracing.registry import rule
from ndspark.ml.graph.tracing.rules.operands import as_tensor
from ndspark.ml.graph.tracing.value import multiply_sizes


class _EinsumTerm(NamedTuple):
    """A traced tensor, and the subscript letter of each of its axes."""

    letters: str
    tensor: Any

    def transposed_to(self, letters: list[str]) -> Any:
        return self.tensor.transpose([self.letters.index(letter) for letter in letters])


@rule(np.einsum, returns_view=True)
def _einsum(expected: Any, subscripts: Any, /, *operands: Any, optimize: Any = False) -> Any:
    """Multiply from left to right. `optimize` is ignored, as it changes only NumPy's speed."""
    if type(subscripts) is not str:
        raise refuse("np.einsum with lists of axes", "Pass the subscripts as one string.")
    dtype = np.float32 if expected.dtype == np.float16 else expected.dtype
    tensors = [as_tensor(operand).astype(dtype) for operand in operands]
    inputs, output = _parse_subscripts(subscripts, [tensor.ndim for tensor in tensors])

    product = _simplify(_EinsumTerm(inputs[0], tensors[0]), needed="".join(inputs[1:]) + output)
    for i in range(1, len(inputs)):
        needed_later = "".join(inputs[i + 1 :]) + output
        factor = _simplify(_EinsumTerm(inputs[i], tensors[i]), product.letters + needed_later)
        product = _contract(product, factor, needed_later)
    return product.transposed_to(list(output))


def _parse_subscripts(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    """Return the letters of each operand and of the output, with unused letters for any `...`."""
    inputs_text, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        # The implicit output has the letters that appear once, in alphabetical order.
        letters = [letter for letter in inputs_text if letter.isalpha()]
        output = "..." + "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
    terms = inputs_text.split(",")
    ellipsis_ranks = [
        rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)
    ]
    unused = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    ellipsis = unused[: max(ellipsis_ranks)]
    # The axes of `...` broadcast from the right, so a shorter one takes the last letters.
    inputs = [
        term.replace("...", ellipsis[len(ellipsis) - rank :])
        for term, rank in zip(terms, ellipsis_ranks, strict=True)
    ]
    return inputs, output.replace("...", ellipsis)


def _simplify(term: _EinsumTerm, needed: str) -> _EinsumTerm:
    """Take the diagonal of each repeated letter, and sum over the letters that are not needed."""
    letters, tensor = term
    repeated = sorted({letter for letter in letters if letters.count(letter) > 1})
    for letter in repeated:
        axes = [i for i, other in enumerate(letters) if other == letter]
        diagonal = np.arange(tensor.shape[axes[0]], like=tensor)
        tensor = np.moveaxis(tensor, axes, list(range(len(axes))))
        tensor = tensor[(diagonal,) * len(axes)]
        letters = letter + letters.replace(letter, "")
    summed_axes = tuple(i for i, letter in enumerate(letters) if letter not in needed)
    if summed_axes:
        tensor = tensor.sum(summed_axes, tensor.dtype)
    return _EinsumTerm("".join(letter for letter in letters if letter in needed), tensor)


def _contract(left: _EinsumTerm, right: _EinsumTerm, needed: str) -> _EinsumTerm:
    """Multiply two terms as one batched matrix product.

    A letter that both have is a batch axis if it is still `needed`, and is otherwise summed over.
    Those that only `left` has become the rows, and those that only `right` has the columns.
    """
    shared = [letter for letter in left.letters if letter in right.letters]
    batch = [letter for letter in shared if letter in needed]
    summed = [letter for letter in shared if letter not in needed]
    rows = [letter for letter in left.letters if letter not in shared]
    columns = [letter for letter in right.letters if letter not in shared]
    a = left.transposed_to(batch + rows + summed)
    b = right.transposed_to(batch + columns + summed)

    batch_rank = len(batch)
    row_sizes = a.shape[batch_rank : batch_rank + len(rows)]
    column_sizes = b.shape[batch_rank : batch_rank + len(columns)]
    size_pairs = zip(a.shape[a.ndim - len(summed) :], b.shape[b.ndim - len(summed) :], strict=True)
    summed_sizes = [_size_after_broadcast(size_a, size_b) for size_a, size_b in size_pairs]

    product = (
        _as_matrices(a, batch_rank, summed_sizes) @ _as_matrices(b, batch_rank, summed_sizes).mT
    )
    shape = (*product.shape[:batch_rank], *row_sizes, *column_sizes)
    return _EinsumTerm("".join(batch + rows + columns), product.reshape(shape))


def _size_after_broadcast(size_a: Any, size_b: Any) -> Any:
    """Return the size of a summed axis. Unlike in a matrix product, one side may have size 1."""
    if size_a is size_b:
        return size_a
    # A NumPy 1 keeps this out of Python's arithmetic on sizes, so the result is a NumPy bool.
    return np.where(as_tensor(size_a) == np.int64(1), size_b, size_a)


def _as_matrices(tensor: Any, batch_rank: int, summed_sizes: list[Any]) -> Any:
    """Reshape (batch..., kept..., summed...) to (batch..., all the kept, all the summed)."""
    first_summed = tensor.ndim - len(summed_sizes)
    tensor = np.broadcast_to(tensor, (*tensor.shape[:first_summed], *summed_sizes))
    kept_size = multiply_sizes(tensor.shape[batch_rank:first_summed])
    return tensor.reshape(*tensor.shape[:batch_rank], kept_size, multiply_sizes(summed_sizes))
