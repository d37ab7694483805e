"""Load a timm model for export, as a classifier or as an embedder."""

from typing import Any

import timm

from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import pictures
from ndspark.ml.hub.exporting.checkpoint import Checkpoint
from ndspark.ml.hub.exporting.loaded import ExportableModel, Tensors
from ndspark.ml.tasks import Embedding, SingleLabelClassification, Task
from ndspark.spark_ext.errors import UserError


def load(
    checkpoint: Checkpoint, task: Task | None, preprocessor: Checkpoint | None
) -> ExportableModel:
    """Load the model for a task, by default its own. `preprocessor` replaces its transform."""
    model = _create_model(checkpoint, pretrained=True)
    possible_tasks = _possible_tasks(model)
    if task is None:
        task = possible_tasks[0]
    names = [possible.name for possible in possible_tasks]
    if task.name not in names:
        raise UserError(f"the task is {task.name!r}, and this timm model can {' or '.join(names)}.")
    for module in model.modules():
        # Unfused attention is plain MatMul and Softmax. The fused form exports with guards for NaN.
        if getattr(module, "fused_attn", False):
            module.fused_attn = False
    if preprocessor:
        prep, transform = pictures.of_checkpoint(preprocessor, channels=3, masked=False)
    else:
        prep, transform = pictures.of_timm(model)
    embeds = isinstance(task, Embedding)

    def run(inputs: Tensors) -> Tensors:
        pixels = inputs[prep.input]
        if embeds:  # The embedding is what the last layer, the classifier, would be fed.
            features = model.forward_features(pixels)
            return {"embedding": model.forward_head(features, pre_logits=True)}
        return {"logits": model(pixels)}

    def reference(picture: Any) -> Tensors:
        return run(transform(picture))

    classes = None if embeds else _class_names(model)
    return ExportableModel(Card(task.name, classes, image=prep), model, run, reference)


def read_card(checkpoint: Checkpoint) -> Card:
    """Return the card that the model would be exported with, without reading its weights."""
    model = _create_model(checkpoint, pretrained=False)
    prep, _ = pictures.of_timm(model)
    return Card(_possible_tasks(model)[0].name, _class_names(model), image=prep)


def _create_model(checkpoint: Checkpoint, *, pretrained: bool) -> Any:
    return timm.create_model(f"local-dir:{checkpoint.folder}", pretrained=pretrained).eval()


def _possible_tasks(model: Any) -> list[Task]:
    """Return what the model can do, its default first. One saved without a head can only embed."""
    return [SingleLabelClassification(), Embedding()] if model.num_classes else [Embedding()]


def _class_names(model: Any) -> tuple[str, ...] | None:
    """Return the names that the model was saved with, or else timm's own for ImageNet."""
    if names := model.pretrained_cfg.get("label_names"):
        if isinstance(names, dict):
            return tuple(str(names.get(str(i), i)) for i in range(model.num_classes))
        return tuple(map(str, names))
    if subset := timm.data.infer_imagenet_subset(model):
        imagenet = timm.data.ImageNetInfo(subset)
        return tuple(map(imagenet.index_to_description, range(imagenet.num_classes())))
    return None
