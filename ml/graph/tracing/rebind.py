"""Find and replace what a function reads from outside: its globals and its closure's variables.

A function is traced as a copy of itself, in which those names refer to the objects of `proxies`.
Nothing global is patched, so other threads and other modules are not affected. This also means
that a function of another module sees the real NumPy, and its `np.arange(len(x))` is refused.
"""

import builtins
import dis
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from ndspark.ml.graph.tracing.proxies import proxy_for, traced_len


def copy_with_proxies(function: Callable, copies: dict[Any, Callable] | None = None) -> Callable:
    """Return a copy of the function that sees proxies for NumPy, SciPy, `len` and constant arrays.

    The functions of its own module that it refers to are copied too. `copies` holds those that are
    done, so that functions may call each other.
    """
    if copies is None:
        copies = {}
    if isinstance(function, types.MethodType):
        return types.MethodType(copy_with_proxies(function.__func__, copies), function.__self__)
    if not isinstance(function, types.FunctionType):
        return function
    if _global_names(function.__code__, "STORE_GLOBAL"):
        # A copy would assign to its own globals, and the module would never see the new value.
        return function
    if function in copies:
        return copies[function]

    def replacement(value: Any) -> Any:
        if isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__:
            return copy_with_proxies(value, copies)
        return proxy_for(value)

    # The copy is registered before its globals and cells are filled, as they may lead back to it.
    new_globals = {**function.__globals__, "__builtins__": {**vars(builtins), "len": traced_len}}
    old_cells = function.__closure__ or ()
    new_cells = tuple(types.CellType() if _needs_new_cell(cell) else cell for cell in old_cells)
    copy = types.FunctionType(
        function.__code__, new_globals, None, function.__defaults__, new_cells
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    copies[function] = copy

    for name in function.__globals__.keys() & _global_names(function.__code__, "LOAD_GLOBAL"):
        new_globals[name] = replacement(new_globals[name])
    for new_cell, old_cell in zip(new_cells, old_cells, strict=True):
        if new_cell is not old_cell:
            new_cell.cell_contents = replacement(old_cell.cell_contents)
    return copy


def captured_values(function: Callable) -> list[Any]:
    """Return what the function, and those of its module that it refers to, read from outside.

    These values are built into the graph, so it is out of date once one of them is replaced.
    """
    captured: list[Any] = []
    functions = [inspect.unwrap(function)]
    for current in functions:  # The list grows as more functions are found.
        if not isinstance(current, types.FunctionType):
            continue
        names = sorted(_global_names(current.__code__, "LOAD_GLOBAL"))
        values = [current.__globals__.get(name) for name in names]
        values += [_cell_value(cell) for cell in current.__closure__ or ()]
        captured += values
        for callee in map(inspect.unwrap, filter(callable, values)):
            in_same_module = inspect.isfunction(callee) and callee.__module__ == current.__module__
            if in_same_module and callee not in functions:
                functions.append(callee)
    return captured


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType, opname: str) -> frozenset[str]:
    """Return the globals that the code, or code nested in it, uses with this bytecode instruction.

    `code.co_names` would not do, since it also lists the names of attributes.
    """
    instructions = dis.get_instructions(code)
    names = {instruction.argval for instruction in instructions if instruction.opname == opname}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _global_names(constant, opname)
    return frozenset(names)


def _cell_value(cell: types.CellType) -> Any:
    """Return the value of a closure's variable, or None if it has not been assigned yet."""
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _needs_new_cell(cell: types.CellType) -> bool:
    """Say whether a closure's variable may have to be replaced in the copy.

    Every other cell stays shared with the original, so that a `nonlocal` assignment reaches it.
    """
    value = _cell_value(cell)
    return isinstance(value, types.FunctionType) or proxy_for(value) is not value
