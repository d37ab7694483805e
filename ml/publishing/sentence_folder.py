"""Write a text embedder as a folder that `SentenceTransformer(folder, backend="onnx")` opens.

All of it comes from the model's graph and card, so it needs neither torch nor the model's source.
The settings have the names that sentence-transformers has read since its ONNX backend came.
"""

import json
import posixpath
from pathlib import Path
from typing import Any

import onnx

from ndspark.ml.graph.model.binding import list_ports, model_inputs, model_outputs
from ndspark.ml.graph.model.weights import Weights
from ndspark.ml.graph.running import runtime
from ndspark.ml.hub import manifest
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import samples
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.publishing import sentence_graph
from ndspark.ml.tasks import Embedding
from ndspark.spark_ext.errors import UserError

_NO_LIMIT = 2**31 - 1
_POOLING_FOLDER = "1_Pooling"
_OTHER_FORMATS = "Use the format onnx or mlflow."


def check(outline: onnx.ModelProto) -> None:
    """Refuse a model that sentence-transformers cannot run."""
    card = Card.of(outline)
    if card is None or card.task_name is None or not card.inputs:
        raise UserError(
            "the format sentence-transformers is for text embedders, and this model lacks a task "
            "or a tokeniser. If it embeds texts, export it with --task embed and --preprocessor."
        )
    if card.task_name != Embedding.name or card.text is None:
        found = "takes photos" if card.text is None else f"has the task {card.task_name!r}"
        raise UserError(
            f"the format sentence-transformers is for text embedders, and this model {found}. "
            + _OTHER_FORMATS
        )
    inputs = model_inputs(outline)
    has_fixed_size = any(
        port.fixed_batch not in (None, 1) or isinstance((port.shape or [None])[-1], int)
        for port in inputs
    )
    if has_fixed_size or {port.name for port in inputs} != set(card.text.inputs):
        raise UserError(
            "sentence-transformers feeds only tokens, in batches of any size and length, and this "
            f"model takes: {list_ports(inputs)}. {_OTHER_FORMATS}"
        )
    outputs = model_outputs(outline)
    if not any(port.name in Embedding.outputs for port in outputs):
        raise UserError(
            f"the model has no output named embedding. It gives: {list_ports(outputs)}. "
            "Export it with --task embed."
        )


def write(model: onnx.ModelProto, folder: Path) -> None:
    """Fill an empty folder, for a model that has passed `check`."""
    card = Card.of(model)
    assert card is not None and card.text is not None
    width = _width(model, card)

    weights = Weights()
    outline = weights.outline(model)
    (folder / manifest.WEIGHTS).parent.mkdir()
    with open(folder / manifest.WEIGHTS, "wb") as stream:
        weights.write_data(outline, stream, posixpath.basename(manifest.WEIGHTS))
    (folder / manifest.ORIGINAL_GRAPH).write_bytes(outline.SerializeToString())
    adapted = sentence_graph.for_backend(outline, card.text, width)
    (folder / "onnx/model.onnx").write_bytes(adapted.SerializeToString())

    (folder / _POOLING_FOLDER).mkdir()
    for name, content in _settings(card, card.text, width).items():
        (folder / name).write_text(json.dumps(content, indent=2, ensure_ascii=False), "utf-8")


def _width(model: onnx.ModelProto, card: Card) -> int:
    """Return how many features an embedding has. If the graph does not say, a run shows it."""
    port = next(port for port in model_outputs(model) if port.name in Embedding.outputs)
    if port.shape and isinstance(port.shape[-1], int):
        return port.shape[-1]
    tokens = samples.feed(card, samples.TEXTS[:1])
    feeds = {port.name: tokens[port.name].astype(port.dtype) for port in model_inputs(model)}
    return int(runtime.make_session(model).run([port.name], feeds)[0].shape[-1])


def _settings(card: Card, text: TextPrep, width: int) -> dict[str, Any]:
    """Return the content of each JSON file, by its path."""
    limit = text.limit or _NO_LIMIT
    modules = {"Transformer": "", "Pooling": _POOLING_FOLDER}
    return {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(modules.items())
        ],
        # The backend needs a type of model that transformers knows, but runs only the graph.
        "config.json": {
            "model_type": "bert",
            "hidden_size": width,
            "num_attention_heads": 1,
            "max_position_embeddings": limit,
        },
        "config_sentence_transformers.json": {
            "model_type": "SentenceTransformer",
            **_prompts(card, text),
            "similarity_fn_name": card.similarity or "cosine",
        },
        "sentence_bert_config.json": {"max_seq_length": limit, "do_lower_case": text.lower},
        f"{_POOLING_FOLDER}/config.json": {
            "word_embedding_dimension": width,
            "pooling_mode_cls_token": True,  # This takes the one vector that each text has.
            "pooling_mode_mean_tokens": False,
        },
        "tokenizer.json": _tokenizer(text),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": list(dict.fromkeys(["input_ids", "attention_mask", *text.inputs])),
            "model_max_length": limit,
            "truncation_side": text.cut_side,
            "padding_side": "right",
            "pad_token": _pad_token(text),
        },
    }


def _prompts(card: Card, text: TextPrep) -> dict[str, Any]:
    # Without a prompt of their own, `encode_query` and `encode_document` would use none at all.
    prompts = dict(card.prompts or dict.fromkeys(("query", "document"), text.prompt))
    if not text.prompt:
        return {"prompts": prompts, "default_prompt_name": None}
    name = next((name for name, prompt in prompts.items() if prompt == text.prompt), "default")
    return {"prompts": prompts | {name: text.prompt}, "default_prompt_name": name}


def _tokenizer(text: TextPrep) -> dict[str, Any]:
    """Return the tokeniser's definition. It strips a text itself, if the model needs that."""
    definition = json.loads(text.tokenizer) | {"padding": None}  # transformers sets its own.
    if text.strip:
        steps = [{"type": "Strip", "strip_left": True, "strip_right": True}]
        if normalizer := definition.get("normalizer"):
            steps += normalizer.get("normalizers", [normalizer])
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return definition


def _pad_token(text: TextPrep) -> str | None:
    """Return the token to pad with. The mask hides it, so any will do.

    transformers picks this token out of every text, as it does an added token. So it must be one of
    those already, or texts that contain it would get other tokens.
    """
    pad_id = text.pads["input_ids"]
    tokens = json.loads(text.tokenizer).get("added_tokens")
    if not tokens:
        return text.load().tokenizer.token(pad_id)
    added = {token["id"]: token["content"] for token in tokens}
    return str(added.get(pad_id, added[min(added)]))
