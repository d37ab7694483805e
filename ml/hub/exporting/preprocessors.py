"""Open whatever was given as `preprocessor`: a source's files, an exported model or an object."""

import copy
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from ndspark.ml.graph.model import loading
from ndspark.ml.graph.model.other_formats import libraries_of
from ndspark.ml.hub import origins
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import pictures, tokens
from ndspark.ml.hub.exporting.checkpoint import Checkpoint
from ndspark.ml.tasks import Embedding
from ndspark.spark_ext.errors import UserError, require

if TYPE_CHECKING:  # That module imports torch, which ONNX from elsewhere does not need.
    from ndspark.ml.hub.exporting.loaded import ExportableModel


def has_preprocessing(checkpoint: Checkpoint) -> bool:
    """Say whether a checkpoint has a tokeniser or image preprocessing."""
    is_timm = "architecture" in checkpoint.read()  # timm keeps its preprocessing in config.json.
    has_modules = bool(checkpoint.modules)  # Its tokeniser may be in a module's folder.
    return is_timm or has_modules or tokens.present(checkpoint) or pictures.present(checkpoint)


@contextmanager
def fetch(preprocessor: Any) -> Iterator[Checkpoint | None]:
    """Return an origin's settings, if possible with no weights, or an object in their place."""
    if preprocessor is None:
        yield None
        return
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Checkpoint(Path(folder), "the preprocessor")
        if isinstance(preprocessor, onnx.ModelProto | bytes):
            yield _with_card(checkpoint, preprocessor)
        elif isinstance(preprocessor, origins.OnnxFile):
            yield _with_card(replace(checkpoint, name=preprocessor.name), preprocessor.name)
        elif "ndspark" in libraries_of(preprocessor) and hasattr(preprocessor, "fetch"):
            preprocessor.fetch(checkpoint.folder, weights=False)
            checkpoint = replace(checkpoint, name=preprocessor.name)
            graph = None if has_preprocessing(checkpoint) else checkpoint.graph
            yield _with_card(checkpoint, graph) if graph else checkpoint
        else:
            yield _with_object(checkpoint, preprocessor)


def _with_card(checkpoint: Checkpoint, model: loading.ModelSource) -> Checkpoint:
    card = Card.of(loading.parse_model(model)[0])
    if not card or not card.inputs:
        raise UserError(f"{checkpoint.name} has no tokeniser and no image preprocessing.")
    return replace(checkpoint, card=card)


def _with_object(checkpoint: Checkpoint, value: Any) -> Checkpoint:
    """Hold a copy of an object, since calling a tokeniser changes its settings."""
    libraries = libraries_of(value)
    if "transformers" in libraries:
        if hasattr(value, "model_max_length"):
            return replace(checkpoint, tokenizer=copy.deepcopy(value))
        # A processor may hold an image processor beside a tokeniser for its model's answers.
        transform = getattr(value, "image_processor", value)
        if hasattr(transform, "preprocess") and hasattr(transform, "to_dict"):
            return replace(checkpoint, image_transform=transform)
    elif "tokenizers" in libraries:
        return replace(checkpoint, tokenizer=_as_transformers_tokenizer(value))
    elif isinstance(value, Mapping) or ("torchvision" in libraries and callable(value)):
        return replace(checkpoint, image_transform=value)
    raise UserError(
        f"preprocessor is a {type(value).__name__}, whose steps ndspark cannot store in a model. "
        "Expected a hub name, a folder, an exported model, a tokeniser, an image processor, a "
        "torchvision Compose, or timm's data config as a dict."
    )


def _as_transformers_tokenizer(tokenizer: Any) -> Any:
    """Wrap a tokeniser of the tokenizers library, with the limit and the padding that it has."""
    settings = {}
    if truncation := tokenizer.truncation:
        settings["model_max_length"] = truncation["max_length"]
        settings["truncation_side"] = truncation["direction"]
    if padding := tokenizer.padding:
        settings["pad_token"] = tokenizer.id_to_token(padding["pad_id"])
    wrapper = require("transformers", "hub").PreTrainedTokenizerFast
    return wrapper(tokenizer_object=copy.deepcopy(tokenizer), **settings)


def lend_pooling(loaded: "ExportableModel", preprocessor: Checkpoint | None) -> "ExportableModel":
    """Pool a text encoder as its preprocessor does, if that is a sentence-transformers model."""
    embeds_text = isinstance(loaded.card.task, Embedding) and loaded.card.text
    if not (embeds_text and preprocessor and preprocessor.is_sentence_embedder):
        return loaded
    from ndspark.ml.hub.exporting import sentence_parts

    return sentence_parts.lend_to(loaded, preprocessor)
