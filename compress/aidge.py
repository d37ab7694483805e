"""The interface of Aidge's compression module, over `compress`."""

import enum
from collections.abc import Collection, Mapping
from typing import Any

import onnx

from ndspark.compress import pipeline
from ndspark.compress.analysis.scorers import EvalFunc
from ndspark.compress.api import Result
from ndspark.compress.options import CompressionOptions, check_share
from ndspark.spark_ext.errors import UserError


class Flags(enum.Enum):
    """What `Compressor`'s `layers` are: those to skip, or the only ones to touch."""

    Blacklist = 0
    Whitelist = 1


class Compressor:
    """`keep` is a share of the layers that may be touched, not of the whole model.

    `ranks` maps a layer to the share of its parameters to keep, or to -1 to leave it. The name ""
    means nothing.
    """

    def __init__(
        self,
        layers: Collection[str],
        ranks: Mapping[str, float],
        keep: float,
        flags: Flags = Flags.Blacklist,
    ) -> None:
        if not isinstance(flags, Flags):
            raise UserError(f"flags is {flags!r}, expected Flags.Blacklist or Flags.Whitelist.")
        self._keep = check_share("keep", keep)
        named = [name for name in ([layers] if isinstance(layers, str) else layers) if name]
        shares = {name: share for name, share in dict(ranks).items() if name}
        left = [name for name, share in shares.items() if share == -1]
        self._controls: dict[str, Any] = {
            "only": named if flags is Flags.Whitelist else None,
            "skip": left + named * (flags is Flags.Blacklist),
            "force": {name: share for name, share in shares.items() if share != -1},
        }
        CompressionOptions(**self._controls)  # checks the shares

    def compress(
        self, model: onnx.ModelProto, eval_func: EvalFunc | None = None, **options: Any
    ) -> Result:
        """Compress the model in place. It takes `compress`'s options, and returns its result."""
        if not isinstance(model, onnx.ModelProto):
            raise UserError("Compressor changes a ModelProto in place. For a file, use compress().")
        options = dict(eval_func=eval_func, methods=["factorise"], **self._controls, **options)
        ((found, report),) = pipeline.run(
            model, [self._keep], CompressionOptions.of(options), of_layers=True
        )
        model.CopyFrom(found)
        return Result(model, report)
