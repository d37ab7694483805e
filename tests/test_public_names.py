"""What is listed here is promised for every later release. Add to it; never change or remove."""

import importlib
import inspect
import json
import subprocess
import sys

import typer

from jobs.cli import application
from tests.servers import ROOT

MODULES = (
    "spark_ext spark_ext.functions ml ml.data ml.torch ml.tf ml.graph ml.graph.image ml.losses "
    "ml.inference ml.metrics compress jobs"
)
PINNED = ROOT / "tests" / "frozen" / "public_names.txt"


def signature(value):
    parameters = inspect.signature(value).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters]
    return str(inspect.Signature(plain))


def public_names():
    for module in map(importlib.import_module, MODULES.split()):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isroutine(value):
                yield path + signature(value)
                continue
            yield path
            if inspect.isclass(value) and not name.endswith("Type"):
                for member in sorted(vars(value)):
                    if member == "__init__" or not member.startswith("_"):
                        found = getattr(value, member, None)
                        yield f"{path}.{member}" + (signature(found) if callable(found) else "")
    for job, command in typer.main.get_command(application([])).commands.items():
        yield " ".join(["ndspark", job, *(parameter.opts[0] for parameter in command.params)])


def test_the_public_names_are_the_pinned_ones():
    assert list(public_names()) == PINNED.read_text().splitlines()


def test_importing_starts_no_jvm_and_loads_no_extra():
    light = [module for module in MODULES.split() if module not in ("ml.torch", "ml.tf")]
    code = f"import json, sys, psutil, {', '.join(light)}\n"
    code += "print(json.dumps([list(sys.modules), len(psutil.Process().children())]))"
    modules, children = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not {"torch", "tensorflow", "av", "deltalake", "delta"} & set(modules)
    assert children == 0


if __name__ == "__main__":  # python -m tests.test_public_names, after adding a name
    PINNED.write_text("\n".join(public_names()) + "\n")
