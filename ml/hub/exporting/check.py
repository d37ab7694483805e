"""Check a model before it is traced, and check its export against its library afterwards.

Tracing records one path through the model's code. So the export is tried on other batch sizes,
lengths and picture sizes than it was traced with. What a text should give is what the library
gives a user for that text alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import torch

from ndspark.ml.graph.model.binding import model_inputs
from ndspark.ml.graph.running import runtime
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import samples, tokens
from ndspark.ml.hub.exporting.differences import Arrays, match_detections, relative_difference
from ndspark.ml.hub.exporting.loaded import ExportableModel, Tensors
from ndspark.ml.hub.exporting.samples import Row
from ndspark.ml.tasks import Task
from ndspark.spark_ext.errors import UserError

Run = Callable[[Arrays], Arrays]

# Each tolerance is a share of an output's largest value.
_FLOAT32_TOLERANCE = 1e-3  # Float32 arithmetic in another order stays well within this.
_PIXEL_TOLERANCE = 3e-2  # This allows for pixels that two libraries round differently.

# The longest text that is checked grows toward the limit while it stays within both of these costs.
_MAX_TENSOR_ELEMENTS = 2**26
_MAX_MULTIPLICATIONS = 2**38
_MEDIUM_WORDS = 100  # This text pads a short one past the window of most local attention.
_SHORTEST_TEXT = "a"  # Its padding lies within reach of a convolution at the first token.
_MAX_WEIGHTS_LISTED = 4


def _task(card: Card) -> Task:
    """Return the card's task. For a plain module with none, the defaults of every task serve."""
    return card.task or Task()


def to_tensors(feed: Arrays) -> Tensors:
    """Copy arrays to torch, since a module may change its inputs in place."""
    return {name: torch.tensor(value) for name, value in feed.items()}


def run_source(loaded: ExportableModel, feed: Arrays) -> Arrays:
    """Run the torch model on NumPy arrays."""
    outputs = loaded.run(to_tensors(feed))
    return {name: value.numpy() for name, value in outputs.items()}


def check_source(loaded: ExportableModel, feed: Arrays, outputs: Arrays) -> None:
    """Refuse a model whose `outputs` for this `feed` cannot mean what its task says."""
    card = loaded.card
    task = _task(card)
    if not all(np.isfinite(value).all() for value in outputs.values()):
        raise _not_finite_error(loaded.missing_weights, task)
    main_output = next(iter(outputs.values()))
    if card.classes and task.class_axis is not None:
        class_count = main_output.shape[task.class_axis]
        if class_count != len(card.classes):
            raise UserError(f"it has {class_count} classes, but names {len(card.classes)}.")
    if card.text:
        ids = feed["input_ids"].copy()
        ids[:, 1:] = ids[::-1, 1:]  # Each row keeps its first token, and gets another row's rest.
        changed_output = next(iter(run_source(loaded, feed | {"input_ids": ids}).values()))
        task.check_context(main_output, changed_output)


def _not_finite_error(missing_weights: Sequence[str], task: Task) -> UserError:
    if not missing_weights:
        return UserError("its outputs are not finite. Its weights may be damaged.")
    listed = ", ".join(missing_weights[:_MAX_WEIGHTS_LISTED])
    if len(missing_weights) > _MAX_WEIGHTS_LISTED:
        listed += f" and {len(missing_weights) - _MAX_WEIGHTS_LISTED} more"
    return UserError(
        f"it has no weights for {listed}, so the task {task.name!r} would give random results. "
        "Use a model that was trained for it."
    )


def library_outputs(loaded: ExportableModel) -> dict[Row, Arrays]:
    """Return what the library gives each sample text or pair alone. A vision model has none."""
    if not loaded.card.text:
        return {}
    rows = [_longest_row(loaded), *(row for batch in _text_batches(loaded) for row in batch)]
    # The longest go first, because BigBird gives up its sparse attention for good on a short text.
    rows.sort(key=lambda row: _token_count(loaded.card, row), reverse=True)
    return {row: _reference(loaded, row) for row in rows}


