"""A job's `--help`, which shows what each flag takes as a word, and never as a Python type."""

import typing
from typing import Any

from typer.core import TyperCommand

_WIDEST_USAGE = 26  # A longer flag, with its value, gets a line of its own above its meaning.


class JobCommand(TyperCommand):
    """A command all of whose values have a metavar. One that a job does not give is worked out."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        types = typing.get_type_hints(self.callback)
        for parameter in self.params:
            if parameter.metavar is None and not getattr(parameter, "is_flag", False):
                parameter.metavar = _metavar(parameter, types[parameter.name])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [one for one in self.params if not _is_option(one)]
        return [*map(_usage, arguments), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            title = "Options" if _is_option(parameter) else "Arguments"
            sections.setdefault(title, []).append((_usage(parameter), _meaning(parameter)))
        for title, rows in sorted(sections.items()):
            with formatter.section(title):
                formatter.write_dl(rows, col_max=_WIDEST_USAGE)


def _is_option(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "option")


def _metavar(parameter: Any, annotation: Any) -> str:
    """Return the choices of a value, or N for a whole number, or else the last word of its name."""
    if not _is_option(parameter):
        return str(parameter.name).upper()
    for one_type in (annotation, *typing.get_args(annotation)):
        if typing.get_origin(one_type) is typing.Literal:
            return "|".join(typing.get_args(one_type))
        if one_type in (int, float):
            return "N" if one_type is int else "NUMBER"
    return str(parameter.opts[0]).rpartition("-")[2].upper()


def _usage(parameter: Any) -> str:
    if _is_option(parameter):
        return f"{', '.join(parameter.opts)} {parameter.metavar or ''}".strip()
    return str(parameter.metavar) if parameter.required else f"[{parameter.metavar}]"


def _meaning(parameter: Any) -> str:
    """Return a parameter's help, with its default if that is more than being left out."""
    text = parameter.help or ""
    if parameter.required:
        return f"{text} Required." if _is_option(parameter) else text
    if parameter.default is None or parameter.default is False:
        return text
    return f"{text} Default: {parameter.default}."
