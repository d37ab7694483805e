"""The gradient rules of convolution, pooling, matrix products and attention."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import scipy.special

from ndspark.compress.analysis.gradients.step import BackwardStep
from ndspark.compress.graph.patches import SlidingWindow

_MASKED = -1e30  # It stands in for minus infinity, which would give NaN in a fully masked row.


def convolution(step: BackwardStep, _index: int) -> np.ndarray:
    """Each tap of the kernel is a matrix product, and sends its gradient to the inputs it saw."""
    weight = step.inputs[1]
    groups = step.attributes.get("group", 1)
    outputs, inputs = len(weight) // groups, weight.shape[1]  # in one group
    window = SlidingWindow.from_node(step.node, weight.shape[2:], step.input.shape[2:])
    # (groups * outputs, inputs, *kernel) -> (taps, groups, outputs, inputs)
    taps = np.moveaxis(weight.reshape(groups, outputs, inputs, -1), -1, 0)
    gradient = np.ascontiguousarray(np.moveaxis(step.gradient, 1, -1))
    if outputs == inputs == 1:  # A depthwise convolution only scales each channel.
        return _sum_over_taps(step, window, (gradient * tap.ravel() for tap in taps))
    by_group = gradient.reshape(-1, groups, outputs).swapaxes(0, 1)  # (groups, positions, outputs)

    def through(tap: np.ndarray) -> np.ndarray:
        by_position = (by_group @ np.ascontiguousarray(tap)).swapaxes(0, 1)
        return by_position.reshape(*gradient.shape[:-1], -1)

    return _sum_over_taps(step, window, map(through, taps))


def pooling(step: BackwardStep, _index: int) -> np.ndarray:
    """An average shares the gradient among its taps, and a maximum gives it to the largest."""
    source = np.moveaxis(step.input, 1, -1)
    output = np.moveaxis(step.output, 1, -1)
    gradient = np.moveaxis(step.gradient, 1, -1)
    kernel = step.attributes["kernel_shape"]
    window = SlidingWindow.from_node(step.node, kernel, step.input.shape[2:])
    window = replace(window, output_sizes=output.shape[1:-1])  # `ceil_mode` may have changed them.
    taps = window.tap_slices()
    if step.node.op_type == "AveragePool":
        return _sum_over_taps(step, window, [gradient / len(taps)] * len(taps))
    padded = np.pad(source, [(0, 0), *window.pads, (0, 0)], constant_values=-np.inf)
    return _sum_over_taps(step, window, (gradient * (padded[:, *tap] == output) for tap in taps))


def _sum_over_taps(
    step: BackwardStep, window: SlidingWindow, tap_gradients: Iterable[np.ndarray]
) -> np.ndarray:
    """Add each tap's gradient, which has its channels last, at the positions that the tap saw."""
    rows, channels, *sizes = step.input.shape
    padded_sizes, unpadded = [], []
    for size, (before, after) in zip(sizes, window.pads, strict=True):
        padded_sizes.append(before + size + after)
        unpadded.append(slice(before, before + size))
    total = np.zeros((rows, *padded_sizes, channels), np.float32)
    for tap, gradient in zip(window.tap_slices(), tap_gradients, strict=True):
        total[:, *tap] += gradient
    return np.ascontiguousarray(np.moveaxis(total[:, *unpadded], -1, 1))


def matmul(step: BackwardStep, index: int) -> np.ndarray:
    # MatMul takes a vector on the left as one row, and on the right as one column.
    left, right = np.atleast_2d(step.inputs[0]), step.inputs[1]
    if right.ndim == 1:
        right = right.reshape(-1, 1)
    batch_shape = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    gradient = step.gradient.reshape(*batch_shape, left.shape[-2], right.shape[-1])
    if index == 1:
        return left.mT @ gradient
    if right.ndim == 2:  # One large product is much faster than a batch of small ones.
        return (gradient.reshape(-1, right.shape[1]) @ right.T).reshape(step.input.shape)
    return gradient @ right.mT


def gemm(step: BackwardStep, index: int) -> np.ndarray:
    if index == 2:
        return step.gradient * step.attributes.get("beta", 1.0)
    is_transposed = (step.attributes.get("transA"), step.attributes.get("transB"))
    left = step.inputs[0].T if is_transposed[0] else step.inputs[0]
    right = step.inputs[1].T if is_transposed[1] else step.inputs[1]
    gradient = step.gradient @ right.T if index == 0 else left.T @ step.gradient
    gradient = gradient * step.attributes.get("alpha", 1.0)
    return gradient.T if is_transposed[index] else gradient


def attention(step: BackwardStep, index: int) -> np.ndarray:
    """The rule of opset 23's Attention with no cache. Its inputs are query, key, value and mask."""
    if index > 2:
        return np.zeros_like(step.inputs[index])
    query, key, value = step.inputs[:3]
    output_gradient = step.gradient
    has_joined_heads = query.ndim == 3
    if has_joined_heads:
        query_heads, key_heads = step.attributes["q_num_heads"], step.attributes["kv_num_heads"]
        query = _split_heads(query, query_heads)
        output_gradient = _split_heads(output_gradient, query_heads)
        key = _split_heads(key, key_heads)
        value = _split_heads(value, key_heads)
    # In grouped-query attention, several query heads share each head of keys and values.
    group_size = query.shape[1] // key.shape[1]
    key = np.repeat(key, group_size, axis=1)
    value = np.repeat(value, group_size, axis=1)
    scale = np.float32(step.attributes.get("scale", query.shape[-1] ** -0.5))
    probabilities = _attention_probabilities(step, query @ key.mT * scale)

    if index == 2:
        gradient = probabilities.mT @ output_gradient
    else:
        of_probabilities = output_gradient @ value.mT
        expected = np.vecdot(of_probabilities, probabilities)[..., None]
        of_products = probabilities * (of_probabilities - expected) * scale  # the softmax's rule
        gradient = of_products @ key if index == 0 else of_products.mT @ query
    if index > 0:  # Add up the gradients of the repeated heads.
        gradient = gradient.reshape(len(gradient), -1, group_size, *gradient.shape[2:]).sum(axis=2)
    if has_joined_heads:
        return gradient.swapaxes(1, 2).reshape(step.inputs[index].shape)
    return gradient


def _split_heads(tensor: np.ndarray, heads: int) -> np.ndarray:
    """Turn `(rows, tokens, heads * size)` into `(rows, heads, tokens, size)`."""
    return tensor.reshape(*tensor.shape[:2], heads, -1).swapaxes(1, 2)


def _attention_probabilities(step: BackwardStep, scores: np.ndarray) -> np.ndarray:
    """Mask the scores as the node does, and return their softmax."""
    if len(step.inputs) > 3:
        mask = step.inputs[3]
        scores = np.where(mask, scores, _MASKED) if mask.dtype == bool else scores + mask
    if step.attributes.get("is_causal"):
        scores = np.where(np.tri(*scores.shape[2:]) > 0, scores, _MASKED)
    return scipy.special.softmax(np.maximum(scores, _MASKED), axis=-1)