def checked_length(loaded: ExportableModel) -> int:
    """Return about how many tokens the longest text that is checked has."""
    card = loaded.card
    assert card.text
    if card.text.limit is None:
        return samples.LONG_LENGTH
    config = tokens.config_of(loaded.model)
    heads = getattr(config.get_text_config(), "num_attention_heads", 1) if config else 1
    weights = sum(weight.numel() for weight in loaded.model.parameters())
    affordable = min(
        math.isqrt(_MAX_TENSOR_ELEMENTS // int(np.max(heads))),  # attention's scores
        _MAX_TENSOR_ELEMENTS // (card.text.vocabulary if _task(card).causal else 1),  # logits
        _MAX_MULTIPLICATIONS // max(weights, 1),
    )
    return min(card.text.limit, max(affordable, samples.LONG_LENGTH))


def check_traced_length(loaded: ExportableModel, longest: float) -> None:
    """Refuse a model whose code branches at `longest` tokens, if no check reaches that far."""
    assert loaded.card.text
    limit = loaded.card.text.limit or math.inf
    # Slicing a table of positions ends the traced range one token short of the table's length.
    if checked_length(loaded) <= longest < limit - 1:
        raise UserError(
            f"its code takes another path past {longest:,.0f} tokens, which tracing cannot follow. "
            f"Set model_max_length to {longest:.0f} in its tokenizer_config.json, so that longer "
            "texts are cut."
        )


def _longest_row(loaded: ExportableModel) -> Row:
    card = loaded.card
    assert card.text
    length = checked_length(loaded)
    text = samples.long_text(length)  # A word is at least one token, so this reaches any limit.
    if length != card.text.limit:
        uncut = replace(card, text=replace(card.text, limit=None))
        text = samples.long_text(math.ceil(length * length / _token_count(uncut, text)))
    return (samples.TEXTS[0], text) if _task(card).takes_text_pairs else text


def _text_batches(loaded: ExportableModel) -> list[Sequence[Row]]:
    """Return batches whose rows differ in length, and so are padded."""
    texts = samples.TEXTS
    medium = samples.long_text(_MEDIUM_WORDS)
    batches: list[Sequence[Row]] = []
    if not loaded.pairs_only:
        batches.append([*texts[:3], texts[4], _SHORTEST_TEXT, medium])
    if _task(loaded.card).takes_text_pairs:
        batches.append([texts[:2], texts[3:], (texts[1], medium), (_SHORTEST_TEXT,) * 2])
    return batches


def _token_count(card: Card, row: Row) -> int:
    return int(samples.feed(card, [row])["input_ids"].shape[1])


def _reference(loaded: ExportableModel, row: Any) -> Arrays:
    return {name: value.numpy() for name, value in loaded.reference(row).items()}


def check_export(
    model: onnx.ModelProto, loaded: ExportableModel, expected: dict[Row, Arrays]
) -> Card:
    """Refuse an export that differs from its source, and return the card to score it with.

    `expected` is the result of `library_outputs`.
    """
    run = _runner(model)
    card = loaded.card
    if not card.text:
        _check_pictures(run, loaded)
        return card
    # One row's output may be a single number near 0, so all the rows set the scale.
    scale = max(np.abs(value).max() for row in expected.values() for value in row.values())
    for row, outputs in expected.items():
        feed = samples.feed(card, [row])
        _check_close(run(feed), outputs, _FLOAT32_TOLERANCE, _describe(feed), scale)
    never_pad = False
    for batch in _text_batches(loaded):
        feed = samples.feed(card, batch)
        outputs = run(feed)
        if not _rows_are_as_alone(outputs, [expected[row] for row in batch], scale):
            # Either the trace is wrong, or padding changes the source's outputs too.
            source_outputs = run_source(loaded, feed)
            _check_close(outputs, source_outputs, _FLOAT32_TOLERANCE, _describe(feed), scale)
            never_pad = "attention_mask" in card.inputs  # With no mask, no row is padded anyway.
    return replace(card, text=replace(card.text, never_pad=never_pad))


def check_batches(model: onnx.ModelProto, loaded: ExportableModel, feeds: Sequence[Arrays]) -> None:
    """Refuse an export that differs from its source on one of these batches."""
    run = _runner(model)
    for feed in feeds:
        expected = run_source(loaded, feed)
        # A batch that was made up may lie outside what the module is defined for.
        if all(np.isfinite(value).all() for value in expected.values()):
            _check_close(run(feed), expected, _FLOAT32_TOLERANCE, _describe(feed))


def _runner(model: onnx.ModelProto) -> Run:
    session = runtime.make_session(model)
    names = [output.name for output in model.graph.output]

    def run(feed: Arrays) -> Arrays:
        inputs = {port.name: feed[port.name] for port in model_inputs(model)}
        return dict(zip(names, session.run(names, inputs), strict=True))

    return run


def _rows_are_as_alone(batch: Arrays, rows: Sequence[Arrays], scale: float) -> bool:
    """Say whether each row of a padded batch has the outputs that `rows` give it alone."""
    for index, alone in enumerate(rows):
        for name, value in alone.items():
            without_padding = tuple(slice(size) for size in value.shape)
            in_batch = batch[name][index : index + 1][without_padding]
            if relative_difference(in_batch, value, scale) > _FLOAT32_TOLERANCE:
                return False
    return True


def _check_pictures(run: Run, loaded: ExportableModel) -> None:
    card = loaded.card
    pictures = [samples.picture(*size) for size in samples.SIZES]
    for batch in (pictures[::2], pictures[1:2]):
        feed = samples.feed(card, batch)
        outputs, expected = run(feed), run_source(loaded, feed)
        if _task(card).finds_boxes:
            outputs = match_detections(outputs, expected)
        _check_close(outputs, expected, _FLOAT32_TOLERANCE, _describe(feed))
    if not _task(card).finds_boxes:  # For a detector, one rounded pixel may change the best boxes.
        expected = _reference(loaded, pictures[1])
        _check_close(outputs, expected, _PIXEL_TOLERANCE, "the library's own inputs")


def _describe(feed: Arrays) -> str:
    return f"inputs of shape {next(iter(feed.values())).shape}"


def _check_close(
    exported: Arrays, expected: Arrays, tolerance: float, where: str, scale: float = 0
) -> None:
    """Refuse an export whose outputs are not as expected. `where` describes the inputs."""
    for name, value in expected.items():
        difference = relative_difference(exported[name], value, scale)
        if difference > tolerance:
            raise UserError(
                f"on {where}, the export's {name} differ from the source's by {difference:.2g} of "
                "their size. Its code probably depends on the input in a way that tracing cannot "
                "follow."
            )
