"""Pickle the user's `eval_func`, so that executors can run it without having its source files.

cloudpickle stores a function from an importable module by reference: only the names of the module
and the function are sent, and the executor imports them. That fails for a script that exists only
on the driver, and for the helper modules that the script imports. So those modules are registered
to be pickled by value, which puts their code in the pickle. Installed packages are still pickled by
reference, since executors have them too.
"""

import functools
import inspect
import pickle
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

from pyspark import cloudpickle

from ndspark.spark_ext.errors import UserError


def pickle_with_local_modules(function: Any) -> bytes:
    """Pickle a callable, with the code that it uses from modules in or under its own folder."""
    modules = _local_modules(function)
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(function)
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(
            f"eval_func cannot be sent to executors: {error}. "
            "Open sessions and files inside it, not around it."
        ) from None
    finally:
        # The registry is global, and would change how the user's own UDFs are pickled.
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _local_modules(function: Any) -> set[ModuleType]:
    """Return the imported modules that lie in the function's folder, and are not yet registered."""
    source_file = _source_file(function)
    if (
        not source_file
    ):  # It was defined in a notebook, for example, and is pickled by value anyway.
        return set()
    folder = Path(source_file).parent
    installed_folders = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = set()
    for name, module in sys.modules.copy().items():
        if name in registered or not isinstance(module, ModuleType):
            continue
        file = vars(module).get("__file__")  # `getattr` would make a lazy module import its parts.
        if not isinstance(file, str) or not file.endswith(".py"):
            continue
        is_ndspark = module.__name__.partition(".")[0] == "ndspark"
        if is_ndspark or "site-packages" in file or file.startswith(installed_folders):
            continue
        # cloudpickle refuses to register a module that is not imported under its own name.
        if Path(file).is_relative_to(folder) and module.__name__ in sys.modules:
            modules.add(module)
    return modules


def _source_file(function: Any) -> str | None:
    """Return the file that defines a function, a partial's function, or a callable's class."""
    if isinstance(function, functools.partial):
        function = function.func
    namespace = getattr(function, "__globals__", None)
    if not namespace:
        namespace = getattr(inspect.getmodule(function), "__dict__", {})
    return namespace.get("__file__")
