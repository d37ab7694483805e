"""Proxies that catch the calls which NumPy does not hand to a traced tensor.

NumPy has no hook for `np.arange(n)`, `np.zeros(x.shape)` or `table[x]`, and Python's `len(x)` must
return a real int. Left alone, each would need the real value of a traced tensor. `rebind` gives a
traced function these proxies in place of NumPy, SciPy, `len` and its constant arrays, and they pass
such calls to `dispatch`. Random numbers get a proxy too, which refuses them.
"""

import functools
import operator
import random
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from ndspark.ml.graph.tracing.dispatch import trace_call
from ndspark.ml.graph.tracing.refusals import refuse
from ndspark.ml.graph.tracing.registry import RULES
from ndspark.ml.graph.tracing.tensor import TracedTensor
from ndspark.ml.graph.tracing.value import contains_traced, is_traced

_MODULES_WITH_RULES = ("numpy", "numpy.linalg", "scipy", "scipy.special")
_RANDOM_MODULES = ("numpy.random", "random")
_RANDOM_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class _ConstantArray(np.ndarray):
    """A plain array that can also be indexed by a traced tensor, as in `class_weights[labels]`."""

    def __getitem__(self, key: Any) -> Any:
        if contains_traced(key):
            return trace_call(TracedTensor, operator.getitem, (np.asarray(self), key), {})
        return super().__getitem__(key)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Keep this class for computed arrays, but let a reduction give a scalar, as usual."""
        return array[()] if return_scalar else array.view(_ConstantArray)


class _ModuleProxy:
    """A NumPy or SciPy module whose submodules and supported functions are proxies too."""

    def __init__(self, module: types.ModuleType):
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _library_proxy(getattr(self._module, name))


class _RandomProxy:
    """A random module, generator or function, which refuses to be called.

    The one call that it allows makes a generator from a seed, whose numbers are true constants.
    """

    def __init__(self, source: Any, name: str):
        self._source = source
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return _RandomProxy(getattr(self._source, name), f"{self._name}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        has_seed = any(value is not None for value in (*args, *kwargs.values()))
        if has_seed and self._source in (np.random.default_rng, *_RANDOM_GENERATORS):
            return self._source(*args, **kwargs)
        raise refuse(
            self._name,
            "It would be drawn once and stored in the graph. Pass the numbers as an input.",
        )


def proxy_for(value: Any) -> Any:
    """Return the proxy for a value that a traced function reads, or the value if it needs none."""
    return _array_proxy(_library_proxy(value))


def traced_len(value: Any) -> Any:
    """Replace the built-in `len`, so that a traced tensor's length stays a traced size."""
    return value.shape[0] if is_traced(value) and value.ndim else len(value)


def _array_proxy(value: Any) -> Any:
    return value.view(_ConstantArray) if type(value) is np.ndarray else value


def _library_proxy(value: Any) -> Any:
    """Return the proxy for a module, function or random generator, or else the value itself."""
    if isinstance(value, types.ModuleType):
        if value.__name__ in _RANDOM_MODULES:
            return _RandomProxy(value, value.__name__)
        return _ModuleProxy(value) if value.__name__ in _MODULES_WITH_RULES else value
    method_owner = getattr(value, "__self__", None)
    if isinstance(value, _RANDOM_GENERATORS) or isinstance(method_owner, _RANDOM_GENERATORS):
        return _RandomProxy(value, "a random generator")
    # A ufunc always hands its call to a traced operand, so it needs no proxy.
    if callable(value) and not isinstance(value, np.ufunc) and _has_rule(value):
        return _function_proxy(value)
    return value


def _has_rule(function: Callable) -> bool:
    # A callable object may be unhashable, so this cannot be a lookup in the dict.
    return any(function is supported for supported in RULES)


def _function_proxy(function: Callable) -> Callable:
    """Wrap a supported function, so that a call is traced if any argument holds a traced tensor."""

    @functools.wraps(function)
    def proxy(*args: Any, **kwargs: Any) -> Any:
        if contains_traced([args, kwargs]):
            return trace_call(TracedTensor, function, args, kwargs)
        return _array_proxy(function(*args, **kwargs))

    return proxy
