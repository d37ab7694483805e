"""Turn a source into an ONNX model with a card, or into a short message that says why not."""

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
from ndspark.ml.hub.exporting.checkpoint import Checkpoint, ExportWarning
from ndspark.ml.tasks import Task
from ndspark.spark_ext.errors import UserError, require


def from_origin(
    origin: origins.Origin, task: Task | None, preprocessor: origins.Origin | None
) -> onnx.ModelProto:
    """Export the model at `origin`, with the preprocessing of `preprocessor` if one is given."""
    is_on_hub = isinstance(origin, origins.HubOrigin)
    if is_on_hub:
        require("torch", "hub")  # Name a missing extra before the download, and not after it.
    with (
        _fetch(origin) as checkpoint,
        _fetch_preprocessor(preprocessor) as preprocessor_files,
        _quiet_with_short_errors(origin.name),
    ):
        if checkpoint.graph:
            if foreign.has_preprocessing(checkpoint) and preprocessor_files is None:
                preprocessor_files = checkpoint
            return foreign.add_card(loading.load_model(checkpoint.graph), task, preprocessor_files)
        checkpoint.check()
        for module in ("torch", "onnxscript", checkpoint.library):
            require(module, "hub")
        from ndspark.ml.hub.exporting import trace  # It imports torch.

        # Each library has a module from_LIBRARY in this package, with a function `load`.
        loader = importlib.import_module(f"{__package__}.from_{checkpoint.library}")
        model, card = trace.export(loader.load(checkpoint, task, preprocessor_files))
    replace(card, source=origin.revision if is_on_hub else None).write(model)
    return model


def from_onnx(
    source: loading.ModelSource, task: Task | None, preprocessor: origins.Origin | None
) -> onnx.ModelProto:
    """Return a copy of an ONNX model whose card has this task, this preprocessing or both."""
    model = loading.load_model(source)
    if model is source:
        model = onnx.ModelProto()
        model.CopyFrom(source)
    name = "the model" if isinstance(source, bytes | onnx.ModelProto) else str(source)
    with _fetch_preprocessor(preprocessor) as preprocessor_files, _quiet_with_short_errors(name):
        return foreign.add_card(model, task, preprocessor_files)


@contextmanager
def _fetch(origin: origins.Origin, *, weights: bool = True) -> Iterator[Checkpoint]:
    """Put a source's files in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        origin.fetch(Path(folder), weights=weights)
        yield Checkpoint(Path(folder), origin.name)


@contextmanager
def _fetch_preprocessor(origin: origins.Origin | None) -> Iterator[Checkpoint | None]:
    """Fetch the files of a source that only lends its preprocessing, if possible no weights."""
    if origin is None:
        yield None
        return
    with _fetch(origin, weights=False) as settings:
        if not settings.has("modules.json"):
            yield settings
            return
    # That file marks a sentence-transformers model, which can only be loaded whole.
    with _fetch(origin) as checkpoint:
        yield checkpoint


@contextmanager
def _quiet_with_short_errors(name: str) -> Iterator[None]:
    """Silence the libraries, which log pages even on success, and cut any error to one line.

    Only our own warnings, of the class `ExportWarning`, are passed on. `name` is that of the model.
    """
    if sys.stderr.isatty():
        print(f"Exporting {name}", file=sys.stderr)
    disabled_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(record=True) as caught,
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", ExportWarning)
            yield
    except UserError as error:
        raise UserError(f"cannot export {name}: {error}") from None
    except Exception as error:  # A model's own code may raise anything.
        cause = _root_cause(error)
        raise UserError(
            f"cannot export {name}: {type(cause).__name__}: {origins.first_line(cause)}."
        ) from error
    finally:
        logging.disable(disabled_level)
    for warning in caught:
        if warning.category is ExportWarning:
            warnings.warn(f"{name}: {warning.message}", stacklevel=1)


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error
