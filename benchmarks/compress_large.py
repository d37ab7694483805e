"""Compress a generated model of 3 GB, then score it and its result, and watch every process.

    python -m benchmarks.compress_large FOLDER [--blocks 23] [--master MASTER] [CASE...]

The folder and the temporary one need about five times the model's size.
"""

import argparse
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks.compress_common import ingest, ndspark, stage_seconds

WIDTH, HIDDEN, CLASSES, ROWS = 2048, 8192, 10, 192


def random_weight(random, inputs, outputs, gain, last_scale):
    """Return a weight whose outputs fall in size from 1 to `last_scale`, so it has a low rank."""
    weight = random.random((inputs, outputs), np.float32) - np.float32(0.5)
    weight *= np.geomspace(1, last_scale, outputs, dtype="f4") * gain / inputs**0.5
    return weight


def write_external(name, weight, data_file):
    """Append a weight to a model's data file, and return the tensor that refers to it."""
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=weight.shape)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=Path(data_file.name).name)
    tensor.external_data.add(key="offset", value=str(data_file.tell()))
    tensor.external_data.add(key="length", value=str(weight.nbytes))
    data_file.write(weight.data)
    return tensor


def generate(path, blocks):
    """Write a model of residual perceptron blocks, holding one weight at a time in memory.

    Return some rows, labelled with the classes that NumPy computes for them along the way.
    """
    random = np.random.default_rng(0)
    rows = random.standard_normal((ROWS, WIDTH), np.float32)
    nodes, initializers = [], []

    def add_layer(name, source, values, outputs, gain, last_scale=0.01):
        """Add a Gemm that reads the tensor `source`, and return its result on these values."""
        weight = random_weight(random, values.shape[1], outputs, gain, last_scale)
        initializers.append(write_external(f"{name}.w", weight, data_file))
        initializers.append(numpy_helper.from_array(np.zeros(outputs, "f4"), f"{name}.b"))
        nodes.append(helper.make_node("Gemm", [source, f"{name}.w", f"{name}.b"], [name], name))
        return values @ weight

    source, state = "x", rows
    with open(f"{path}.data", "wb") as data_file:
        for block in range(blocks):
            up, active, down = f"up{block}", f"hidden{block}", f"down{block}"
            hidden = np.maximum(add_layer(up, source, state, HIDDEN, gain=8), 0)
            nodes.append(helper.make_node("Relu", [up], [active]))
            state = state + add_layer(down, active, hidden, WIDTH, gain=4)
            nodes.append(helper.make_node("Add", [source, down], [f"state{block}"]))
            source = f"state{block}"
        logits = add_layer("logits", source, state, CLASSES, gain=1, last_scale=1)
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", WIDTH])]
    outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", CLASSES])]
    graph = helper.make_graph(nodes, "large", inputs, outputs, initializers)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    path.write_bytes(model.SerializeToString())
    return {"x": rows, "label": logits.argmax(axis=1)}


def megabytes(path):
    """Return the size of a model with its data file."""
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6


def compress_flags(blocks):
    """Return each case's flags. "cut" halves the last two blocks."""
    last_layers = [
        f"{side}{block}" for block in (blocks - 2, blocks - 1) for side in ("up", "down")
    ]
    return {
        "int8": ["--int8"],
        "cut": ["--only", ",".join(last_layers), "--keep", round(1 - 1 / blocks, 3)],
    }


def main(options):
    options.folder.mkdir(parents=True, exist_ok=True)
    model = options.folder / f"model-{options.blocks}.onnx"
    table = options.folder / f"rows-{options.blocks}"
    if not table.exists():
        ingest(table, **generate(model, options.blocks))
    size = megabytes(model)
    print(f"the model has {size:,.0f} MB", flush=True)
    common_flags = ["--data", table, "--input", "x"]
    if options.master:
        common_flags += ["--master", options.master]

    def run(command, *arguments):
        """Run a command, print each process's peak memory, and return the command's JSON."""
        output, seconds, peaks = ndspark(command, *arguments, *common_flags)
        shares = ", ".join(f"{name} {mb:,} MB ({mb / size:.2f}x)" for name, mb in peaks.items())
        print(f"{command}: {seconds:.0f} s, peaks: {shares}", flush=True)
        return output

    for case in options.cases:
        if case == "score":
            print(run("evaluate", model, "--label", "label"))
            run("predict", model, "--out", options.folder / "scored", "--overwrite")
            continue
        out = options.folder / f"{case}.onnx"
        flags = compress_flags(options.blocks)[case]
        report = run("compress", model, *flags, "--held-out", 64, "--out", out, "--overwrite")
        print(
            f"{case}: {megabytes(out):,.0f} MB, "
            f"relative error {report['after']['relative_error']:.3f} ({stage_seconds(report)})"
        )
        print(run("compare", model, out, "--label", "label")["metrics"], flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "cases", nargs="*", default=["int8", "cut", "score"], help="int8, cut or score"
    )
    parser.add_argument("--blocks", type=int, default=23, help="of 134 MB each")
    parser.add_argument("--master")
    main(parser.parse_intermixed_args())
