"""Read all that a sentence-transformers folder puts around its encoder, for use with another one.

The library loads a model only together with its encoder's weights, which a folder that holds ONNX
lacks. So the settings are read here, and the library loads just the modules that follow.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import torch
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from sentence_transformers.util import import_from_string

from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import from_transformers, rewrites, tokens, trace
from ndspark.ml.hub.exporting.checkpoint import SENTENCE_SETTINGS, Checkpoint
from ndspark.ml.hub.exporting.loaded import ExportableModel, Tensors
from ndspark.ml.hub.exporting.samples import Row
from ndspark.ml.hub.text import TextPrep
from ndspark.ml.tasks import Embedding, Regression, SingleLabelClassification
from ndspark.ml.tasks.regression import SigmoidRegression
from ndspark.spark_ext.errors import UserError

_EXAMPLE_ROWS, _EXAMPLE_LENGTH = 2, 30  # Any sizes above 1 will do, since both axes stay free.


@dataclass(frozen=True)
class SentenceParts:
    """The preprocessing of a sentence-transformers model, and what follows its encoder."""

    checkpoint: Checkpoint
    card: Card

    tokenize: tokens.Tokenize
    """transformers' own tokenisation of a row, with the model's prompt."""

    prompt_length: int
    """How many tokens at the start of each row belong to the prompt."""

    @classmethod
    def read(
        cls, checkpoint: Checkpoint, input_names: Collection[str], positions: int | None
    ) -> "SentenceParts":
        """Read a folder's parts, for an encoder that has these inputs and this many positions."""
        text, tokenize, prompt_length = _read_text(checkpoint, input_names, positions)
        if not checkpoint.is_reranker:
            configs = [checkpoint.read(f"{m['path']}/config.json") for m in checkpoint.modules[1:]]
            skips_prompt = any(not config.get("include_prompt", True) for config in configs)
            settings = checkpoint.read(SENTENCE_SETTINGS)
            card = embedder_card(
                text, skips_prompt, settings.get("prompts"), settings.get("similarity_fn_name")
            )
            return cls(checkpoint, card, tokenize, prompt_length)
        card = reranker_card(text, checkpoint.encoder.read(), load_activation(checkpoint))
        return cls(checkpoint, card, tokenize, prompt_length)

    @property
    def truncate_dim(self) -> int | None:
        """How many of the embedding's features are kept, if not all."""
        return self.checkpoint.read(SENTENCE_SETTINGS).get("truncate_dim")

    @property
    def changes_pooled_output(self) -> bool:
        """Whether it has settings that other exporters leave out of their `sentence_embedding`."""
        return bool(self.truncate_dim or (self.card.pooling_skips_prompt and self.prompt_length))

    @property
    def _later_modules(self) -> list[dict[str, Any]]:
        return self.checkpoint.modules[1:]

    def load_pooling(self) -> tuple[torch.nn.Sequential, Callable[[Tensors], Tensors]]:
        """Return the modules that follow the encoder, and the function that embeds with them.

        That function takes `token_embeddings` and `attention_mask`.
        """
        self.checkpoint.check_modules(self._later_modules)
        folder = str(self.checkpoint.folder)
        layers = torch.nn.Sequential()
        for module in self._later_modules:
            module_class = import_from_string(module["type"])
            layers.append(module_class.load(folder, module["path"], local_files_only=True))
        if not len(layers) or not isinstance(layers[0], Pooling):
            raise UserError(
                f"in {self.checkpoint.name}, no Pooling follows the encoder, so its last hidden "
                "states are not enough to embed with. Export from the model's safetensors."
            )
        truncate_dim = self.truncate_dim

        def pool(inputs: Tensors) -> Tensors:
            features = layers({**inputs, "prompt_length": self.prompt_length})
            return {"embedding": features["sentence_embedding"][:, :truncate_dim]}

        return layers.float().eval(), pool

    def pooling_graph(self) -> onnx.ModelProto:
        """Trace the function that `load_pooling` returns."""
        layers, pool = self.load_pooling()
        rewrites.make_traceable(layers)
        shape = (_EXAMPLE_ROWS, _EXAMPLE_LENGTH)
        example = {
            "token_embeddings": np.ones((*shape, layers[0].embedding_dimension), np.float32),
            "attention_mask": np.ones(shape, np.int64),
        }
        axes = {name: {0: "batch", 1: "length"} for name in example}
        return trace.trace(layers, pool, example, axes, ["embedding"])

    def activation_graph(self) -> onnx.ModelProto | None:
        """Trace a reranker's activation, from `raw_scores` to `logits`, unless it does nothing."""
        if self._later_modules:
            raise UserError(
                f"{self.checkpoint.name} computes its scores in modules after its network. "
                "Export from the model's safetensors."
            )
        activation = load_activation(self.checkpoint)
        if isinstance(activation, torch.nn.Identity):
            return None
        shape = (_EXAMPLE_ROWS, _score_count(self.checkpoint))
        return trace.trace(
            activation,
            lambda inputs: {"logits": activation(inputs["raw_scores"])},
            {"raw_scores": np.ones(shape, np.float32)},
            {"raw_scores": {0: "batch"}},
            ["logits"],
        )


