"""Load a sentence-transformers model, with its pooling and whatever follows that."""

from typing import Any

import numpy as np
import onnx
import torch
from sentence_transformers import SentenceTransformer

from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import from_transformers, samples, tokens, trace
from ndspark.ml.hub.exporting.checkpoint import Checkpoint
from ndspark.ml.hub.exporting.loaded import Loaded, Tensors
from ndspark.ml.hub.text import FIELDS
from ndspark.ml.tasks import Embedding, Task
from ndspark.spark_ext.errors import UserError


def load(checkpoint: Checkpoint, task: Task | None, giver: Checkpoint | None) -> Loaded:
    if task is not None and not isinstance(task, Embedding):
        raise UserError(
            f"the task is {task.name!r}, and a sentence-transformers model can only embed."
        )
    if giver is not None:
        raise UserError(
            "a sentence-transformers model has its tokeniser. Leave out --preprocessor."
        )
    first = checkpoint.read("modules.json")[0]
    if not first["type"].endswith(".Transformer"):
        raise UserError(f"its first module is {first['type']}, and ndspark needs a Transformer.")
    inner = Checkpoint(checkpoint.folder / first["path"])
    from_transformers.refuse_own_code(inner)
    if not tokens.present(inner):
        raise UserError("it has no tokeniser. Save the whole SentenceTransformer again.")
    model = SentenceTransformer(
        str(checkpoint.folder),
        device="cpu",
        trust_remote_code=False,
        local_files_only=True,
        model_kwargs=dict(from_transformers.LOADING),
    ).eval()
    # Its loader does not say which weights were absent, so ask transformers'.
    encoder = model[0].auto_model
    _, missing = from_transformers.pretrained(type(encoder), inner, encoder.config)
    from_transformers.poison(encoder, missing)

    model.max_seq_length = tokens.limit(model.max_seq_length, tokens.positions(encoder)) or 10**30
    prompt = model.prompts.get(model.default_prompt_name) or ""

    def tokenize(text: str) -> Any:
        return model.preprocess([text], prompt=prompt or None)

    features = tokenize(samples.TEXTS[0])
    prep = tokens.describe(
        model.tokenizer,
        tokenize,
        inputs=from_transformers.taken(encoder, features),
        limit=tokens.limit(model.max_seq_length),
        prompt=prompt,
        pairs=False,
    )
    constants = {name: value for name, value in features.items() if name not in FIELDS}

    def run(inputs: Tensors) -> Tensors:
        found = {**constants, **inputs}
        for module in list(model)["token_embeddings" in inputs :]:  # given those, only pool them
            found = module(found)
        embedding = found["sentence_embedding"]
        return {
            "embedding": embedding[:, : model.truncate_dim] if model.truncate_dim else embedding
        }

    def reference(text: str) -> Tensors:
        return {"embedding": torch.as_tensor(model.encode([text], show_progress_bar=False))}

    return Loaded(Card(Embedding.name, text=prep), model, run, reference, missing)


def pooling_graph(loaded: Loaded) -> onnx.ModelProto:
    """Return what follows the encoder: `token_embeddings` and `attention_mask` to `embedding`."""
    width = loaded.model[0].get_embedding_dimension()
    example = {
        "token_embeddings": np.ones((2, 30, width), np.float32),
        "attention_mask": np.ones((2, 30), np.int64),
    }
    axes = {name: {0: "batch", 1: "length"} for name in example}
    return trace.trace(loaded.model, loaded.run, example, axes, ["embedding"])
