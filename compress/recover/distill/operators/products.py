"""Products of matrices and tensors."""

import torch
from torch import Tensor

from ndspark.compress.recover.distill.operators.common import Attributes, Operator


def _gemm(attributes: Attributes, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    """Return `alpha * a @ b + beta * c`, where `a` and `b` may first be transposed."""
    if attributes.get("transA"):
        a = a.T
    if attributes.get("transB"):
        b = b.T
    alpha = attributes.get("alpha", 1.0)
    if c is None:
        return alpha * (a @ b)
    return torch.addmm(c, a, b, alpha=alpha, beta=attributes.get("beta", 1.0))


OPERATORS: dict[str, Operator] = {
    "Einsum": lambda attributes, *inputs: torch.einsum(attributes["equation"], *inputs),
    "Gemm": _gemm,
    "MatMul": lambda _, a, b: torch.matmul(a, b),
}
