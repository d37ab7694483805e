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
from typing import Any

import onnx

from ndspark.ml.graph.model import loading
from ndspark.ml.hub import origins
from ndspark.ml.hub.exporting import foreign, preprocessors
from ndspark.ml.hub.exporting.checkpoint import Checkpoint
from ndspark.ml.hub.library_messages import first_line
from ndspark.ml.tasks import Task
from ndspark.spark_ext.errors import UserError, require
from ndspark.spark_ext.redaction import redact

_DATA_DEPENDENT_ERROR = "GuardOnDataDependentSymNode"  # Importing the class would import torch.


def from_origin(origin: origins.Origin, task: Task | None, preprocessor: Any) -> onnx.ModelProto:
    """Export the model at `origin`, with the preprocessing of `preprocessor` if one is given."""
    is_on_hub = isinstance(origin, origins.HubOrigin)
    if is_on_hub:
        require("torch", "hub")  # Name a missing extra before the download, and not after it.
        _refuse_before_download(origin, task)
    with (
        _fetch(origin) as checkpoint,
        preprocessors.fetch(preprocessor) as preprocessor_files,
        _quiet_with_short_errors(origin.name),
    ):
        if checkpoint.graph:
            model = loading.load_model(checkpoint.graph)
            if preprocessor_files is None and preprocessors.has_preprocessing(checkpoint):
                return foreign.add_card(model, task, checkpoint, is_own_folder=True)
            return foreign.add_card(model, task, preprocessor_files)
        _refuse_speech_and_generation(checkpoint, task)
        checkpoint.check()
        for module in ("torch", "onnxscript", checkpoint.library):
            require(module, "hub")
        from ndspark.ml.hub.exporting import trace  # It imports torch.

        # Each library has a module from_LIBRARY in this package, with a function `load`.
        loader = importlib.import_module(f"{__package__}.from_{checkpoint.library}")
        loaded = loader.load(checkpoint, task, preprocessor_files)
        model, card = trace.export(preprocessors.lend_pooling(loaded, preprocessor_files))
    replace(card, source=origin.revision if is_on_hub else None).write(model)
    return model


def _refuse_before_download(origin: Any, task: Task | None) -> None:
    """Refuse speech and generation by their settings, unless the repository has only ONNX."""
    with _fetch(origin, weights=False) as settings:
        try:
            _refuse_speech_and_generation(settings, task)
        except UserError as error:
            if not origin.has_only_onnx():
                raise UserError(f"cannot export {origin.name}: {error}") from None


def _refuse_speech_and_generation(checkpoint: Checkpoint, task: Task | None) -> None:
    config = checkpoint.read()
    if "model_type" in config and not checkpoint.modules:
        for module in ("torch", "transformers"):
            require(module, "hub")
        from ndspark.ml.hub.exporting import transformers_tasks

        transformers_tasks.refuse_speech_and_generation(config, task)


def from_module(
    source: Any, task: Task | None, preprocessor: Any, class_count: int | None, example: Any
) -> onnx.ModelProto:
    """Export a torch module that is in memory, or the one in a transformers pipeline."""
    require("onnxscript", "hub")
    from ndspark.ml.hub.exporting import from_object  # It imports torch.

    with _quiet_with_short_errors(from_object.name_of(source)):
        return from_object.export(source, task, preprocessor, class_count, example)


def from_onnx(source: loading.ModelSource, task: Task | None, preprocessor: Any) -> onnx.ModelProto:
    """Return a copy of an ONNX model whose card has this task, this preprocessing or both."""
    model = loading.load_model(source)
    if model is source:
        model = onnx.ModelProto()
        model.CopyFrom(source)
    name = "the model" if isinstance(source, bytes | onnx.ModelProto) else str(source)
    with preprocessors.fetch(preprocessor) as preprocessor_files, _quiet_with_short_errors(name):
        return foreign.add_card(model, task, preprocessor_files)


@contextmanager
def _fetch(origin: origins.Origin, *, weights: bool = True) -> Iterator[Checkpoint]:
    """Put a source's files in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        origin.fetch(Path(folder), weights=weights)
        yield Checkpoint(Path(folder), origin.name)


@contextmanager
def _quiet_with_short_errors(name: str) -> Iterator[None]:
    """Silence the libraries, which log pages even on success, and cut any error to one line.

    `name` is that of the model.
    """
    if sys.stderr.isatty():
        print(redact(f"Exporting {name}"), file=sys.stderr)
    disabled_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    except UserError as error:
        raise UserError(f"cannot export {name}: {error}") from None
    except Exception as error:  # A model's own code may raise anything.
        cause = _root_cause(error)
        if type(cause).__name__ == _DATA_DEPENDENT_ERROR:
            raise UserError(
                f"cannot export {name}: its code branches on the values of its inputs, which "
                "tracing cannot follow. In your own code, use torch.where or torch.cond. Otherwise "
                "make its ONNX with another tool, and give that file this model's preprocessing "
                "with --preprocessor."
            ) from error
        raise UserError(
            f"cannot export {name}: {type(cause).__name__}: {first_line(cause)}."
        ) from error
    finally:
        logging.disable(disabled_level)


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error
