"""Load the models that are to be composed, each as an onnx-ir graph of its own."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from ndspark.ml.graph.composing.naming import separate_functions
from ndspark.ml.graph.editing.traversal import bodies, free_names
from ndspark.ml.graph.editing.upgrade import ONNX_ERRORS
from ndspark.ml.graph.model import maps, opsets
from ndspark.ml.graph.model.loading import ModelSource, load_outline
from ndspark.ml.graph.model.weights import Weights
from ndspark.spark_ext.errors import UserError, unknown

Source = ModelSource | onnx.GraphProto


@dataclass(eq=False)
class Part:
    """One model. Its values are listed under the names that they came with."""

    label: str
    model: ir.Model
    inputs: dict[str, ir.Value]
    outputs: dict[str, ir.Value]
    edges: dict[str, ir.Value]  # every value of the main graph
    dangling: dict[str, ir.Value]  # read, but neither computed nor declared as an input

    def input(self, name: str) -> ir.Value:
        return self._find("input", name, self.inputs | self.dangling)

    def output(self, name: str) -> ir.Value:
        return self._find("output", name, self.outputs)

    def edge(self, name: str) -> ir.Value:
        return self._find("edge", name, self.edges)

    def _find(self, what: str, name: str, values: Mapping[str, ir.Value]) -> ir.Value:
        if name not in values:
            raise unknown(f"{what} of {self.label}", name, values)
        return values[name]

    def required(self) -> list[str]:
        """Return the inputs that have no default value."""
        return [name for name, value in self.inputs.items() if value.const_value is None]

    def values(self) -> list[ir.Value]:
        """Return the values of the main graph, then those of its subgraphs."""
        found = list(self.edges.values())
        for graph in self.model.graph.subgraphs():
            found += [*graph.inputs, *graph.initializers.values()]
            found += [value for node in graph for value in node.outputs if value.name]
        return list(dict.fromkeys(found))


def _dense(sparse: onnx.SparseTensorProto, held: Weights) -> onnx.TensorProto:
    holder = onnx.ModelProto(graph=onnx.GraphProto(initializer=[sparse.values]))
    values = numpy_helper.to_array(held.fill(holder).graph.initializer[0])
    indices = numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)] = (
        values
    )
    return numpy_helper.from_array(dense, sparse.values.name)


def tidy(model: onnx.ModelProto, held: Weights) -> None:
    """Rewrite what exporters spell in ways that onnx-ir or the checker would misread."""
    for body in bodies(model):
        for attribute in (a for node in body.node for a in node.attribute):
            if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
                dense = _dense(attribute.sparse_tensor, held)
                attribute.CopyFrom(onnx.helper.make_attribute("value", dense))
        if isinstance(body, onnx.FunctionProto):
            continue
        body.initializer.extend(_dense(sparse, held) for sparse in body.sparse_initializer)
        del body.sparse_initializer[:]
        for value in (*body.input, *body.output, *body.value_info):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_value < 0:
                    dim.Clear()
        if model.ir_version < 4:  # weights had to be listed as inputs
            weights = {tensor.name for tensor in body.initializer}
            inputs = [value for value in body.input if value.name not in weights]
            del body.input[:]
            body.input.extend(inputs)


def _declare_dangling(graph: onnx.GraphProto) -> list[str]:
    """List the dangling names as inputs, so that each is one value wherever it is read."""
    names = free_names(graph)
    known = {value.name: value for value in (*graph.value_info, *graph.output)}
    graph.input.extend(known.get(name) or onnx.ValueInfoProto(name=name) for name in names)
    return names


def invalid(label: str, error: BaseException) -> UserError:
    """Word a failure of onnx-ir's, which wraps the cause once for each level of the model."""
    while error.__cause__:
        error = error.__cause__
    return UserError(f"{label} is not a valid model: {error}")


def _part(label: str, proto: onnx.ModelProto, dangling: list[str]) -> Part:
    maps.hide(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise invalid(label, error) from None
    graph = model.graph
    edges = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    return Part(
        label,
        model,
        inputs={str(value.name): value for value in graph.inputs if value.name not in dangling},
        outputs={str(value.name): value for value in graph.outputs},
        edges=edges,
        dangling={name: edges[name] for name in dangling},
    )


def load_parts(sources: Mapping[str, Source], held: Weights, *, infer: bool = False) -> list[Part]:
    """Load copies of the models, by their labels, with one opset and no clash of functions.

    `infer` works out the types of inner edges too.
    """
    models, dangling = {}, {}
    for label, source in sources.items():
        models[label] = load_outline(source, held)
        tidy(models[label], held)
        dangling[label] = _declare_dangling(models[label].graph)
    models = opsets.reconcile(models)
    separate_functions(list(models.values()))
    for label, model in models.items():
        if infer or not all(v.type.tensor_type.HasField("shape") for v in model.graph.output):
            with suppress(*ONNX_ERRORS):  # the check of the whole names the cause
                models[label] = onnx.shape_inference.infer_shapes(model)
    return [_part(label, model, dangling[label]) for label, model in models.items()]
