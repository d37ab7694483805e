"""Give a language model int4 weights, and compare its perplexity with onnxruntime's own int4.

    python -m benchmarks.compress_language --data FOLDER [--model hf:ORG/NAME] [STEP...]

`--data` holds WikiText-2's `valid.txt`, to fit on, and `test.txt`. The steps are `compress`,
`compare` and `onnxruntime`, by default all. Files stay in `--work`, so each step may run alone.
"""

import argparse
import json
import logging
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from benchmarks.compress_common import ndspark, stage_seconds
from ndspark.ml.graph.running.runtime import stock_session
from ndspark.ml.graph.running.timing import time_sessions


def ingest_lines(options, split, count=None):
    """Make a table of a split's lines, or of `count` that are evenly spread over it."""
    table = options.work / f"{split}-{count or 'all'}"
    if not table.exists():
        text = (options.data / f"{split}.txt").read_text()
        lines = [line for line in text.split("\n") if line.strip()]
        if count and count < len(lines):
            lines = [lines[index] for index in np.linspace(0, len(lines) - 1, count).astype(int)]
        file = table.with_suffix(".txt")
        file.write_text("\n".join(lines))
        ndspark("ingest", file, table)
    return table


def untie_head(model):
    """Give a head that reads the embedding table, through a Transpose, a weight of its own."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in list(model.graph.node):
        if node.op_type == "Transpose" and node.input[0] in weights:
            transposed = numpy_helper.to_array(weights[node.input[0]]).T
            model.graph.initializer.append(numpy_helper.from_array(transposed, node.output[0]))
            model.graph.node.remove(node)


def onnxruntime_int4(source, out, *, with_table):
    """Run onnxruntime's quantiser on the matrices, and perhaps on the table and the head too."""
    model = onnx.load(source)
    if with_table:
        untie_head(model)  # The quantiser passes over a tied one.
    logging.disable(logging.INFO)
    operators = ("MatMul", "Gather") if with_table else ("MatMul",)
    quantiser = MatMulNBitsQuantizer(model, block_size=32, op_types_to_quantize=operators)
    quantiser.process()
    onnx.save(quantiser.model.model, out)


def size_and_speed(path):
    """Describe a file's size, and its time on one thread for one token and for 128."""
    session = stock_session(str(path), threads=1)
    times = []
    for length in (1, 128):
        ids = np.arange(100, 100 + length)[None]
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        times.append(1e3 * time_sessions([session], feeds, seconds=1)[0])
    return f"{path.stat().st_size / 1e6:.1f} MB, {times[0]:.1f} and {times[1]:.0f} ms"


def compress_to_int4(options, model, out):
    fit = ["--data", ingest_lines(options, "valid"), "--input", "text", "--rows", options.rows]
    flags = ["--precision", "int4", "--held-out", 4, "--shape", "length=1", "--overwrite"]
    report, seconds, peaks = ndspark("compress", model, *fit, *flags, "--out", out)
    out.with_suffix(".json").write_text(json.dumps(report))
    weights = Counter()
    for layer in report["layers"]:
        weights[layer["precision"]] += layer["parameters"]
    print(f"{seconds:.0f} s ({stage_seconds(report)}), peak MB {peaks}, weights {dict(weights)}")


def main(options):
    options.work.mkdir(parents=True, exist_ok=True)
    model = options.work / "float.onnx"
    compressed = options.work / "int4.onnx"
    if not model.exists():
        ndspark("export", options.model, "--out", model)
    test = ["--data", ingest_lines(options, "test", options.test_rows), "--input", "text"]
    if "compress" in options.steps:
        compress_to_int4(options, model, compressed)
    if "compare" in options.steps:
        report, _, _ = ndspark("compare", model, compressed, *test)
        print(report["metrics"]["perplexity"])
        print(f"float: {size_and_speed(model)}\nint4: {size_and_speed(compressed)}", flush=True)
    if "onnxruntime" in options.steps:
        for layers in ("matrices", "all"):
            out = options.work / f"onnxruntime-{layers}.onnx"
            onnxruntime_int4(model, out, with_table=layers == "all")
            metrics, _, _ = ndspark("evaluate", out, *test)
            figures = f"{metrics['perplexity']:.3f}, {size_and_speed(out)}"
            print(f"onnxruntime's int4 of {layers}: {figures}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", default=["compress", "compare", "onnxruntime"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", type=Path, default=Path("language"))
    parser.add_argument("--rows", type=int, default=64, help="lines to fit on")
    parser.add_argument("--test-rows", type=int, default=64, help="0 for all")
    main(parser.parse_args())
