"""Write rounded layers in standard ONNX, in the forms that onnxruntime runs on integer kernels."""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from ndspark.compress.graph.editor import NetworkEditor, set_constants
from ndspark.compress.graph.layers import Layer
from ndspark.compress.techniques.quantize.rounding import Grid, Rounded

_MOST_BIAS = 2**30


class Writer:
    """Layers that read one tensor in one form share its quantisation."""

    def __init__(self, editor: NetworkEditor) -> None:
        self._editor, self._network = editor, editor.network
        self._shared: dict[tuple[str, ...], Any] = {}

    def _add(self, op: str, *inputs: str, **options: Any) -> str:
        return self._editor.add_node(
            op, inputs, f"{inputs[0].partition('/int8')[0]}/int8", **options
        )

    def _constant(self, array: Any, dtype: type = np.float32) -> str:
        return self._editor.add_constant("int8", np.asarray(array, dtype))

    def _grid(self, grid: Grid) -> tuple[str, str]:
        return self._constant(grid.step), self._constant(grid.zero, np.uint8)

    def _as_stored(self, name: str, layer: Layer) -> str:
        dtype = self._network.constants[layer.weight].dtype
        return name if dtype == ir.DataType.FLOAT else self._add("Cast", name, to=int(dtype))

    def _as_float(self, name: str, layer: Layer) -> str:
        return name if layer.itemsize == 4 else self._add("Cast", name, to=int(ir.DataType.FLOAT))

    def _integers(self, layer: Layer, values: np.ndarray) -> str:
        return self._editor.add_constant(f"{layer.weight}/int8", values, layer.weight)

    def _weight(self, layer: Layer, values: np.ndarray, rounded: Rounded, axis: int) -> str:
        steps = self._constant(rounded.steps.ravel())
        zeros = self._constant(np.zeros(rounded.steps.size), np.int8)
        return self._add("DequantizeLinear", self._integers(layer, values), steps, zeros, axis=axis)

    def _bias(self, bias: np.ndarray, rounded: Rounded, grid: Grid) -> str | None:
        """Return a bias as the integers that a kernel adds, unless they would overflow."""
        steps = np.float32(grid.step) * rounded.steps.ravel()
        if not (np.abs(bias.ravel()) < _MOST_BIAS * steps).all():
            return None
        whole = self._constant(np.rint(bias.ravel() / steps), np.int32)
        return self._add("DequantizeLinear", whole, self._constant(steps), axis=0)

    def half(self, layer: Layer) -> None:
        """Store a weight in float16. onnxruntime widens it once, as it loads the model."""
        values = self._network.array(layer.weight).astype(np.float16)
        name = self._editor.add_constant(f"{layer.weight}/float16", values, layer.weight)
        self._stored(layer, name, None)

    def weights(self, layer: Layer, rounded: Rounded) -> None:
        """Store a weight in int8, and compute in float. A table has a step for each of its rows."""
        shape = self._network.constants[layer.weight].shape
        if layer.kind == "table":
            values, steps = rounded.values[0], rounded.steps[0, :, None]
        else:
            values, steps = layer.to_stored_layout(rounded.values), rounded.steps.ravel()
            steps = steps if layer.transposed else steps.reshape(-1, *[1] * (len(shape) - 1))
        self._stored(layer, self._integers(layer, values), self._constant(steps))

    def _stored(self, layer: Layer, values: str, steps: str | None) -> None:
        def widened(values: str, steps: str | None) -> str:
            floats = self._add("Cast", values, to=int(ir.DataType.FLOAT))
            return self._as_stored(self._add("Mul", floats, steps) if steps else floats, layer)

        by_row = layer.kind == "table" or not layer.transposed
        for use in (use for use in layer.uses if use.is_lookup):  # only the rows that are read
            self._editor.move_before(use.result)
            rows = self._add("Gather", values, use.source)
            own = self._add("Gather", steps, use.source) if steps and by_row else steps
            self._editor.replace_value(use.result, widened(rows, own))
        self._editor.move_after(layer.weight)
        self._editor.replace_value(layer.weight, widened(values, steps))

    def matrix(
        self, layer: Layer, rounded: Rounded, grid: Grid | None, shift: np.ndarray | None
    ) -> None:
        """Multiply in integers: on a fixed grid, or with none on one that each position sets."""
        (use,), editor = layer.uses, self._editor
        node, after = self._network.producers[use.result], self._network.only_reader(use.result)
        bias = layer.shifted_bias(self._network, shift)
        set_constants(bias, editor)
        editor.move_before(use.result)
        weight = self._weight(layer, rounded.values[0].T, rounded, axis=1)
        added = after and layer.bias in after.input and all(b.ndim == 1 for b in bias.values())
        fused = layer.bias and bias and (added or layer.bias in node.input)
        if grid and fused and (whole := self._bias(bias[str(layer.bias)], rounded, grid)):
            result = self._with_bias(layer, weight, whole, grid)
            end = after.output[0] if after and layer.bias not in node.input else use.result
            return editor.replace_value(end, self._as_stored(result, layer))
        source, peaks = self._source(layer, grid, flat=False)
        result = self._add("MatMul", self._add("DequantizeLinear", *source), weight)
        result = self._as_stored(self._add("Mul", result, peaks) if peaks else result, layer)
        own = [name for name in node.input[2:] if name]
        return editor.replace_value(use.result, self._add("Add", result, *own) if own else result)

    def _with_bias(self, layer: Layer, weight: str, bias: str, grid: Grid) -> str:
        """Only Gemm adds its bias within the kernel, and it takes two axes."""
        flat, source = layer.op_type == "MatMul", layer.uses[0].source
        quantised, _ = self._source(layer, grid, flat=flat)
        result = self._add("Gemm", self._add("DequantizeLinear", *quantised), weight, bias)
        if not flat:  # the Reshape keeps an activation from being fused with it, in float
            return self._add("Reshape", result, self._constant([-1, layer.outputs], np.int64))
        if (source,) not in self._shared:
            bounds = [self._constant([bound], np.int64) for bound in (0, -1)]
            self._shared[source,] = self._add("Slice", self._add("Shape", source), *bounds)
        last = self._constant([layer.outputs], np.int64)
        shape = self._add("Concat", self._shared[source,], last, axis=0)
        return self._add("Reshape", result, shape, allowzero=1)

    def _source(
        self, layer: Layer, grid: Grid | None, *, flat: bool
    ) -> tuple[list[str], str | None]:
        """Return the quantised input with its grid, and each position's peak if it has none."""
        source, peaks = layer.uses[0].source, None
        key = (source, str(flat), str(grid and grid.smoothing is None))
        if key not in self._shared:
            source = self._as_float(source, layer)
            if flat:
                source = self._add("Reshape", source, self._constant([-1, layer.inputs], np.int64))
            if grid is None:
                grid, peaks = Grid(1 / 127), self._peaks(source)
                source = self._add("Div", source, peaks)
            elif grid.smoothing is not None:
                source = self._add("Mul", source, self._constant(1 / grid.smoothing))
            numbers = self._grid(grid)
            self._shared[key] = [self._add("QuantizeLinear", source, *numbers), *numbers], peaks
        return self._shared[key]

    def _peaks(self, source: str) -> str:
        sizes = self._add("Abs", source)
        if self._network.opset >= 18:
            peaks = self._add("ReduceMax", sizes, self._constant([-1], np.int64))
        else:
            peaks = self._add("ReduceMax", sizes, axes=[-1])
        return self._add("Max", peaks, self._constant(1e-20))

    def convolution(
        self, layer: Layer, rounded: Rounded, grid: Grid, shift: np.ndarray | None
    ) -> None:
        """`tensor` quantises what it reads and writes."""
        (use,), bias = layer.uses, layer.shifted_bias(self._network, shift)
        set_constants(bias, self._editor)
        self._editor.move_before(use.result)
        inputs = [self._weight(layer, layer.to_stored_layout(rounded.values), rounded, axis=0)]
        for name in self._network.producers[use.result].input[2:]:
            if name in self._network.constants:
                whole = self._bias(bias.get(name, self._network.array(name)), rounded, grid)
                inputs.append(whole or name)
        for slot, name in enumerate(inputs, 1):
            self._editor.set_input(use.result, slot, name)

    def tensor(self, name: str, grid: Grid, readers: list[str] | None) -> None:
        self._editor.insert_after(name, functools.partial(self._there_and_back, grid), readers)

    def apart(self, name: str) -> None:
        """Keep a tensor's maker from being fused with its grid, by a sum of one term."""
        self._editor.insert_after(name, functools.partial(self._add, "Sum"))

    def _there_and_back(self, grid: Grid, name: str) -> str:
        numbers = self._grid(grid)
        return self._add("DequantizeLinear", self._add("QuantizeLinear", name, *numbers), *numbers)
