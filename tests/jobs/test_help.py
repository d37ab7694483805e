"""`--help`, for every command and flag that there is."""

import pkgutil
import re
import typing

import pytest
import typer

from ndspark.jobs import commands
from ndspark.jobs.cli import application

NAMES = [module.name for module in pkgutil.iter_modules(commands.__path__)]
PYTHON_TYPE = re.compile(
    r"<[^>]*>|\b(bool|str|int|float range|None|True|False|list\[)\b|[{]\w+[}] "
)


@pytest.mark.parametrize("name", NAMES)
def test_every_value_is_shown_as_a_word_and_explained(cli, name):
    shown = cli(name, "--help")
    assert shown.code == 0
    assert not PYTHON_TYPE.search(shown.out)
    command = typer.main.get_command(application([name])).commands[name]
    types = typing.get_type_hints(command.callback)
    for parameter in command.params:
        assert parameter.help, f"{parameter.name} is not explained"
        if parameter.param_type_name == "option":
            flags = re.escape(", ".join(parameter.opts))
            (value,) = re.findall(rf"(?m)^  {flags}( \S+)?(?:  |$)", shown.out)
            assert bool(value) == (types[parameter.name] is not bool), parameter.name


def test_choices_numbers_and_defaults(cli):
    text = " ".join(cli("ingest", "--help").out.split())
    assert text.startswith("Usage: ndspark ingest SOURCE TABLE [OPTIONS]")
    for shown in ("--decimal .|, The", "--skip-rows N The", "--path-column COLUMN The"):
        assert shown in text
    assert "error, append or overwrite. Default: error." in text
    assert text.count("Default:") == 1


def test_the_list_of_commands_gives_each_one_a_whole_sentence(cli):
    shown = cli("--help").out
    assert all(re.search(rf"(?m)^  {name} ", shown) for name in NAMES)
    assert not PYTHON_TYPE.search(shown)
    assert "by pruning, low rank, precision and distillation." in " ".join(shown.split())
