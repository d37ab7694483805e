"""`trace`, and the callable that it returns. This is the tracer's entry point.

A call finds the compiled version that fits its arguments, or has `compiling` make one, and runs it
on onnxruntime.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any, overload

import numpy as np
import onnx
import onnxruntime as ort

from ndspark.ml.graph.authoring.expression import DEFAULT_OPSET, check_opset
from ndspark.ml.graph.model import binding
from ndspark.ml.graph.running import runtime
from ndspark.ml.graph.tracing.arguments import FunctionSetting, cache_key, split_arguments
from ndspark.ml.graph.tracing.compiling import compile_version
from ndspark.ml.graph.tracing.rebind import captured_values, copy_with_proxies
from ndspark.ml.graph.tracing.signature import (
    apply_declared_shapes,
    convert_arguments,
    parse_signature,
)
from ndspark.ml.graph.tracing.value import contains_traced
from ndspark.ml.graph.tracing.versions import LOWEST_OPSET, CompiledVersion, select_version
from ndspark.spark_ext.errors import UserError


class Traced(FunctionSetting):
    """A NumPy function that runs as an ONNX graph, with a cache of its compiled versions.

    `signature` is the function's Python signature. `declared_types` are the input types that were
    given to `trace(signature=...)`, by parameter.

    Stored pickles name this class and module, and call the constructor with these three arguments.
    """

    def __init__(self, function: Callable, opset: int, signature: Any = None):
        check_opset(opset, LOWEST_OPSET)
        if not callable(function):
            raise UserError(f"expected a function to trace, found {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.opset = opset
        self.name = getattr(function, "__name__", "function")
        try:
            self.signature = inspect.signature(function)
        except ValueError:
            raise UserError(
                f"cannot trace {self.name}, because Python cannot list its parameters. "
                f"Wrap it in a function of your own, such as `lambda x: {self.name}(x)`."
            ) from None
        self.declared_types = parse_signature(signature, self.signature.parameters)
        self._signature_option = signature
        # Versions with the same cache key differ in the sizes of their fixed axes.
        self._versions: dict[Hashable, list[CompiledVersion]] = {}
        self._sessions: dict[CompiledVersion, ort.InferenceSession] = {}
        self._captured_values: list[Any] = []

    def __reduce__(self) -> Any:
        """Pickle by name if that can be imported. Otherwise leave out the unpicklable cache."""
        module = sys.modules.get(self.__module__)
        if self.__module__ != "__main__" and getattr(module, self.name, None) is self:
            return self.name
        return Traced, (self.function, self.opset, self._signature_option)

    @property
    def versions(self) -> list[CompiledVersion]:
        """The versions that have been compiled so far."""
        return [version for group in self._versions.values() for version in group]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if contains_traced([args, kwargs]):
            # Another function is being traced and calls this one, which becomes part of its graph.
            bound = self._bind(args, kwargs)
            return copy_with_proxies(self.function)(*bound.args, **bound.kwargs)
        version, inputs = self._find_or_compile(args, kwargs)
        return version.repack(binding.run(self._sessions[version], inputs, None))

    def to_onnx(
        self, *args: Any, key: Any = None, opset: int | None = None, **kwargs: Any
    ) -> onnx.ModelProto:
        """Return the graph for these example arguments, or that of a version compiled before.

        `key` picks such a version: an entry of `versions`, a dtype, or a tuple of dtypes and
        settings. Keywords narrow the choice. A signature with shapes stands in for the examples.
        """
        version = self._version_to_export(args, kwargs, key)
        model = version.build_model(self.name, self.opset if opset is None else opset)
        apply_declared_shapes(model, self.declared_types)
        return model

    def _version_to_export(self, args: tuple, kwargs: dict, key: Any) -> CompiledVersion:
        has_examples = bool(args) or any(isinstance(value, np.ndarray) for value in kwargs.values())
        if has_examples:
            if key is not None:
                raise UserError("pass example arguments or `key`, not both.")
            version, _ = self._find_or_compile(args, kwargs)
            return version
        examples = self._declared_examples(kwargs)
        if examples and key is None:
            version, _ = self._find_or_compile((), examples | kwargs)
            return version
        if examples and not self._versions:
            # Compile the declared version, so that the key has one to match.
            self._find_or_compile((), examples | kwargs)
        return select_version(self.name, self.versions, key, kwargs)

    def _declared_examples(self, settings: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Make an example of each input from its declared shape, or none if a shape is missing."""
        shaped = {
            name: declared
            for name, declared in self.declared_types.items()
            if declared.dims is not None
        }
        try:
            self.signature.bind(**shaped, **settings)
        except TypeError:
            return {}
        return {name: declared.make_example(name) for name, declared in shaped.items()}

    def _bind(self, args: tuple, kwargs: dict) -> inspect.BoundArguments:
        """Match the arguments to the parameters, and give them their declared types."""
        bound = self.signature.bind(*args, **kwargs)
        convert_arguments(bound, self.declared_types)
        return bound

    def _find_or_compile(
        self, args: tuple, kwargs: dict
    ) -> tuple[CompiledVersion, dict[str, np.ndarray]]:
        """Return the version that serves this call, and the arrays to feed it."""
        bound = self._bind(args, kwargs)
        inputs, settings = split_arguments(self.name, bound)
        self._forget_stale_versions()
        key = cache_key(inputs, settings)
        for version in self._versions.get(key, ()):
            if version.accepts(inputs):
                return version, inputs

        version = compile_version(self.function, bound, inputs, settings)
        self._sessions[version] = runtime.make_session(version.build_model(self.name, self.opset))
        self._versions.setdefault(key, []).append(version)
        self._captured_values = captured_values(self.function)
        return version, inputs

    def _forget_stale_versions(self) -> None:
        """Empty the cache if an outside variable that is built into the graphs was reassigned."""
        if not all(map(operator.is_, self._captured_values, captured_values(self.function))):
            self._versions.clear()
            self._sessions.clear()


@overload
def trace(function: Callable, *, signature: Any = None, opset: int = DEFAULT_OPSET) -> Traced: ...
@overload
def trace(*, signature: Any = None, opset: int = DEFAULT_OPSET) -> Callable[[Callable], Traced]: ...
def trace(
    function: Callable | None = None, *, signature: Any = None, opset: int = DEFAULT_OPSET
) -> Any:
    """Make a NumPy function run as, and export to, an ONNX graph.

    Calling the result runs the graph, and its `to_onnx(*examples)` returns the model. `signature`
    fixes the inputs' types: a dict by parameter, a list in their order, or one type for all. A
    type is `(dtype, shape)`, an example array or a dtype. With shapes, `to_onnx()` needs no call.
    """
    if function is None:
        return functools.partial(trace, signature=signature, opset=opset)
    if isinstance(function, Traced):
        if signature is None:
            signature = function._signature_option
        function = function.function
    return Traced(function, opset, signature)
