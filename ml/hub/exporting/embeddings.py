"""Choose which of a transformers model's outputs is its embedding."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ndspark.ml.hub.exporting import rewrites
from ndspark.ml.hub.exporting.loaded import Tensors
from ndspark.ml.hub.exporting.names import CLASS_TOKEN, PROJECTION_NAMES
from ndspark.spark_ext.errors import UserError

Embed = Callable[[Any, Tensors], Any]  # from a model's outputs and inputs to (rows, features)


def reader(model: Any) -> Embed:
    """Return the function that takes the embedding from this model's outputs.

    That is the vector that the model itself projects or pools. Failing that, it is the state of
    the token that sees the whole input: an encoder's first, or a decoder's last.
    """
    if hasattr(model, "get_text_features") and hasattr(model, "get_image_features"):
        raise UserError(
            f"a {type(model).__name__} takes a text and a picture together. Load one of its two "
            "encoders, as CLIPTextModelWithProjection or CLIPVisionModelWithProjection do, and "
            "save that."
        )
    is_text = model.main_input_name == "input_ids"
    has_first_token = is_text or any(CLASS_TOKEN in name for name, _ in model.named_parameters())
    skips_pooler = has_first_token and _has_pretraining_pooler(model)
    is_decoder = is_text and _is_decoder(model)

    def embed(outputs: Any, inputs: Tensors) -> Any:
        for name in PROJECTION_NAMES:
            if name in outputs:
                return outputs[name]
        if not has_first_token or ("pooler_output" in outputs and not skips_pooler):
            return outputs.pooler_output.flatten(1)
        if is_decoder:
            mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
            return rewrites.last_state(outputs.last_hidden_state, mask)
        return outputs.last_hidden_state[:, 0]

    return embed


def _has_pretraining_pooler(model: Any) -> bool:
    """Say whether `pooler_output` comes from a dense layer such as BERT's.

    That layer is the start of a head, and many checkpoints never trained it.
    """
    pooler = getattr(model, "pooler", None)
    if not isinstance(pooler, torch.nn.Module):
        return False
    return any(isinstance(module, torch.nn.Linear) for module in pooler.modules())


def _is_decoder(model: Any) -> bool:
    """Say whether the state of a text's first token is the same whatever follows it."""
    config = model.config
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return bool(getattr(config, "is_decoder", False))
    ids = torch.tensor([[5, 6, 7, 8], [5, 9, 10, 11]]) % config.get_text_config().vocab_size
    with torch.no_grad():
        states = model(input_ids=ids).get("last_hidden_state")
    return states is not None and torch.allclose(states[0, 0], states[1, 0], atol=1e-6)
