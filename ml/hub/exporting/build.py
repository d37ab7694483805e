"""From a source's files to a model with its card, or to a short message that says why not."""

import importlib
import io
import logging
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path

import onnx

from ndspark.ml.graph.model import loading
from ndspark.ml.hub import origins
from ndspark.ml.hub.exporting import foreign
from ndspark.ml.hub.exporting.checkpoint import Caution, Checkpoint
from ndspark.ml.tasks import Task
from ndspark.spark_ext.errors import UserError, require


def from_origin(
    origin: origins.Origin, task: Task | None, giver: origins.Origin | None
) -> onnx.ModelProto:
    """Export what `origin` holds, with the preprocessing of `giver` if there is one."""
    on_hub = isinstance(origin, origins.Hub)
    if on_hub:
        require("torch", "hub")  # before the download
    with _fetched(origin) as checkpoint, _preprocessor(giver) as given, _explained(origin.name):
        if checkpoint.graph:
            own = checkpoint if foreign.preprocesses(checkpoint) else None
            model = loading.load_model(checkpoint.graph)
            return foreign.attach(model, task, given or own)
        checkpoint.check()
        for module in ("torch", "onnxscript", checkpoint.library):
            require(module, "hub")
        from ndspark.ml.hub.exporting import trace

        loader = importlib.import_module(f"{__package__}.from_{checkpoint.library}")
        model, card = trace.export(loader.load(checkpoint, task, given))
    replace(card, source=origin.revision if on_hub else None).write(model)
    return model


def from_onnx(
    source: loading.ModelSource, task: Task | None, giver: origins.Origin | None
) -> onnx.ModelProto:
    """Return a copy of an ONNX model with a task, a preprocessor or both."""
    model = loading.load_model(source)
    if model is source:
        model = onnx.ModelProto()
        model.CopyFrom(source)
    name = "the model" if isinstance(source, bytes | onnx.ModelProto) else str(source)
    with _preprocessor(giver) as given, _explained(name):
        return foreign.attach(model, task, given)


@contextmanager
def _fetched(origin: origins.Origin, *, weights: bool = True) -> Iterator[Checkpoint]:
    with tempfile.TemporaryDirectory() as folder:
        origin.fetch(Path(folder), weights=weights)
        yield Checkpoint(Path(folder), origin.name)


@contextmanager
def _preprocessor(giver: origins.Origin | None) -> Iterator[Checkpoint | None]:
    if giver is None:
        yield None
        return
    with _fetched(giver, weights=False) as settings:
        if not settings.has("modules.json"):
            yield settings
            return
    with _fetched(giver) as whole:  # sentence-transformers loads no part of a model alone
        yield whole


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Silence the libraries, which log pages on success too, and word whatever they raise."""
    if sys.stderr.isatty():
        print(f"Exporting {name}", file=sys.stderr)
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(record=True) as said,
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", Caution)
            yield
    except UserError as error:
        raise UserError(f"cannot export {name}: {error}") from None
    except Exception as error:  # a model's own code may raise anything
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise UserError(
            f"cannot export {name}: {type(cause).__name__}: {origins.first_line(cause)}."
        ) from error
    finally:
        logging.disable(before)
    for warning in said:
        if warning.category is Caution:
            warnings.warn(f"{name}: {warning.message}", stacklevel=1)
