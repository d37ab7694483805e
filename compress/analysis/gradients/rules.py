"""The gradient rule of each ONNX operator. To support another operator, add it to a table here."""

import numpy as np

from ndspark.compress.analysis.gradients import layer_rules
from ndspark.compress.analysis.gradients.step import BackwardStep, GradientRule

# Each output value depends on one input value. That includes batch norm, in inference.
_ELEMENTWISE = {
    *("Abs", "Celu", "Clip", "Cos", "Elu", "Erf", "Exp", "FastGelu", "Gelu", "HardSigmoid"),
    *("HardSwish", "LeakyRelu", "Mish", "Neg", "PRelu", "QuickGelu", "Selu", "Sigmoid", "Sin"),
    *("Softplus", "Softsign", "Swish", "Tanh", "BatchNormalization"),
}
# Each output value is a copy of some input value. A Resize is treated as nearest-neighbour.
_COPYING = {"Slice", "Gather", "Pad", "Expand", "Tile", "DepthToSpace", "SpaceToDepth", "Resize"}
# The values and their order stay as they are.
_RESHAPING = ("Identity", "Dropout", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
# These normalise without subtracting the mean.
_RMS_NORMS = ("RMSNormalization", "SimplifiedLayerNormalization")

_DIFFERENCE_STEP = np.float32(0.01)
_TINY = 1e-20  # It keeps a divisor from being zero.


def _elementwise(step: BackwardStep, _index: int) -> np.ndarray:
    """Take the derivative as a central difference, so that one rule serves every activation."""
    above = step.rerun(step.input + _DIFFERENCE_STEP)
    below = step.rerun(step.input - _DIFFERENCE_STEP)
    return step.gradient * (above - below) / (2 * _DIFFERENCE_STEP)


def _copying(step: BackwardStep, _index: int) -> np.ndarray:
    """Run the node on its input's indices, which shows where each output value came from.

    The indices start at 1, so that padding with zeros comes from no input.
    """
    shape, size = step.input.shape, step.input.size
    origins = step.rerun(np.arange(1, size + 1, dtype=np.float32).reshape(shape))
    indices = np.clip(origins.ravel(), 0, size).astype(np.int64)
    sums = np.bincount(indices, weights=step.gradient.ravel(), minlength=size + 1)
    return sums[1:].reshape(shape).astype(np.float32)


def _reduction(step: BackwardStep, _index: int) -> np.ndarray:
    source, operator = step.input, step.node.op_type
    axes = _reduced_axes(step)
    shape = [1 if axis in axes else size for axis, size in enumerate(source.shape)]
    gradient, output = step.gradient.reshape(shape), step.output.reshape(shape)
    if operator in ("ReduceMax", "GlobalMaxPool"):
        return gradient * (source == output)
    if operator == "ReduceL2":
        return gradient * source / (output + _TINY)
    if operator in ("ReduceMean", "GlobalAveragePool"):
        gradient = gradient * (output.size / source.size)
    return np.broadcast_to(gradient, source.shape)


def _reduced_axes(step: BackwardStep) -> list[int]:
    rank = step.input.ndim
    if step.node.op_type.startswith("Global"):
        return list(range(2, rank))
    # Later opsets give the axes as an input, and earlier ones as an attribute.
    axes = step.inputs[1].tolist() if len(step.inputs) > 1 else step.attributes.get("axes")
    if not axes:
        return list(range(rank))
    return [axis % rank for axis in axes]


def _softmax(step: BackwardStep, _index: int) -> np.ndarray:
    gradient, output = step.gradient, step.output
    axes: tuple[int, ...]
    if step.opset >= 13:
        axes = (step.attributes.get("axis", -1) % output.ndim,)
    else:  # The softmax was then over all the axes from `axis` on.
        axes = tuple(range(step.attributes.get("axis", 1) % output.ndim, output.ndim))
    if step.node.op_type == "LogSoftmax":
        return gradient - np.exp(output) * gradient.sum(axis=axes, keepdims=True)
    return output * (gradient - (gradient * output).sum(axis=axes, keepdims=True))


def _normalisation(step: BackwardStep, _index: int) -> np.ndarray:
    source, scale = step.inputs[:2]
    if step.node.op_type == "InstanceNormalization":
        first_axis = 2
        scale = scale.reshape(-1, *[1] * (source.ndim - 2))
    else:
        first_axis = step.attributes.get("axis", -1) % source.ndim

    def mean(array: np.ndarray) -> np.ndarray:
        return array.mean(axis=tuple(range(first_axis, source.ndim)), keepdims=True)

    gradient = step.gradient * scale
    if step.node.op_type not in _RMS_NORMS:
        source = source - mean(source)
        gradient = gradient - mean(gradient)
    variance = mean(source * source) + step.attributes.get("epsilon", 1e-5)
    return (gradient - source * mean(gradient * source) / variance) / np.sqrt(variance)


def _power(step: BackwardStep, _index: int) -> np.ndarray:
    base, exponent = step.inputs
    return step.gradient * exponent * base ** (exponent - 1).astype(np.float32)


def _transpose(step: BackwardStep, _index: int) -> np.ndarray:
    if "perm" in step.attributes:
        return step.gradient.transpose(np.argsort(step.attributes["perm"]))
    return step.gradient.transpose()


def _split(step: BackwardStep, _index: int) -> np.ndarray:
    return np.concatenate(step.output_gradients, step.attributes.get("axis", 0))


def _concat(step: BackwardStep, index: int) -> np.ndarray:
    axis = step.attributes["axis"]
    ends = np.cumsum([part.shape[axis] for part in step.inputs])
    return np.split(step.gradient, ends, axis)[index]


def _divide(step: BackwardStep, index: int) -> np.ndarray:
    divisor = step.inputs[1]
    if index == 0:
        return step.gradient / divisor
    return -step.gradient * step.output / divisor


def _where(step: BackwardStep, index: int) -> np.ndarray:
    condition = step.inputs[0]
    is_chosen = condition if index == 1 else ~condition
    return step.gradient * is_chosen


# These rules give the gradient of the first input only.
FIRST_INPUT_RULES: dict[str, GradientRule] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_COPYING, _copying),
    **dict.fromkeys(_RESHAPING, lambda step, _: step.gradient.reshape(step.input.shape)),
    **dict.fromkeys(("MaxPool", "AveragePool"), layer_rules.pooling),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _reduction),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"), _reduction),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization", *_RMS_NORMS), _normalisation),
    "Conv": layer_rules.convolution,
    "Transpose": _transpose,
    "Relu": lambda step, _: step.gradient * (step.output > 0),
    "Sqrt": lambda step, _: step.gradient / (2 * step.output + _TINY),
    "Log": lambda step, _: step.gradient / step.input,
    "Reciprocal": lambda step, _: -step.gradient * step.output**2,
    "Pow": _power,
    "Split": _split,
}

# These give the gradient of any input.
ANY_INPUT_RULES: dict[str, GradientRule] = {
    **dict.fromkeys(("Add", "Sum"), lambda step, _: step.gradient),
    **dict.fromkeys(
        ("Max", "Min"), lambda step, index: step.gradient * (step.inputs[index] == step.output)
    ),
    "Sub": lambda step, index: step.gradient if index == 0 else -step.gradient,
    "Mul": lambda step, index: step.gradient * step.inputs[1 - index],
    "Div": _divide,
    "Where": _where,
    "MatMul": layer_rules.matmul,
    "Gemm": layer_rules.gemm,
    "Concat": _concat,
    "Attention": layer_rules.attention,
}

RULES = FIRST_INPUT_RULES | ANY_INPUT_RULES
