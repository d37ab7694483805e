"""Load the models that are to be composed, each as an onnx-ir graph of its own."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from ndspark.ml.graph.composing.naming import separate_functions
from ndspark.ml.graph.editing.traversal import bodies, free_names, model_nodes
from ndspark.ml.graph.editing.upgrade import ONNX_ERRORS
from ndspark.ml.graph.model import maps, opsets
from ndspark.ml.graph.model.loading import ModelSource, load_outline
from ndspark.ml.graph.model.weights import Weights
from ndspark.spark_ext.errors import UserError, unknown

Source = ModelSource | onnx.GraphProto


@dataclass(eq=False)
class ModelPart:
    """One of the models that are composed. Its values are listed under their original names."""

    label: str  # what error messages call it, such as "the parent"
    model: ir.Model
    inputs: dict[str, ir.Value]
    outputs: dict[str, ir.Value]
    edges: dict[str, ir.Value]  # every value of the main graph
    dangling: dict[str, ir.Value]  # values that are read, but neither computed nor inputs

    def input(self, name: str) -> ir.Value:
        return self._find("input", name, self.inputs | self.dangling)

    def output(self, name: str) -> ir.Value:
        return self._find("output", name, self.outputs)

    def edge(self, name: str) -> ir.Value:
        return self._find("edge", name, self.edges)

    def _find(self, kind: str, name: str, values: Mapping[str, ir.Value]) -> ir.Value:
        if name not in values:
            raise unknown(f"{kind} of {self.label}", name, values)
        return values[name]

    def required_inputs(self) -> list[str]:
        """Return the inputs that have no default value."""
        return [name for name, value in self.inputs.items() if value.const_value is None]

    def all_values(self) -> list[ir.Value]:
        """Return the values of the main graph, then those of its subgraphs."""
        values = list(self.edges.values())
        for graph in self.model.graph.subgraphs():
            values += [*graph.inputs, *graph.initializers.values()]
            values += [value for node in graph for value in node.outputs if value.name]
        return list(dict.fromkeys(values))


def load_parts(
    sources: Mapping[str, Source], weights: Weights, *, infer_edges: bool = False
) -> list[ModelPart]:
    """Load copies of the models, with one opset and with no two functions of the same name.

    The keys of `sources` are the models' labels, and their large tensors are left in `weights`.
    `infer_edges` works out the types of inner edges too, and not just those of the outputs.
    """
    models = {}
    dangling_names = {}
    for label, source in sources.items():
        models[label] = load_outline(source, weights)
        normalise_export(models[label], weights)
        dangling_names[label] = _declare_dangling_as_inputs(models[label].graph)
    models = opsets.reconcile(models)
    separate_functions(list(models.values()))
    for label, model in models.items():
        has_shapes = all(value.type.tensor_type.HasField("shape") for value in model.graph.output)
        if infer_edges or not has_shapes:
            with suppress(*ONNX_ERRORS):  # The check of the finished model names the cause.
                models[label] = onnx.shape_inference.infer_shapes(model)
    return [_to_part(label, model, dangling_names[label]) for label, model in models.items()]


def normalise_export(model: onnx.ModelProto, weights: Weights) -> None:
    """Rewrite, in place, what some exporters write and onnx-ir or the checker would misread."""
    for node in model_nodes(model):
        for attribute in node.attribute:
            if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
                dense = _to_dense(attribute.sparse_tensor, weights)
                attribute.CopyFrom(onnx.helper.make_attribute("value", dense))
    for graph in bodies(model):
        if isinstance(graph, onnx.FunctionProto):
            continue
        graph.initializer.extend(_to_dense(sparse, weights) for sparse in graph.sparse_initializer)
        del graph.sparse_initializer[:]
        for value in (*graph.input, *graph.output, *graph.value_info):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_value < 0:  # This is meant as an axis of any size.
                    dim.Clear()
        if model.ir_version < 4:  # Initialisers had to be listed as inputs then.
            initialisers = {tensor.name for tensor in graph.initializer}
            inputs = [value for value in graph.input if value.name not in initialisers]
            del graph.input[:]
            graph.input.extend(inputs)


def _to_dense(sparse: onnx.SparseTensorProto, weights: Weights) -> onnx.TensorProto:
    # The values may be only a reference into `weights`, which fills in whole models.
    wrapper = onnx.ModelProto(graph=onnx.GraphProto(initializer=[sparse.values]))
    values = numpy_helper.to_array(weights.fill(wrapper).graph.initializer[0])
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    indices = numpy_helper.to_array(sparse.indices)
    if indices.ndim > 1:
        indices = np.ravel_multi_index(indices.T, dense.shape)
    dense.flat[indices] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def _declare_dangling_as_inputs(graph: onnx.GraphProto) -> list[str]:
    """List the undefined names as inputs and return them. onnx-ir then makes one value of each."""
    names = free_names(graph)
    declared = {value.name: value for value in (*graph.value_info, *graph.output)}
    graph.input.extend(declared.get(name, onnx.ValueInfoProto(name=name)) for name in names)
    return names


def _to_part(label: str, proto: onnx.ModelProto, dangling_names: list[str]) -> ModelPart:
    maps.hide(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise invalid_model_error(label, error) from None
    graph = model.graph
    edges = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    inputs = [value for value in graph.inputs if value.name not in dangling_names]
    return ModelPart(
        label,
        model,
        inputs={str(value.name): value for value in inputs},
        outputs={str(value.name): value for value in graph.outputs},
        edges=edges,
        dangling={name: edges[name] for name in dangling_names},
    )


def invalid_model_error(label: str, error: BaseException) -> UserError:
    """Return an error with the root cause of one from onnx-ir, which wraps it at every level."""
    while error.__cause__:
        error = error.__cause__
    return UserError(f"{label} is not a valid model: {error}")
