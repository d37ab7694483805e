"""The formats in which a layer can be stored and run."""

from typing import NamedTuple


class LayerFormat(NamedTuple):
    """What a format is called, and what it costs."""

    precision: str  # the entry of the option `precision` that allows it
    description: str  # for the report
    weight_bytes: int
    # The extra bytes for each channel: an output's scale, zero point and bias's scale, as far as
    # the format has them, and an input's smoothing factor.
    bytes_per_input: int
    bytes_per_output: int
    relative_time: float  # roughly, as a share of float32's. A latency budget measures it instead.

    @property
    def is_integer(self) -> bool:
        """Whether it computes in integers. The other formats only store the weights smaller."""
        return self.relative_time < 1


# A candidate is a tuple of one of these names, and is stored in caches.
FORMATS = {
    # The input's scale and zero point are fixed by calibration.
    "static": LayerFormat("int8", "int8, static", 1, 0, 9, 0.3),
    # The same, but each input channel is first divided by a factor, which the weights take up.
    "smoothed": LayerFormat("int8", "int8, static, outliers smoothed", 1, 4, 9, 0.33),
    # A matrix's input gets a scale for each position, such as a token, while the model runs.
    "dynamic": LayerFormat("int8", "int8, a scale for each position", 1, 0, 5, 0.4),
    "weights": LayerFormat("int8", "int8 weights, float arithmetic", 1, 0, 4, 1.0),
    "float16": LayerFormat("float16", "float16 weights", 2, 0, 0, 1.0),
}
