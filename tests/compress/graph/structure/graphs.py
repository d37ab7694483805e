"""Prepare and probe a graph, and check cuts against zeroing in the uncut graph."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import numpy_helper
from onnx_ir.passes import common

from ndspark.compress.graph.structure import cut_units, find_units

PROBES = ((2, 5), (3, 7))  # batch size and length
TRIALS = ((1, 6), (4, 9))


def build(text, opset=17, dtype=np.float32, **constants):
    """Parse a graph. A constant is a shape to fill at random, a list of integers or an array."""
    imports = f'"": {opset}'
    if "com.microsoft" in text:
        imports += ', "com.microsoft": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    random = np.random.default_rng(0)
    for name, value in constants.items():
        if isinstance(value, tuple):
            value = (random.normal(size=value) / np.prod(value) ** 0.25).astype(dtype)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return prepare(model)


def prepare(proto):
    model = ir.from_proto(proto)
    common.InlinePass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.IdentityEliminationPass()(model)
    common.RemoveUnusedNodesPass()(model)
    for node in model.graph:
        node.name = node.name or node.outputs[0].name
    common.NameFixPass()(model)
    return model


def feeds(model, batch, length):
    """Make inputs. A free first axis is the batch, and any other is the length."""
    random, found = np.random.default_rng(batch), {}
    for value in model.graph.inputs:
        if value.const_value is None:
            shape = [size if isinstance(size, int) else length for size in value.shape]
            if shape and not isinstance(value.shape[0], int):
                shape[0] = batch
            if "mask" in value.name:
                values = np.ones(shape)
                values[0, ..., -2:] = 0
            elif value.dtype.is_integer():
                values = random.integers(2 if "type" in value.name else 30, size=shape)
            else:
                values = random.normal(size=shape)
            found[value.name] = values.astype(value.dtype.numpy())
    return found


def session(proto, optimise=True):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(proto.SerializeToString(), options)


def probe(model, sizes=PROBES):
    proto = ir.to_proto(model)
    names = [name for node in proto.graph.node for name in node.output if name]
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    runner, runs = session(proto, optimise=False), []
    for size in sizes:
        inputs = feeds(model, *size)
        runs.append(inputs | dict(zip(names, runner.run(names, inputs), strict=True)))
    tensors = [name for name, value in runs[0].items() if isinstance(value, np.ndarray)]
    return {name: tuple(run[name].shape for run in runs) for name in tensors}


def outputs(model, sizes=TRIALS):
    runner = session(ir.to_proto(model))
    return [result for size in sizes for result in runner.run(None, feeds(model, *size))]


def assert_same(found, expected, sizes=TRIALS):
    onnx.checker.check_model(ir.to_proto(found), full_check=True)
    for one, other in zip(outputs(found, sizes), outputs(expected, sizes), strict=True):
        assert one.shape == other.shape and np.isfinite(other).all()
        tolerance = {2: 1e-2, 4: 5e-5, 8: 1e-11}[other.dtype.itemsize]
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * np.abs(other).max())


def input_axis(node):
    """Return the axis of a layer's initialiser that meets its input."""
    swapped = node.op_type == "Conv" or bool(node.attributes.get_int("transB", 0))
    view = node.inputs[1].producer()
    return int(swapped != (view is not None and view.op_type == "Transpose"))


def zero(model, name, axis, positions):
    value = model.graph.initializers[name]
    values = value.const_value.numpy().copy()
    np.moveaxis(values, axis, 0)[positions.ravel()] = 0
    value.const_value = ir.tensor(values, name=name)


def zeroed(model, keep):
    """Return a copy whose readers ignore the units that are not kept."""
    model = model.clone()
    nodes = {node.outputs[0].name: node for node in model.graph}
    for units, kept in keep.items():
        for link in units.readers:
            gone = np.delete(link.positions, kept, axis=0)
            zero(model, link.weight, input_axis(nodes[link.result]), gone)
    return model


def choose(found, seed):
    """Keep a single unit of each set for seed 0, and otherwise some but not all."""
    random = np.random.default_rng(seed)
    counts = [random.integers(1, units.count) if seed else 1 for units in found]
    return {
        units: np.sort(random.permutation(units.count)[:count])
        for units, count in zip(found, counts, strict=True)
    }


def check(model, probes=PROBES, trials=TRIALS, seeds=(0, 1)):
    """Check that cuts equal zeroing. Return each set's kind and count, and what was left."""
    found, left = find_units(model, probe(model, probes))
    for seed in seeds:
        keep, smaller = choose(found, seed), model.clone()
        cut_units(smaller, keep)
        assert_same(smaller, zeroed(model, keep), trials)
    return [(units.kind, units.count) for units in found], {one.name: one.reason for one in left}
