"""Make an ONNX model smaller and faster by pruning, low rank and precision, fitted on real rows."""

from ndspark.compress.aidge import Compressor, Flags
from ndspark.compress.api import Result, compress, sweep

__all__ = ["Compressor", "Flags", "Result", "compress", "sweep"]
