"""Load a timm model."""

from typing import Any

import timm

from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import pictures
from ndspark.ml.hub.exporting.checkpoint import Checkpoint
from ndspark.ml.hub.exporting.loaded import Loaded, Tensors
from ndspark.ml.tasks import Embedding, SingleLabelClassification, Task
from ndspark.spark_ext.errors import UserError


def _create(checkpoint: Checkpoint, *, pretrained: bool) -> Any:
    return timm.create_model(f"local-dir:{checkpoint.folder}", pretrained=pretrained).eval()


def _class_names(model: Any) -> tuple[str, ...] | None:
    """Return the names that the model was saved with, or else timm's own for ImageNet."""
    if names := model.pretrained_cfg.get("label_names"):
        if isinstance(names, dict):
            return tuple(str(names.get(str(i), i)) for i in range(model.num_classes))
        return tuple(map(str, names))
    if subset := timm.data.infer_imagenet_subset(model):
        known = timm.data.ImageNetInfo(subset)
        return tuple(map(known.index_to_description, range(known.num_classes())))
    return None


def _possible_tasks(model: Any) -> list[Task]:
    """Return what the model can do, its default first. One saved without a head can only embed."""
    return [SingleLabelClassification(), Embedding()] if model.num_classes else [Embedding()]


def describe(checkpoint: Checkpoint) -> Card:
    """Return the model's card from its settings alone."""
    model = _create(checkpoint, pretrained=False)
    prep, _ = pictures.of_timm(model)
    return Card(_possible_tasks(model)[0].name, _class_names(model), image=prep)


def load(checkpoint: Checkpoint, task: Task | None, giver: Checkpoint | None) -> Loaded:
    model = _create(checkpoint, pretrained=True)
    possible = _possible_tasks(model)
    task = task or possible[0]
    if task.name not in (names := [one.name for one in possible]):
        raise UserError(f"the task is {task.name!r}, and this timm model can {' or '.join(names)}.")
    for module in model.modules():
        if getattr(module, "fused_attn", False):  # the fused form is exported with guards for NaN
            module.fused_attn = False
    prep, process = pictures.of_checkpoint(giver, 3, False) if giver else pictures.of_timm(model)

    def run(inputs: Tensors) -> Tensors:
        if not isinstance(task, Embedding):
            return {"logits": model(inputs[prep.input])}
        features = model.forward_features(inputs[prep.input])
        return {"embedding": model.forward_head(features, pre_logits=True)}

    classes = None if isinstance(task, Embedding) else _class_names(model)
    return Loaded(Card(task.name, classes, image=prep), model, run, lambda row: run(process(row)))
