"""Load a sentence-transformers model for export: its encoder, its pooling and any later layers."""

from typing import Any

import numpy as np
import onnx
import torch
from sentence_transformers import SentenceTransformer

from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import from_transformers, samples, tokens, trace
from ndspark.ml.hub.exporting.checkpoint import Checkpoint
from ndspark.ml.hub.exporting.loaded import ExportableModel, Tensors
from ndspark.ml.hub.text import FIELDS
from ndspark.ml.tasks import Embedding, Task
from ndspark.spark_ext.errors import UserError

_UNLIMITED_LENGTH = 10**30  # transformers writes "no limit" as a number of this size.


def load(
    checkpoint: Checkpoint, task: Task | None, preprocessor: Checkpoint | None
) -> ExportableModel:
    """Load the model as an embedder. Any other task is refused, and so is a preprocessor."""
    if task is not None and not isinstance(task, Embedding):
        raise UserError(
            f"the task is {task.name!r}, and a sentence-transformers model can only embed."
        )
    if preprocessor is not None:
        raise UserError(
            "a sentence-transformers model has its tokeniser. Leave out --preprocessor."
        )
    model, missing_weights = _load_model(checkpoint)
    encoder = model[0].auto_model
    limit = tokens.limit(model.max_seq_length, tokens.positions(encoder))
    model.max_seq_length = limit or _UNLIMITED_LENGTH
    prompt = model.prompts.get(model.default_prompt_name) or ""

    def tokenize(text: str) -> Any:
        return model.preprocess([text], prompt=prompt or None)

    example = tokenize(samples.TEXTS[0])
    prep = tokens.describe(
        model.tokenizer,
        tokenize,
        inputs=from_transformers.accepted_inputs(encoder, example),
        limit=tokens.limit(model.max_seq_length),
        prompt=prompt,
        pairs=False,
    )
    # Beside the tokens, the modules get values that no text changes, such as the prompt's length.
    constants = {name: value for name, value in example.items() if name not in FIELDS}

    def run(inputs: Tensors) -> Tensors:
        modules = list(model)
        if "token_embeddings" in inputs:  # `pooling_graph` feeds these, and skips the encoder.
            modules = modules[1:]
        features = {**constants, **inputs}
        for module in modules:
            features = module(features)
        embedding = features["sentence_embedding"]
        if model.truncate_dim:
            embedding = embedding[:, : model.truncate_dim]
        return {"embedding": embedding}

    def reference(text: str) -> Tensors:
        return {"embedding": torch.as_tensor(model.encode([text], show_progress_bar=False))}

    return ExportableModel(Card(Embedding.name, text=prep), model, run, reference, missing_weights)


def _load_model(checkpoint: Checkpoint) -> tuple[Any, tuple[str, ...]]:
    """Return the SentenceTransformer, and the names of the encoder's weights that it lacks."""
    first_module = checkpoint.read("modules.json")[0]
    if not first_module["type"].endswith(".Transformer"):
        raise UserError(
            f"its first module is {first_module['type']}, and ndspark needs a Transformer."
        )
    encoder_files = Checkpoint(checkpoint.folder / first_module["path"])
    from_transformers.check_built_in(encoder_files)
    if not tokens.present(encoder_files):
        raise UserError("it has no tokeniser. Save the whole SentenceTransformer again.")
    model = SentenceTransformer(
        str(checkpoint.folder),
        device="cpu",
        trust_remote_code=False,
        local_files_only=True,
        model_kwargs=dict(from_transformers.LOADING_OPTIONS),
    ).eval()
    # sentence-transformers does not say which weights were missing, so load the encoder once more.
    encoder = model[0].auto_model
    _, missing = from_transformers.load_pretrained(type(encoder), encoder_files, encoder.config)
    from_transformers.fill_with_nan(encoder, missing)
    return model, missing


def pooling_graph(loaded: ExportableModel) -> onnx.ModelProto:
    """Trace all that follows the encoder. It takes `token_embeddings` and `attention_mask`."""
    features = loaded.model[0].get_embedding_dimension()
    rows, length = 2, 30  # Any sizes above 1 will do, since both axes stay free.
    example = {
        "token_embeddings": np.ones((rows, length, features), np.float32),
        "attention_mask": np.ones((rows, length), np.int64),
    }
    axes = {name: {0: "batch", 1: "length"} for name in example}
    return trace.trace(loaded.model, loaded.run, example, axes, ["embedding"])
