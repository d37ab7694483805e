"""The compiled versions of a traced function, and choosing one of them to export.

`compiling` makes a version. It keeps expressions rather than a finished model, so that it can be
exported at any opset without running the function again.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ndspark.ml.graph.authoring import builder
from ndspark.ml.graph.authoring.expression import Expr, check_opset
from ndspark.ml.graph.model.binding import shape_text
from ndspark.spark_ext.errors import UserError

LOWEST_OPSET = 13  # Rules count on operators as they are from here on, such as Softmax on one axis.
_DTYPE_NAME = re.compile(r"bool|u?int(8|16|32|64)?|float(16|32|64)?")

# Turns the graph's list of outputs into what the function returned: one array, a tuple or a dict.
Repack = Callable[[list[np.ndarray]], Any]


@dataclass(frozen=True, eq=False, repr=False)
class CompiledVersion:
    """The graph of a traced function for one choice of input dtypes, ranks and settings.

    The first three fields say which calls it serves. `shapes` has the size of each input axis that
    the trace fixed, and None for every other. `keywords` are the settings that are built in.
    """

    dtypes: dict[str, np.dtype]
    shapes: dict[str, tuple[int | None, ...]]
    keywords: dict[str, Any]
    input_types: dict[str, onnx.TypeProto]
    output_types: dict[str, onnx.TypeProto]
    output_exprs: dict[str, Expr]
    repack: Repack

    def __repr__(self) -> str:
        inputs = [
            f"{name}: {dtype} {shape_text(self.shapes[name])}"
            for name, dtype in self.dtypes.items()
        ]
        settings = [f"{name}={value!r}" for name, value in self.keywords.items()]
        return f"({', '.join(inputs + settings)})"

    def accepts(self, arrays: Mapping[str, np.ndarray]) -> bool:
        """Say whether these inputs have the right size on every fixed axis."""
        return all(
            size is None or size == arrays[name].shape[axis]
            for name, shape in self.shapes.items()
            for axis, size in enumerate(shape)
        )

    def build_model(self, name: str, opset: int) -> onnx.ModelProto:
        check_opset(opset, LOWEST_OPSET)
        model = builder.build_model(self.input_types, self.output_exprs, opset, name)
        # The trace knows every output's rank and its link to the inputs. ONNX's inference may not.
        for output in model.graph.output:
            output.type.CopyFrom(self.output_types[output.name])
        return builder.check_model(model)


def select_version(
    function_name: str, versions: list[CompiledVersion], key: Any, keywords: dict[str, Any]
) -> CompiledVersion:
    """Return the one version that fits the `key` and keywords of `to_onnx`, or say why not."""
    candidates = [version for version in versions if _has_settings(version, keywords)]
    matches = [version for version in candidates if _matches_key(version, key)]
    if not matches and _is_dtype(key):
        # The first input may be integer labels, say. Then the key can be any other input's dtype.
        matches = [version for version in candidates if np.dtype(key) in version.dtypes.values()]
    if len(matches) == 1:
        return matches[0]

    if not versions:
        raise UserError(
            f"{function_name} is not compiled yet. Call it, pass example arrays, "
            "or give @trace a signature with each input's dtype and shape."
        )
    request = f"key={key!r} with {keywords}" if keywords else f"key={key!r}"
    if matches:
        problem = f"is ambiguous: {len(matches)} versions match"
        choices = matches
    else:
        problem = "matches no version"
        choices = versions
    listing = "".join(f"\n  {version}" for version in choices)
    raise UserError(
        f"{request} {problem} of {function_name}. "
        f"Add keywords, or pass example arrays or one of `versions`. The choices:{listing}"
    )


def _has_settings(version: CompiledVersion, keywords: dict[str, Any]) -> bool:
    for name, value in keywords.items():
        if name not in version.keywords or version.keywords[name] != value:
            return False
    return True


def _matches_key(version: CompiledVersion, key: Any) -> bool:
    """Say whether a version fits a key: None, a version, a dtype, or dtypes and settings.

    The dtypes must be those of the first inputs. The settings must be among the version's, in the
    same order, but some may be left out.
    """
    if key is None:
        return True
    if isinstance(key, CompiledVersion):
        return key is version
    items = key if isinstance(key, tuple) else (key,)
    dtypes = [np.dtype(item) for item in items if _is_dtype(item)]
    if dtypes != list(version.dtypes.values())[: len(dtypes)]:
        return False
    # `in` uses an iterator up as far as the match, so each search starts after the previous match.
    remaining_settings = iter(version.keywords.values())
    return all(item in remaining_settings for item in items if not _is_dtype(item))


def _is_dtype(item: Any) -> bool:
    """Tell a dtype such as `np.float32` or "float32" from a setting such as "mean"."""
    if isinstance(item, str):
        return _DTYPE_NAME.fullmatch(item) is not None
    return isinstance(item, type | np.dtype)
