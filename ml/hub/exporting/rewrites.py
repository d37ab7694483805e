"""Replace the parts of a model that tracing cannot follow with equal ones that it can.

The library's outputs are recorded before this, so the export's check covers each replacement.
"""

from typing import Any

import torch

from ndspark.ml.hub.exporting.loaded import Tensors

_STARTED_BY_LAST_TOKEN = ("mbart", "plbart")  # Their texts end with the code of a language.


def make_traceable(model: torch.nn.Module) -> None:
    """Change `model` in place, so that one path through its code serves every padded batch."""
    modules: list[Any] = list(model.modules())
    for module in modules:
        is_classifier = type(module).__name__.endswith("ForSequenceClassification")
        if is_classifier and type(module).__module__.startswith("transformers."):
            _classify_each_row_by_its_own_token(module)
        elif hasattr(module, "_exclude_prompt_from_mask"):  # sentence-transformers' Pooling
            module._exclude_prompt_from_mask = _mask_without_prompt
        elif _has_sparse_attention(module):
            _write_sparse_attention_as_a_mask(module)


def last_state(states: Any, mask: Any) -> Any:
    """Return each row's vector at the last position where its `mask` is not 0."""
    positions = torch.arange(mask.shape[1])
    last = (positions * mask).argmax(1)  # (rows,)
    return states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2]))[:, 0]


def _classify_each_row_by_its_own_token(model: Any) -> None:
    """Rewrite a classifier whose own code finds the token to read only in some batches.

    BART and T5 read the last end token, and need the same number of them in each row. A decoder
    reads its last token, and without a pad token it finds that only in a batch of one.
    """
    config = model.config

    def by_end_token(input_ids: Any, attention_mask: Any, **_: Any) -> Tensors:
        states = model.base_model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            decoder_input_ids=_decoder_input(config, input_ids, attention_mask),
            use_cache=False,
        ).last_hidden_state
        is_end = (input_ids == config.eos_token_id) * attention_mask
        return {"logits": model.classification_head(last_state(states, is_end))}

    def by_last_token(input_ids: Any, attention_mask: Any, **others: Any) -> Tensors:
        outputs = model.base_model(input_ids=input_ids, attention_mask=attention_mask, **others)
        return {"logits": model.score(last_state(outputs.last_hidden_state, attention_mask))}

    if config.is_encoder_decoder and hasattr(model, "classification_head"):
        model.forward = by_end_token
    elif hasattr(model, "score") and getattr(config.get_text_config(), "pad_token_id", 0) is None:
        model.forward = by_last_token


def _decoder_input(config: Any, input_ids: Any, attention_mask: Any) -> Any:
    """Return the tokens moved one place to the right, after the token that starts the decoder."""
    if config.model_type in _STARTED_BY_LAST_TOKEN:
        start = last_state(input_ids[..., None], attention_mask)
    else:
        start = torch.full_like(input_ids[:, :1], config.decoder_start_token_id)
    return torch.cat([start, input_ids], 1)[:, :-1]


def _mask_without_prompt(attention_mask: Any, prompt_length: int) -> Any:
    """Return the mask with each row's first `prompt_length` tokens set to 0."""
    return attention_mask * (attention_mask.cumsum(1) > prompt_length)


def _has_sparse_attention(module: Any) -> bool:
    """Say whether a module is a BigBird encoder that was saved with block-sparse attention."""
    return (
        hasattr(module, "set_attention_type")
        and hasattr(module, "_pad_to_block_size")
        and module.config.attention_type == "block_sparse"
    )


def _write_sparse_attention_as_a_mask(encoder: Any) -> None:
    """Give BigBird full attention, with a bias that hides what its sparse attention skips."""
    encoder.set_attention_type("original_full")
    for name, module in encoder.named_modules():
        if name.endswith(".self"):
            module.forward = _with_sparse_bias(module.forward, encoder.config)


def _with_sparse_bias(attend: Any, config: Any) -> Any:
    def forward(hidden_states: Any, attention_mask: Any = None, **others: Any) -> Any:
        rows, width, _ = hidden_states.shape
        if attention_mask is None:
            attention_mask = torch.zeros(rows, 1, 1, width)
        lengths = (attention_mask[:, 0, 0] == 0).sum(1)  # This mask is added to the scores.
        counts = _times_attended(lengths, width, config.block_size, config.num_random_blocks)
        # A key that is attended to n times gets n times the weight in the softmax.
        bias = torch.where(counts > 0, counts.clamp(min=1).log(), torch.finfo(counts.dtype).min)
        bias = torch.where(attention_mask == 0, bias[:, None], attention_mask)
        return attend(hidden_states, bias, **others)

    return forward


def _times_attended(lengths: Any, width: int, block_size: int, random_blocks: int) -> Any:
    """Return how often each token attends to each other one, as (rows, queries, keys).

    A block attends to itself, its neighbours, and the first and last blocks, which attend to all.
    Outside training, each of its "random" blocks is the first one. A row that is too short for
    that pattern has full attention.
    """
    blocks = torch.arange(width) // block_size
    queries, keys = blocks[None, :, None], blocks[None, None, :]
    lengths = lengths[:, None, None]
    last = (lengths - 1) // block_size
    is_attended = ((queries - keys).abs() <= 1) | (keys == 0) | (keys == last)
    counts = is_attended.float() + random_blocks * (keys == 0).float()
    is_short = lengths <= (5 + 2 * random_blocks) * block_size
    return torch.where(is_short | (queries == 0) | (queries == last), 1.0, counts)
