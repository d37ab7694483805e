"""Load a sentence-transformers model for export: an embedder, or a CrossEncoder that reranks."""

from dataclasses import replace
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from ndspark.ml.hub.exporting import from_transformers, samples, sentence_parts, tokens
from ndspark.ml.hub.exporting.checkpoint import Checkpoint
from ndspark.ml.hub.exporting.loaded import ExportableModel, Tensors
from ndspark.ml.hub.exporting.samples import Row
from ndspark.ml.hub.text import FIELDS, TextPrep
from ndspark.ml.tasks import Embedding, SingleLabelClassification, Task
from ndspark.spark_ext.errors import UserError

_UNLIMITED_LENGTH = 10**30  # transformers writes "no limit" as a number of this size.


def load(
    checkpoint: Checkpoint, task: Task | None, preprocessor: Checkpoint | None
) -> ExportableModel:
    """Load the model for the one task that it has."""
    is_reranker = checkpoint.is_reranker
    if is_reranker and _needs_only_its_network(checkpoint, task, preprocessor):
        return from_transformers.load(checkpoint.encoder, task, preprocessor)
    _check_options(is_reranker, task, preprocessor)
    if is_reranker:
        activation = sentence_parts.load_activation(checkpoint)  # It must be one of torch's.
        model, missing_weights = _load_model(CrossEncoder, checkpoint)
        loaded = _describe_reranker(model, model.activation_fn if len(model) > 1 else activation)
    else:
        model, missing_weights = _load_model(SentenceTransformer, checkpoint)
        loaded = _describe_embedder(model)
    return replace(loaded, missing_weights=missing_weights)


def of_module(model: Any, task: Task | None, preprocessor: Checkpoint | None) -> ExportableModel:
    """Describe a `SentenceTransformer` or a `CrossEncoder` that is in memory."""
    if not isinstance(model, SentenceTransformer | CrossEncoder):
        raise UserError("it fits none of ndspark's tasks.")
    if not isinstance(getattr(model[0], "auto_model", None), torch.nn.Module):
        raise UserError(
            f"its first module is a {type(model[0]).__name__}, and ndspark needs a Transformer "
            "with the torch backend."
        )
    is_reranker = isinstance(model, CrossEncoder)
    _check_options(is_reranker, task, preprocessor)
    if is_reranker:
        return _describe_reranker(model, model.activation_fn or torch.nn.Identity())
    return _describe_embedder(model)


def _check_options(is_reranker: bool, task: Task | None, preprocessor: Checkpoint | None) -> None:
    own_task = SingleLabelClassification.name if is_reranker else Embedding.name
    if task is not None and task.name != own_task:
        raise UserError(
            f"the task is {task.name!r}, and this sentence-transformers model can only {own_task}."
        )
    if preprocessor is not None:
        raise UserError(
            "a sentence-transformers model has its tokeniser. Leave out --preprocessor."
        )


def _needs_only_its_network(
    reranker: Checkpoint, task: Task | None, preprocessor: Checkpoint | None
) -> bool:
    """Say whether the user wants a reranker's encoder, or lends a plain classifier a tokeniser."""
    if isinstance(task, Embedding):
        return True
    is_plain = not reranker.modules and str(reranker.activation).endswith(".Identity")
    return is_plain and preprocessor is not None


def _describe_embedder(model: Any) -> ExportableModel:
    text, constants = _describe_text(model, samples.TEXTS[0])

    def run(inputs: Tensors) -> Tensors:
        embedding = model({**constants, **inputs})["sentence_embedding"]
        if model.truncate_dim:
            embedding = embedding[:, : model.truncate_dim]
        return {"embedding": embedding}

    def reference(row: str) -> Tensors:
        return {"embedding": torch.as_tensor(model.encode([row], show_progress_bar=False))}

    skips_prompt = any(not getattr(module, "include_prompt", True) for module in model)
    card = sentence_parts.embedder_card(text, skips_prompt, model.prompts, model.similarity_fn_name)
    return ExportableModel(card, model, run, reference)


def _describe_reranker(model: Any, activation: Any) -> ExportableModel:
    text, constants = _describe_text(model, samples.TEXTS[:2])
    network = model[0].auto_model
    from_transformers.agree_on_pad_token(network.config, text)
    if len(model) > 1:  # Later modules give the scores, so the network's class names do not apply.
        settings = {"id2label": {index: f"LABEL_{index}" for index in range(model.num_labels)}}
    else:
        settings = network.config.to_dict()
    card = sentence_parts.reranker_card(text, settings, model[-1] if len(model) > 1 else activation)

    def run(inputs: Tensors) -> Tensors:
        return {"logits": activation(model({**constants, **inputs})["scores"])}

    def reference(pair: Row) -> Tensors:
        scores = model.predict([pair], show_progress_bar=False)
        return {"logits": torch.as_tensor(scores).reshape(1, -1)}

    weights = model if len(model) > 1 else network
    return ExportableModel(card, weights, run, reference, pairs_only=True)


def _load_model(model_class: Any, checkpoint: Checkpoint) -> tuple[Any, tuple[str, ...]]:
    """Return the library's model, and the names of the encoder's weights that it lacks."""
    encoder_files = checkpoint.encoder
    from_transformers.check_built_in(encoder_files)
    if not tokens.present(encoder_files):
        raise UserError(f"it has no tokeniser. Save the whole {model_class.__name__} again.")
    model = model_class(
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


def _describe_text(model: Any, example_row: Row) -> tuple[TextPrep, Tensors]:
    """Return the model's text preprocessing, and what its modules get beside the tokens.

    Those are values that no text changes, such as the prompt's length.
    """
    encoder = model[0].auto_model
    length = sentence_parts.chosen_length(model[0].processing_kwargs) or model.max_seq_length
    limit = tokens.limit(length, tokens.positions(encoder))
    model.max_seq_length = limit or _UNLIMITED_LENGTH
    prompt = model.prompts.get(model.default_prompt_name) or ""

    def tokenize(row: Row) -> Any:
        return model.preprocess([row], prompt=prompt or None)

    example = tokenize(example_row)
    text = tokens.describe(
        model.tokenizer,
        tokenize,
        inputs=from_transformers.accepted_inputs(encoder, example),
        limit=limit,
        prompt=prompt,
        pairs=isinstance(example_row, tuple),
    )
    return text, {name: value for name, value in example.items() if name not in FIELDS}
