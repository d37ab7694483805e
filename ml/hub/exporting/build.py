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
from ndspark.ml.hub.exporting.checkpoint import Checkpoint
from ndspark.ml.hub.library_messages import first_line
from ndspark.ml.tasks import Embedding, Task
from ndspark.spark_ext.errors import UserError, require
from ndspark.spark_ext.redaction import redact

_DATA_DEPENDENT_ERROR = "GuardOnDataDependentSymNode"  # Importing the class would import torch.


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
            model = loading.load_model(checkpoint.graph)
            if preprocessor_files is None and foreign.has_preprocessing(checkpoint):
                return foreign.add_card(model, task, checkpoint, is_own_folder=True)
            return foreign.add_card(model, task, preprocessor_files)
        checkpoint.check()
        for module in ("torch", "onnxscript", checkpoint.library):
            require(module, "hub")
        from ndspark.ml.hub.exporting import trace  # It imports torch.

        # Each library has a module from_LIBRARY in this package, with a function `load`.
        loader = importlib.import_module(f"{__package__}.from_{checkpoint.library}")
        loaded = loader.load(checkpoint, task, preprocessor_files)
        embeds_text = isinstance(loaded.card.task, Embedding) and loaded.card.text
        if embeds_text and preprocessor_files and preprocessor_files.is_sentence_embedder:
            from ndspark.ml.hub.exporting import sentence_parts

            loaded = sentence_parts.lend_to(loaded, preprocessor_files)
        model, card = trace.export(loaded)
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
        yield settings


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
                "tracing cannot follow. Make its ONNX with another tool, and give that file "
                "this model's preprocessing with --preprocessor."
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
