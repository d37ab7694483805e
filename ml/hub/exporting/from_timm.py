"""Load a timm model for export, as a classifier or as an embedder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import timm
import torch

from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import module_copy, pictures
from ndspark.ml.hub.exporting.checkpoint import Checkpoint
from ndspark.ml.hub.exporting.loaded import ExportableModel, Tensors
from ndspark.ml.tasks import Embedding, SingleLabelClassification, Task
from ndspark.spark_ext.errors import UserError

Shape = tuple[int, ...]

_WEIGHTS = "model.safetensors"
_HALF_PRECISION = 2**-7  # Rounding to bfloat16 changes a weight by less than this share.


def load(
    checkpoint: Checkpoint, task: Task | None, preprocessor: Checkpoint | None
) -> ExportableModel:
    """Load the model for a task, by default its own. `preprocessor` replaces its transform."""
    model = _create_model(checkpoint, pretrained=True)
    module_copy.use_plain_attention(model)
    return _describe(model, task, preprocessor, None, _class_names(model))


def of_module(
    model: Any, task: Task | None, preprocessor: Checkpoint | None, example_shape: Shape | None
) -> ExportableModel:
    """Describe a model that is in memory. An example's channels, height and width set its size."""
    has_saved_head = _has_saved_head(model)
    # ImageNet's names are only a guess from the number of classes, so they need proof.
    keeps_names = has_saved_head or (
        has_saved_head is None and model.pretrained_cfg.get("label_names")
    )
    names = _class_names(model) if keeps_names else None
    return _describe(model, task, preprocessor, example_shape or _input_shape(model), names)


def _input_shape(model: Any) -> Shape:
    """Return the shape that a model was built for. Its settings miss `in_chans` and `img_size`."""
    channels, *size = timm.data.resolve_model_data_config(model)["input_size"]
    if model.pretrained_cfg.get("fixed_input_size"):
        size = getattr(getattr(model, "patch_embed", None), "img_size", None) or size
    return getattr(model, "in_chans", channels), *size


def _describe(
    model: Any,
    task: Task | None,
    preprocessor: Checkpoint | None,
    shape: Shape | None,
    class_names: tuple[str, ...] | None,
) -> ExportableModel:
    possible_tasks = _possible_tasks(model)
    if task is None:
        task = possible_tasks[0]
    names = [possible.name for possible in possible_tasks]
    if task.name not in names:
        raise UserError(f"the task is {task.name!r}, and this timm model can {' or '.join(names)}.")
    changes = preprocessor.image_transform if preprocessor else {}
    if isinstance(changes, Mapping):
        size = {"input_size": shape} if shape else {}
        prep, transform = pictures.of_timm(model, {**size, **changes})
    else:
        assert preprocessor
        prep, transform = pictures.for_module(model, preprocessor, shape)
    embeds = isinstance(task, Embedding)

    def run(inputs: Tensors) -> Tensors:
        pixels = inputs[prep.input]
        if embeds:  # The embedding is what the last layer, the classifier, would be fed.
            features = model.forward_features(pixels)
            return {"embedding": model.forward_head(features, pre_logits=True)}
        return {"logits": model(pixels)}

    def reference(picture: Any) -> Tensors:
        return run(transform(picture))

    classes = None if embeds else class_names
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
    # `num_classes` is out of date if the user took the head away, or put another in its place.
    head = model.get_classifier()
    is_layer = isinstance(head, torch.nn.Module)
    has_head = bool(list(head.parameters()) if is_layer else model.num_classes)
    return [SingleLabelClassification(), Embedding()] if has_head else [Embedding()]


def _has_saved_head(model: Any) -> bool | None:
    """Say whether the classifier is still that of the checkpoint that the model was loaded from.

    Return None if that checkpoint is not on this machine, or has no classifier of this shape.
    """
    path = _saved_weights(model.pretrained_cfg)
    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    heads = [weight for weight in matrices if len(weight) == model.num_classes]
    if path is None or not heads:
        return None
    with safetensors.safe_open(path, "pt") as saved:
        names = saved.keys()
        alike = [name for name in names if saved.get_slice(name).get_shape() == [*heads[-1].shape]]
        is_same = [
            torch.allclose(saved.get_tensor(name).float(), heads[-1], _HALF_PRECISION, atol=1e-6)
            for name in alike
        ]
    return any(is_same) if is_same else None


def _saved_weights(settings: Mapping[str, Any]) -> Path | None:
    """Return the safetensors that a model's settings name, if they are here with no download."""
    found = settings.get("file")
    if not found and settings.get("hf_hub_id"):
        repository, _, revision = settings["hf_hub_id"].partition("@")
        found = huggingface_hub.try_to_load_from_cache(repository, _WEIGHTS, None, revision or None)
    if not isinstance(found, str | Path):
        return None
    path = Path(found, _WEIGHTS) if Path(found).is_dir() else Path(found)
    return path if path.suffix == ".safetensors" and path.is_file() else None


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
