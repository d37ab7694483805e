"""Write `api.md` from the docstrings of the public names and the commands' flags: `make api`."""

import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import typer

from ndspark.jobs.cli import application

PAGE = Path(__file__).with_name("api.md")
# The public modules, in the page's order. The first only re-exports names from the others.
MODULES = [
    "ndspark",
    "ndspark.spark_ext",
    "ndspark.spark_ext.functions",
    "ndspark.ml.data",
    "ndspark.ml.torch",
    "ndspark.ml.tf",
    "ndspark.ml.graph",
    "ndspark.ml.graph.image",
    "ndspark.ml.losses",
    "ndspark.ml.inference",
    "ndspark.ml.hub",
    "ndspark.ml.serving",
    "ndspark.ml.publishing",
    "ndspark.compress",
]
_INTRODUCTION = """# API reference

`make api` writes this page from the docstrings. What is not listed here is internal.
"""


def _docstring(value: Any) -> str:
    """Return the docstring that was written for this value, or "" if there is none.

    An inherited docstring does not count, and nor does the signature that a dataclass gets as one.
    """
    docstring = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    if not docstring or docstring.startswith(f"{getattr(value, '__name__', '')}("):
        return ""
    return inspect.cleandoc(docstring)


def _signature(value: Any) -> str:
    """Return a callable's parameters without `self` and annotations, or "" for any other value."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):  # It is a constant, a module or a property.
        return ""
    unannotated = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(unannotated))


def _exports(module: ModuleType) -> list[tuple[str, Any]]:
    return [(name, getattr(module, name)) for name in sorted(getattr(module, "__all__", ()))]


def undocumented() -> list[str]:
    """Return the full names of the public values that have no docstring."""
    return [
        f"{module.__name__}.{name}"
        for module in map(importlib.import_module, MODULES[1:])
        for name, value in _exports(module)
        if not _docstring(value)
    ]


def _member_lines(cls: type) -> list[str]:
    """Return a list item for each public member that the class defines, except dataclass fields."""
    names = vars(cls).keys() - getattr(cls, "__dataclass_fields__", {}).keys()
    lines = []
    for name in sorted(names):
        if name.startswith("_"):
            continue
        member = getattr(cls, name, None)
        line = f"- `{name}{_signature(member)}`"
        # A constant has the docstring of its type, which says nothing about the constant.
        can_have_docstring = inspect.isroutine(member) or isinstance(member, property)
        if can_have_docstring and _docstring(member):
            line += ": " + " ".join(_docstring(member).split())
        lines.append(line)
    return lines


def _export_lines(name: str, value: Any) -> Iterator[str]:
    """Yield the section of one public name."""
    # Only Spark calls the constructor and the methods of a type such as `ImageType`.
    is_spark_type = inspect.isclass(value) and name.endswith("Type")
    yield f"### `{name}`\n"
    if not is_spark_type and (signature := _signature(value)):
        yield f"`{name}{signature}`\n"
    yield f"{_docstring(value)}\n"
    if inspect.isclass(value) and not is_spark_type and (members := _member_lines(value)):
        yield "\n".join(members) + "\n"


def _module_lines(module: ModuleType) -> Iterator[str]:
    yield f"## `{module.__name__}`\n\n{_docstring(module)}\n"
    if module.__name__ == "ndspark":
        names = ", ".join(f"`{name}`" for name in sorted(module.__all__))
        yield f"It offers these, which are described below: {names}.\n"
        return
    for name, value in _exports(module):
        yield from _export_lines(name, value)


def _parameter_row(parameter: Any) -> str:
    """Return the table row of a command's flag or positional argument."""
    if parameter.param_type_name == "option":
        usage = f"{parameter.opts[0]} {parameter.metavar or ''}".strip()
    else:
        usage = parameter.metavar or parameter.name
    default = "required" if parameter.required else str(parameter.default or "")
    cells = [f"`{usage}`", default, parameter.help or ""]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _command_lines() -> Iterator[str]:
    yield "## Commands\n"
    group: Any = typer.main.get_command(application([]))
    for name, command in sorted(group.commands.items()):
        yield f"### `ndspark {name}`\n\n{inspect.cleandoc(command.help)}\n"
        if command.params:
            yield "| Argument | Default | Meaning |\n|---|---|---|"
        yield from map(_parameter_row, command.params)
        yield ""


def page() -> str:
    """Return the text of `api.md`."""
    lines = [_INTRODUCTION]
    for name in MODULES:
        lines.extend(_module_lines(importlib.import_module(name)))
    lines.extend(_command_lines())
    return "\n".join(lines).rstrip() + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
    if missing := undocumented():
        raise SystemExit(f"These have no docstring: {', '.join(missing)}")