def embedder_card(
    text: TextPrep, skips_prompt: bool, prompts: dict[str, str] | None, similarity: str | None
) -> Card:
    """Return an embedder's card. A pooling that skips the prompt suits only the default one."""
    named = {name: prompt for name, prompt in (prompts or {}).items() if prompt}
    return Card(
        Embedding.name,
        text=text,
        pooling_skips_prompt=skips_prompt,
        prompts=named if named and not skips_prompt else None,
        similarity=None if similarity == "cosine" else similarity,
    )


def reranker_card(text: TextPrep, config: dict[str, Any], last_step: Any) -> Card:
    """Return a reranker's card. `last_step` is the module that its network's logits go through."""
    card = replace(from_transformers.make_card(SingleLabelClassification(), config), text=text)
    is_final = not isinstance(last_step, torch.nn.Identity | torch.nn.Sigmoid)
    if is_final and card.problem == SigmoidRegression.problem:
        return replace(card, problem=Regression.problem)
    return card


def lend_to(encoder: ExportableModel, checkpoint: Checkpoint) -> ExportableModel:
    """Give a bare transformers encoder the prompt, the limit and the pooling of an embedder."""
    parts = SentenceParts.read(checkpoint, encoder.card.inputs, tokens.positions(encoder.model))
    layers, pool = parts.load_pooling()

    def run(inputs: Tensors) -> Tensors:
        states = encoder.model(**inputs).last_hidden_state
        return pool({"token_embeddings": states, "attention_mask": inputs["attention_mask"]})

    def reference(row: Row) -> Tensors:
        inputs = parts.tokenize(row)
        return run({name: inputs[name] for name in parts.card.inputs})

    weights = torch.nn.ModuleList([encoder.model, layers])
    return ExportableModel(parts.card, weights, run, reference, encoder.missing_weights)


def load_activation(reranker: Checkpoint) -> Any:
    """Return the function that `CrossEncoder.predict` applies to a classifier's logits."""
    if path := reranker.activation:
        return import_from_string(path)()
    return torch.nn.Sigmoid() if _score_count(reranker) == 1 else torch.nn.Identity()


def _score_count(reranker: Checkpoint) -> int:
    return len(reranker.encoder.read().get("id2label") or range(2))  # transformers' default is 2.


def chosen_length(processing: dict[str, Any]) -> int | None:
    """Return the length limit in a Transformer module's `processing_kwargs`, if they set one."""
    settings = processing.get("text", {}) | processing.get("common", {})
    return settings.get("max_length")


def _read_text(
    checkpoint: Checkpoint, input_names: Collection[str], positions: int | None
) -> tuple[TextPrep, tokens.Tokenize, int]:
    """Return the text preprocessing, transformers' call for it, and the prompt's length."""
    encoder = checkpoint.encoder
    settings = Transformer.load_config(str(encoder.folder), local_files_only=True)
    processing = settings.get("processing_kwargs") or {}
    options = settings.get("processor_kwargs") or settings.get("tokenizer_args") or {}
    others = {*processing.get("text", ()), *processing.get("common", ()), *options}
    others -= {"max_length", "model_max_length", "padding", "padding_side", "truncation"}
    if "message" in settings["modality_config"]:
        others.add("a chat template")
    if others:
        raise UserError(
            f"{checkpoint.name} prepares its texts with {', '.join(sorted(others))}, which ndspark "
            "cannot reproduce. Name a folder that holds only a tokeniser with --preprocessor."
        )
    tokenizer = tokens.load(encoder)
    length = (
        chosen_length(processing)
        or options.get("model_max_length")
        or settings.get("max_seq_length")
        or tokenizer.model_max_length
    )
    limit = tokens.limit(length, positions)
    model_settings = checkpoint.read(SENTENCE_SETTINGS)
    prompt = model_settings.get("prompts", {}).get(model_settings.get("default_prompt_name")) or ""
    lower = bool(settings.get("do_lower_case"))
    tokenize = tokens.caller(tokenizer, limit, prompt, lower)
    text = tokens.describe(
        tokenizer,
        tokenize,
        inputs=["input_ids", *input_names],
        limit=limit,
        prompt=prompt,
        pairs=checkpoint.is_reranker,
    )
    if not prompt:
        return text, tokenize, 0
    # The prompt's tokens include a special token before it, but not the one that ends a text.
    prompt_ids = np.ravel(tokenize("")["input_ids"]).tolist()
    return text, tokenize, len(prompt_ids) - (prompt_ids[-1] in tokenizer.all_special_ids)
