"""Export a model that the user holds in memory, in the way that suits its library.

Each library's module is imported only for its own models, so a plain module needs only torch.
"""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import onnx
import torch

from ndspark.ml.graph.model.binding import list_ports, model_inputs
from ndspark.ml.graph.model.other_formats import libraries_of
from ndspark.ml.hub import class_names
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import (
    examples,
    foreign_outputs,
    from_torch,
    module_copy,
    pictures,
    preprocessors,
    trace,
)
from ndspark.ml.hub.exporting.checkpoint import Checkpoint
from ndspark.ml.hub.exporting.examples import Example
from ndspark.ml.hub.exporting.loaded import ExportableModel
from ndspark.ml.tasks import SingleLabelClassification, Task
from ndspark.spark_ext.errors import UserError


def name_of(source: Any) -> str:
    """Return what messages call a module or a pipeline."""
    is_module = isinstance(source, torch.nn.Module)
    return f"the {type(module_copy.unwrap(source) if is_module else source).__name__}"


def export(
    source: Any, task: Task | None, preprocessor: Any, class_count: int | None, example: Any
) -> onnx.ModelProto:
    """Export a module or a transformers pipeline. The user has named `class_count` classes."""
    if not isinstance(source, torch.nn.Module):
        if preprocessor is None:
            preprocessor = source.image_processor or source.tokenizer
        source = source.model
    with _isolated(), ExitStack() as stack:
        module = module_copy.for_export(source)
        example = None if example is None else Example.read(example, module)
        lender = stack.enter_context(preprocessors.fetch(preprocessor))
        if lender is None and _is_from_transformers(module):
            from ndspark.ml.hub.exporting import transformers_objects

            own = transformers_objects.own_preprocessor(module, required=example is None)
            lender = stack.enter_context(own)
        loaded = _load_by_library(module, task, lender, example)
        if loaded is None:
            return _export_plain(module, task, lender, class_count, example)
        finds_boxes = loaded.card.task and loaded.card.task.finds_boxes
        # A detector's graph gives only each box's best class, so its settings must count them.
        if class_count and finds_boxes and class_count != module.config.num_labels:
            raise class_names.miscount(class_count, module.config.num_labels)
        # A module whose head was replaced still has the settings of the old one.
        saved_names = loaded.card.classes
        model, card = trace.export(replace(loaded, card=replace(loaded.card, classes=None)))
    _with_names_that_fit(model, replace(card, classes=saved_names)).write(model)
    _check_example(model, example)
    return model


@contextmanager
def _isolated() -> Iterator[None]:
    """Keep the export apart from the training loop that may be running around it."""
    python_state = random.getstate()
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # Its fused kernels have no form in ONNX.
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            torch.no_grad(),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        random.setstate(python_state)


def _is_from_transformers(module: Any) -> bool:
    return "transformers" in libraries_of(module) and hasattr(module, "base_model_prefix")


def _load_by_library(
    module: Any, task: Task | None, preprocessor: Checkpoint | None, example: Example | None
) -> ExportableModel | None:
    """Describe a module whose library says what it is for. Return None for any other."""
    libraries = libraries_of(module)
    if "sentence_transformers" in libraries and hasattr(module, "prompts"):
        from ndspark.ml.hub.exporting import from_sentence_transformers

        return from_sentence_transformers.of_module(module, task, preprocessor)
    if _is_from_transformers(module) and preprocessor is not None:
        from ndspark.ml.hub.exporting import transformers_objects

        return transformers_objects.of_module(module, task, preprocessor)
    if (
        "timm" in libraries
        and hasattr(module, "pretrained_cfg")
        and hasattr(module, "forward_head")
    ):
        from ndspark.ml.hub.exporting import from_timm

        shape = example.picture_shape if example else None
        takes_pictures = pictures.channels_of(module) is not None
        if example is None or preprocessor is not None or (shape and takes_pictures):
            return from_timm.of_module(module, task, preprocessor, shape)
    return None


def _export_plain(
    module: Any,
    task: Task | None,
    preprocessor: Checkpoint | None,
    class_count: int | None,
    example: Example | None,
) -> onnx.ModelProto:
    """Export a module by calling it. Its card has only what the user or its settings say."""
    is_for_detection = type(module).__module__.startswith("torchvision.models.detection.")
    if is_for_detection and hasattr(module, "transform"):  # A detector's backbone has none.
        raise UserError(
            "torchvision's detectors are not supported, since they give each photo its own number "
            "of boxes. Those of transformers, such as DETR, are."
        )
    card = Card(None)
    if _is_from_transformers(module):
        from ndspark.ml.hub.exporting import transformers_objects

        card = transformers_objects.card_for_logits(module)
    task = task or card.task or (SingleLabelClassification() if class_count else None)
    if task and task.name != card.task_name:
        card = Card(task.name)
    outputs = from_torch.Outputs(task, class_count)
    from_torch.refuse_packed_sequences(module)
    if preprocessor is not None:
        model, traced = trace.export(from_torch.load(module, outputs, preprocessor, example))
        card = replace(card, text=traced.text, image=traced.image)
        _check_example(model, example)
    elif example is not None:
        model = from_torch.export_by_example(module, outputs, example)
    else:
        raise UserError(
            "nothing says what it takes. Pass its tokeniser or its image transform as "
            "preprocessor=, or a batch of its inputs as example=."
        )
    if task is not None:
        model = foreign_outputs.fit_outputs(model, task)
    if card.task or card.inputs:
        _with_names_that_fit(model, card).write(model)
    return model


def _with_names_that_fit(model: onnx.ModelProto, card: Card) -> Card:
    if card.classes and class_names.count(model, card) != len(card.classes):
        return replace(card, classes=None)
    return card


def _check_example(model: onnx.ModelProto, example: Example | None) -> None:
    """Refuse an example that shows the module to take other inputs than its preprocessing gives."""
    ports = model_inputs(model)
    arrays = example.arrays.values() if example else ()
    if not all(any(port.takes(array.shape) for port in ports) for array in arrays):
        assert example
        raise UserError(
            f"the example has {examples.describe(example.arrays)}, and the preprocessing gives "
            f"{list_ports(ports)}. Pass the preprocessor that it was trained with, or no example."
        )
