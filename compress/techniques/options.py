"""The user's options that concern techniques: which methods and precisions a job may use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

PRECISIONS = ("int8", "int4", "float16")


@dataclass(frozen=True)
class TechniqueOptions:
    """What the techniques were asked to do."""

    methods: Sequence[str] = ()
    force: Mapping[str, float] = field(default_factory=dict)  # the share to keep of some layers
    precision: Sequence[str] = ()
    vnni: bool = False  # Weights may use all 8 bits, which x86 needs VNNI for.
    prefers_fast_widths: bool = False  # Latency is the budget, so sizes should suit the kernels.
    names_methods: bool = False  # The user chose the methods, so some of them must have a site.
    distill: int = 0  # the rows to train on, which mends some losses more than others

    @property
    def int8(self) -> bool:
        return "int8" in self.precision

    @property
    def int4(self) -> bool:
        return "int4" in self.precision

    @property
    def trainable_precision(self) -> str | None:
        """The precision whose rounding distillation can train through, if it was asked for."""
        return "int8" if self.int8 else None

    @property
    def has_int8_baseline(self) -> bool:
        """Whether onnxruntime's own int8 is worth making. Beside int4, it is twice too large."""
        return not self.int4

    @property
    def allows_int8_baseline(self) -> bool:
        """Whether onnxruntime's own int8 is the precision that was asked for."""
        return self.int8 and len(self.precision) == 1
