"""Operators that compute each value on its own: arithmetic, logic, activations and casts."""

import functools
from collections.abc import Callable

import onnx
import torch
from torch import Tensor
from torch.nn import functional as F

from ndspark.compress.recover.distill.operators.common import Attributes, Operator

# These operators have no attributes, and a torch function does exactly the same.
_TORCH_FUNCTIONS = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "Greater": torch.greater,
    "GreaterOrEqual": torch.ge,
    "HardSwish": F.hardswish,
    "IsNaN": torch.isnan,
    "Less": torch.less,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "Mish": F.mish,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Round": torch.round,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Where": torch.where,
}


def _ignoring_attributes(function: Callable[..., Tensor]) -> Operator:
    return lambda _, *inputs: function(*inputs)


def _div(_: Attributes, a: Tensor, b: Tensor) -> Tensor:
    """Divide. ONNX rounds a quotient of integers toward zero."""
    return a.div(b, rounding_mode=None if a.is_floating_point() else "trunc")


def _pow(_: Attributes, base: Tensor, exponent: Tensor) -> Tensor:
    """Raise to a power. torch is faster if a fixed scalar exponent is a Python number."""
    if exponent.ndim == 0 and not exponent.requires_grad:
        return base.pow(exponent.item())
    return base.pow(exponent)


def _clip(
    attributes: Attributes, x: Tensor, low: Tensor | None = None, high: Tensor | None = None
) -> Tensor:
    """Clamp to the bounds, which are attributes before opset 11 and inputs from then on."""
    low = attributes.get("min", low)
    high = attributes.get("max", high)
    if low is None and high is None:
        return x
    return x.clamp(low, high)


def _cast(attributes: Attributes, x: Tensor) -> Tensor:
    """Change the type. Training stays in float32, so that stands in for every type of float."""
    type_name = onnx.TensorProto.DataType.Name(attributes["to"]).lower()
    if "float" in type_name or type_name == "double":
        return x.float()
    return x.to(getattr(torch, type_name))


def _selu(attributes: Attributes, x: Tensor) -> Tensor:
    return attributes.get("gamma", 1.050701) * F.elu(x, attributes.get("alpha", 1.6732632))


def _hard_sigmoid(attributes: Attributes, x: Tensor) -> Tensor:
    return (attributes.get("alpha", 0.2) * x + attributes.get("beta", 0.5)).clamp(0, 1)


# The default of each attribute is the one in ONNX's specification.
OPERATORS: dict[str, Operator] = {
    **{name: _ignoring_attributes(function) for name, function in _TORCH_FUNCTIONS.items()},
    "Cast": _cast,
    "CastLike": lambda _, x, other: x.to(other.dtype),
    "Clip": _clip,
    "Div": _div,
    "Dropout": lambda _, x, *settings: x,  # The student is trained as it runs at inference.
    "Elu": lambda attributes, x: F.elu(x, attributes.get("alpha", 1.0)),
    "Gelu": lambda attributes, x: F.gelu(x, approximate=attributes.get("approximate", "none")),
    "HardSigmoid": _hard_sigmoid,
    "Identity": lambda _, x: x,
    "LeakyRelu": lambda attributes, x: F.leaky_relu(x, attributes.get("alpha", 0.01)),
    "Max": lambda _, *inputs: functools.reduce(torch.maximum, inputs),
    "Mean": lambda _, *inputs: functools.reduce(torch.add, inputs) / len(inputs),
    "Min": lambda _, *inputs: functools.reduce(torch.minimum, inputs),
    "Mod": lambda attributes, a, b: a.fmod(b) if attributes.get("fmod") else a.remainder(b),
    "Pow": _pow,
    "PRelu": lambda _, x, slope: torch.where(x < 0, x * slope, x),
    "Selu": _selu,
    "Sum": lambda _, *inputs: functools.reduce(torch.add, inputs),
    "Swish": lambda attributes, x: x * torch.sigmoid(attributes.get("alpha", 1.0) * x),
}
