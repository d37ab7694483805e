"""The interface of Eclipse Aidge's compression module, for programs that were written for it."""

import enum
from collections.abc import Collection, Mapping
from typing import Any

import onnx

from ndspark.compress import pipeline
from ndspark.compress.analysis.scorers import EvalFunc
from ndspark.compress.options import CompressionOptions, check_share
from ndspark.compress.result import Result
from ndspark.spark_ext.errors import UserError

_LEAVE = -1  # In place of a share, this leaves a layer as it is.


class Flags(enum.Enum):
    """What `Compressor`'s `layers` are: those to skip, or the only ones to touch."""

    Blacklist = 0
    Whitelist = 1


class Compressor:
    """Factorises a model in place, with the arguments of Aidge's class of the same name.

    `keep` is a share of the layers that may be touched, not of the whole model. `ranks` maps a
    layer to the share of its parameters to keep, or to -1 to leave it. The name "" is ignored.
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
        if isinstance(layers, str):
            layers = [layers]
        listed = [name for name in layers if name]
        shares = {name: share for name, share in dict(ranks).items() if name}
        left = [name for name, share in shares.items() if share == _LEAVE]
        forced = {name: share for name, share in shares.items() if share != _LEAVE}
        self._layer_options: dict[str, Any]
        if flags is Flags.Whitelist:
            self._layer_options = {"only": listed, "skip": left, "force": forced}
        else:
            self._layer_options = {"only": None, "skip": left + listed, "force": forced}
        CompressionOptions(**self._layer_options)  # This refuses a bad share now, and not later.

    def compress(
        self, model: onnx.ModelProto, eval_func: EvalFunc | None = None, **options: Any
    ) -> Result:
        """Compress the model in place. It takes `compress`'s options, and returns its result.

        If that raises `CompressionFailed`, the model is left as it was.
        """
        if not isinstance(model, onnx.ModelProto):
            raise UserError("Compressor changes a ModelProto in place. For a file, use compress().")
        options = dict(eval_func=eval_func, methods=["factorise"], **self._layer_options, **options)
        (result,) = pipeline.run(
            model, [self._keep], CompressionOptions.of(options), of_layers=True
        )
        model.CopyFrom(result.model)
        return Result(model, result.report)
