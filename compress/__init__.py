"""Make an ONNX model smaller and faster by pruning, low rank and precision, fitted on real rows."""

from ndspark.compress.aidge import Compressor, Flags
from ndspark.compress.api import compress, sweep
from ndspark.compress.result import CompressionFailed, Result

__all__ = ["CompressionFailed", "Compressor", "Flags", "Result", "compress", "sweep"]
