"""The two ways to int8 that a user has without ndspark: onnxruntime's quantiser, and NNCF.

Each has two variants, which are functions of a `BenchmarkModel` and of the file to write.
"""

import functools
import logging

import onnx

from ndspark.compress.evaluate.int8_baseline import quantize

PLAIN_INT8, NNCF = "plain int8", "NNCF"
NNCF_ROWS = 300  # This is NNCF's default.


def _onnxruntime(model, out, *, static):
    """Quantise each channel's weights to 7 bits, which no CPU overflows, at the speed of 8."""
    graph = onnx.load(model.path)
    # The quantiser transposes weights, and trips on their old shapes.
    del graph.graph.value_info[:]
    rows = model.calibration_rows(model.dataset.calibration_rows) if static else None
    onnx.save(quantize(graph, rows, vnni=False), out)


def _nncf(model, out, *, seven_bits):
    """Quantise for OpenVINO. Without VNNI, the products of NNCF's default 8 bits can overflow."""
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    rows = model.calibration_rows(NNCF_ROWS)
    overflow_fix = nncf.OverflowFix.ENABLE if seven_bits else None
    quantised = nncf.quantize(
        openvino.Core().read_model(model.path),
        nncf.Dataset(rows),
        subset_size=len(rows),
        model_type=nncf.ModelType.TRANSFORMER if model.is_transformer else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
    )
    openvino.save_model(quantised, out, compress_to_fp16=False)


# For each peer, its variants by the name of their file.
PEERS = {
    PLAIN_INT8: {
        "dynamic.onnx": functools.partial(_onnxruntime, static=False),
        "static.onnx": functools.partial(_onnxruntime, static=True),
    },
    NNCF: {
        "nncf-7-bits.xml": functools.partial(_nncf, seven_bits=True),
        "nncf-default.xml": functools.partial(_nncf, seven_bits=False),
    },
}
