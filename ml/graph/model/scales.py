"""Tell from a model's graph whether an output holds probabilities, or their logarithms."""

import math

import onnx

from ndspark.ml.graph.model import cascades
from ndspark.ml.tasks.probabilities import Scale

# Each of these copies, moves, selects, rounds or averages the values of its first input.
_KEEP_THE_SCALE = {
    *("Identity", "Cast", "CastLike", "Dropout", "Clip", "QuantizeLinear", "DequantizeLinear"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
    *("Slice", "Split", "Gather", "GatherElements", "GatherND", "ArrayFeatureExtractor"),
    *("Resize", "ReduceMean", "ReduceMax", "GlobalAveragePool", "GlobalMaxPool"),
}
_JOIN_THEIR_INPUTS = {"Concat", "Mean", "Max", "Min"}
_GIVE_PROBABILITIES = {"Softmax", "Sigmoid", "HardSigmoid", "TreeEnsembleClassifier"}
_TAKE_LOGITS = {"Softmax", "LogSoftmax", "SoftmaxCrossEntropyLoss", "Sigmoid", "Exp"}
_MAX_STEPS = 64  # The search goes back no further than so many nodes.


def scale_of(model: onnx.ModelProto, output: str) -> Scale:
    """Return what the nodes that compute an output show it to hold."""
    return _ScaleSearch(model).scale(output, _MAX_STEPS)


def probability_factor(model: onnx.ModelProto, output: str) -> float | None:
    """Return `k` if an output is `k` times probabilities, as a sum of softmaxes is."""
    return _ScaleSearch(model).factor(output, _MAX_STEPS)


def takes_logits(loss: onnx.ModelProto, prediction: str) -> bool:
    """Say whether a loss graph starts with a softmax or a sigmoid of its input `prediction`."""
    same_values = {prediction}
    for node in loss.graph.node:
        if node.input and node.input[0] in same_values:
            if node.op_type in _TAKE_LOGITS:
                return True
            # Spelled out, a softmax has `exp(x - max(x))`, and the log loss has `exp(-abs(x))`.
            subtracts_maximum = node.op_type == "Sub" and node.input[1] in same_values
            if subtracts_maximum or node.op_type in (*_KEEP_THE_SCALE, "Abs", "Neg"):
                same_values.update(node.output)
    return False


class _ScaleSearch:
    """Follows a graph's values back from its outputs."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        nodes = cascades.nodes_without_second_model(model.graph)
        self._producers = {name: node for node in nodes for name in node.output}
        self._found: dict[str, Scale] = {}
        self._factors: dict[str, float | None] = {}

    def scale(self, value: str, steps: int) -> Scale:
        if value not in self._producers or not steps:
            return Scale.UNKNOWN
        if value not in self._found:
            self._found[value] = self._scale_after(self._producers[value], steps - 1)
        return self._found[value]

    def factor(self, value: str, steps: int) -> float | None:
        if self._are_probabilities(value, steps):
            return 1.0
        return self._factors.get(value)  # The search for its scale has just found this.

    def _factor_after(self, node: onnx.NodeProto, steps: int) -> float | None:
        """Return the factor of a node that adds probabilities up, or scales them by a constant."""
        if node.op_type in ("Add", "Sum"):
            terms = [self.factor(name, steps) for name in node.input]
            return None if None in terms else sum(filter(None, terms))
        if node.op_type in ("Mul", "Div"):
            scaled, by = node.input
            if node.op_type == "Mul" and self._constant(by) is None:
                scaled, by = by, scaled
            constant = self._constant(by)
            if constant and constant > 0 and (factor := self.factor(scaled, steps)):
                return factor * constant if node.op_type == "Mul" else factor / constant
        return self.factor(node.input[0], steps) if node.op_type in _KEEP_THE_SCALE else None

    def _scale_after(self, node: onnx.NodeProto, steps: int) -> Scale:
        operator = node.op_type
        factor = self._factors[node.output[0]] = self._factor_after(node, steps)
        if factor and math.isclose(factor, 1, rel_tol=1e-3):  # It is an ensemble's weighted mean.
            return Scale.PROBABILITIES
        if _gives_probabilities(node) or self._divides_by_its_sum(node) or self._is_logistic(node):
            return Scale.PROBABILITIES
        if operator == "LogSoftmax":
            return Scale.LOG_PROBABILITIES
        if operator in _KEEP_THE_SCALE:
            return self.scale(node.input[0], steps)
        if operator in _JOIN_THEIR_INPUTS:
            scales = {self.scale(name, steps) for name in node.input}
            return scales.pop() if len(scales) == 1 else Scale.UNKNOWN
        if operator == "Log" and self._are_probabilities(node.input[0], steps):
            return Scale.LOG_PROBABILITIES
        if operator == "Exp" and self.scale(node.input[0], steps) is Scale.LOG_PROBABILITIES:
            return Scale.PROBABILITIES
        is_complement = operator == "Sub" and self._constant(node.input[0]) == 1
        if is_complement and self._are_probabilities(node.input[1], steps):
            return Scale.PROBABILITIES
        return Scale.UNKNOWN

    def _are_probabilities(self, value: str, steps: int) -> bool:
        return self.scale(value, steps) is Scale.PROBABILITIES

    def _divides_by_its_sum(self, node: onnx.NodeProto) -> bool:
        """Say whether a node is `x / x.sum()`, with which a softmax ends if it is spelled out."""
        total = self._producers.get(node.input[1]) if node.op_type == "Div" else None
        return (
            total is not None and total.op_type == "ReduceSum" and total.input[0] == node.input[0]
        )

    def _is_logistic(self, node: onnx.NodeProto) -> bool:
        """Say whether a node is `1 / (1 + exp(x))`, which is a sigmoid that is spelled out."""
        divides_one = node.op_type == "Div" and self._constant(node.input[0]) == 1
        if not divides_one and node.op_type != "Reciprocal":
            return False
        total = self._producers.get(node.input[-1])
        if total is None or total.op_type != "Add":
            return False
        terms = [self._producers[name].op_type for name in total.input if name in self._producers]
        return "Exp" in terms and 1 in map(self._constant, total.input)

    def _constant(self, value: str) -> float | None:
        """Return the number that a value is, if it is a constant with one element."""
        stored = [tensor for tensor in self._model.graph.initializer if tensor.name == value]
        node = self._producers.get(value)
        if node is not None and node.op_type in ("Cast", "CastLike"):
            return self._constant(node.input[0])
        if node is not None and node.op_type == "Constant":
            if node.attribute[0].name == "value_float":
                return node.attribute[0].f
            stored = [attribute.t for attribute in node.attribute if attribute.name == "value"]
        for tensor in stored:
            if set(tensor.dims) <= {1} and tensor.data_location != onnx.TensorProto.EXTERNAL:
                return onnx.numpy_helper.to_array(tensor).item()
        return None


def _gives_probabilities(node: onnx.NodeProto) -> bool:
    """Say whether a node is a softmax, a sigmoid or their like in scikit-learn."""
    if node.op_type in _GIVE_PROBABILITIES:
        return True
    texts = {attribute.name: attribute.s for attribute in node.attribute}
    if node.op_type == "Normalizer":
        return texts.get("norm") == b"L1"
    return texts.get("post_transform") in (b"SOFTMAX", b"LOGISTIC")
