"""Make an ONNX model smaller and faster by low-rank factorisation, fitted on real rows."""

from compress.aidge import Compressor, Flags
from compress.api import Result, compress, sweep

__all__ = ["Compressor", "Flags", "Result", "compress", "sweep"]
