"""Each call that the release took still binds as it did.

`frozen/public_names.txt` is never written again. `docs/api.md` pins what was added since.
"""

import ast
import functools
import importlib
import inspect
import json
import subprocess
import sys

import pytest
import typer

from docs import reference
from ndspark.jobs.cli import application
from tests.servers import ROOT

LINES = (ROOT / "tests/frozen/public_names.txt").read_text().splitlines()
CALLS = [line for line in LINES if not line.startswith("ndspark ")]
JOBS = [line for line in LINES if line.startswith("ndspark ")]

NEW_DEFAULTS = {
    # None means the exported task's metric, and still accuracy for any other model.
    "ml.inference.evaluate": {"metrics": "None"},
    # None still means "params", except in a cascade.
    "compress.compress": {"budget": "None"},
}
NOW_OPTIONAL = {"ml.inference.evaluate": {"label"}}
# What the release took through **options, which are spelled out now.
SPELLED_OUT = {
    "compress.compress": {
        "score",
        "pre",
        "rows",
        "held_out",
        "progress",
        "shape",
        "include_pre",
        "int8",
        "score_key",
        "max_drop",
    }
}


def released(text):
    """Return a signature, written as the frozen file has it, with its defaults as text."""
    text = text.replace("<class 'float'>", "float").replace("<Flags.Blacklist: 0>", "Blacklist")
    arguments = ast.parse(f"def f{text}: pass").body[0].args
    for defaults in (arguments.defaults, arguments.kw_defaults):
        defaults[:] = [node and ast.Constant(ast.unparse(node)) for node in defaults]
    return inspect.signature(eval(f"lambda {ast.unparse(arguments)}: None"))


def breaks(text, function, name=""):
    """Return how calls that fitted the signature `text` would now fail, or mean something else."""
    old, new = released(text).parameters, inspect.signature(function).parameters
    kinds, found = {parameter.kind for parameter in new.values()}, []
    for place, was in enumerate(old.values()):
        if was.kind in (was.VAR_POSITIONAL, was.VAR_KEYWORD):
            spelled = name in SPELLED_OUT and SPELLED_OUT[name] <= new.keys()
            found += [] if was.kind in kinds or spelled else [f"*{was.name} is gone"]
            continue
        if (now := new.get(was.name)) is None:
            found.append(f"{was.name} is gone")
            continue
        positional = was.kind is was.POSITIONAL_OR_KEYWORD
        if now.kind not in (now.POSITIONAL_OR_KEYWORD, was.kind) or (
            positional and list(new).index(was.name) != place
        ):
            found.append(f"{was.name} has moved")
        default = now.default
        if default is not now.empty:
            default = getattr(default, "__name__", None) or getattr(default, "name", repr(default))
        allowed = default == NEW_DEFAULTS.get(name, {}).get(was.name, was.default)
        if not allowed and default != was.default and was.name not in NOW_OPTIONAL.get(name, ()):
            found.append(f"{was.name} has another default")
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [n for n, p in new.items() if p.default is p.empty and p.kind not in variadic]
    return found + [f"{n} is required" for n in required if n not in old]


def find(path):
    home = max((m for m in reference.MODULES if f"ndspark.{path}".startswith(f"{m}.")), key=len)
    module = importlib.import_module(home)
    name, *members = f"ndspark.{path}".removeprefix(f"{home}.").split(".")
    assert name in module.__all__
    value = getattr(module, name)
    for member in members:
        value = getattr(value, member)
    return value


@pytest.mark.parametrize("line", CALLS, ids=lambda line: line.partition("(")[0])
def test_a_released_call_still_binds(line):
    path, bracket, rest = line.partition("(")
    value = find(path)
    if bracket:
        assert breaks(bracket + rest, value, path) == []


@functools.cache
def commands():
    return typer.main.get_command(application([])).commands


def flag_breaks(words, command):
    flags = {flag for parameter in command.params for flag in parameter.opts}
    places = [p.opts[0] for p in command.params if p.param_type_name == "argument"]
    found = [word for word in words if word not in flags]
    found += [p.opts[0] for p in command.params if p.required and not set(p.opts) & set(words)]
    old_places = [word for word in words if not word.startswith("--")]
    return found + (["order"] if places[: len(old_places)] != old_places else [])


@pytest.mark.parametrize("line", JOBS, ids=lambda line: line.split()[1])
def test_a_released_command_still_has_its_flags(line):
    _, job, *words = line.split()
    assert flag_breaks(words, commands()[job]) == []


@pytest.mark.parametrize(
    ("now", "fault"),
    [
        (lambda a, b=1, c=2, *, k=(), new=0, **more: 0, None),
        (lambda b, a=1, *, k=(), **more: 0, "a has moved"),
        (lambda a, *, b=1, k=(), **more: 0, "b has moved"),
        (lambda a, /, b=1, *, k=(), **more: 0, "a has moved"),
        (lambda a, b=1, *, key=(), **more: 0, "k is gone"),
        (lambda a, b=1.0, *, k=(), **more: 0, "b has another default"),
        (lambda a, b=1, *, k, **more: 0, "k has another default"),
        (lambda a, b=1, *, k=(), new, **more: 0, "new is required"),
        (lambda a, b=1, *, k=(): 0, "*more is gone"),
    ],
)
def test_the_check_tells_an_addition_from_a_break(now, fault):
    found = breaks("(a, b=1, *, k=(), **more)", now)
    assert fault in found if fault else found == []


def test_the_check_notices_a_lost_flag_member_or_order():
    assert flag_breaks(["models", "--gone"], commands()["merge"]) == ["--gone", "--out"]
    assert flag_breaks(["table", "source"], commands()["ingest"]) == ["order"]
    with pytest.raises(AttributeError):
        find("spark_ext.Box2d.gone")


def test_every_public_name_has_a_docstring():
    assert reference.undocumented() == []


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run `make api`"


def test_importing_starts_no_jvm_and_loads_no_extra():
    light = [module for module in reference.MODULES if not module.endswith((".torch", ".tf"))]
    code = f"import json, sys, psutil, {', '.join(light)}\n"
    code += "print(json.dumps([list(sys.modules), len(psutil.Process().children())]))"
    modules, children = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not {"torch", "tensorflow", "av", "deltalake", "delta", "transformers"} & set(modules)
    assert children == 0
