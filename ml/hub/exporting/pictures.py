"""Describe a library's image transform as an `ImagePrep`, and check on samples that they agree."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image

from ndspark.ml.graph.model.other_formats import libraries_of
from ndspark.ml.hub.exporting import image_steps, samples
from ndspark.ml.hub.exporting.checkpoint import NO_CODE, Checkpoint
from ndspark.ml.hub.pixels import ImagePrep, Size
from ndspark.spark_ext.errors import UserError, require

# A library's own preprocessing: from a picture to the model's inputs by name, as a batch of one.
Process = Callable[[PIL.Image.Image], Any]

# A transformers image processor turns each step on with a setting named "do_" and the step's name.
_SUPPORTED_STEPS = {
    "resize",
    "center_crop",
    "rescale",
    "normalize",
    "convert_rgb",
    "flip_channel_order",
}
_LABEL_STEPS = {"convert_annotations", "reduce_labels"}  # These leave the pixels alone.
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_UNSUPPORTED_SETTINGS = ("size_divisor", "keep_aspect_ratio", "include_top")

# How far our pixels may be from a library's, in steps of a uint8 pixel. Resizers round differently.
_MAX_DIFFERENCE = 2.5
_MAX_MEAN_DIFFERENCE = 0.3
_MAX_MEAN_UNROUNDED = 0.4  # This is for a transform that may resize floats, and so never rounds.


def present(checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint has image preprocessing, other than in timm's config.json."""
    if checkpoint.image_transform is not None or (checkpoint.card and checkpoint.card.image):
        return True
    if "image_processor" in checkpoint.read("processor_config.json"):
        return True
    return checkpoint.has("preprocessor_config.json")


def load(checkpoint: Checkpoint) -> Any:
    """Load the checkpoint's image processor, running none of the checkpoint's code."""
    transformers = require("transformers", "hub")
    if "transformers" in libraries_of(checkpoint.image_transform):
        return checkpoint.image_transform
    if not present(checkpoint) or not checkpoint.has(*_PROCESSOR_FILES):
        raise UserError(
            f"{checkpoint.name} has no preprocessor_config.json. "
            "Name a hub model or a folder that has it with --preprocessor, or preprocessor=."
        )
    settings = checkpoint.read("preprocessor_config.json")
    class_name = settings.get("image_processor_type", "")
    if settings.get("auto_map") and not hasattr(transformers, class_name):
        raise UserError(f"its image processor needs the repository's own code, {NO_CODE}.")
    return transformers.AutoImageProcessor.from_pretrained(
        checkpoint.folder, trust_remote_code=False, backend="pil"
    )


def of_checkpoint(
    checkpoint: Checkpoint, channels: int | None, masked: bool
) -> tuple[ImagePrep, Process]:
    """Describe a checkpoint's preprocessing, and return the library's own function beside it.

    `channels` is how many the model takes, if known, and `masked` whether it takes a `pixel_mask`.
    """
    transform = checkpoint.image_transform
    if checkpoint.card and checkpoint.card.image:
        prep = replace(checkpoint.card.image, input=ImagePrep.input)
        process = _process_by(prep)
    elif isinstance(transform, Mapping):
        prep = image_steps.of_data_config(transform)
        process = _process_by(prep)
    elif "torchvision" in libraries_of(transform):
        prep, process = of_torchvision(transform, channels)
    elif checkpoint.library == "timm":
        timm = require("timm", "hub")
        prep, process = of_timm(timm.create_model(f"local-dir:{checkpoint.folder}"))
    else:
        return of_transformers(load(checkpoint), channels or 3, masked)
    return replace(prep, mask="pixel_mask" if masked else None), process


def for_module(
    module: Any, preprocessor: Checkpoint, example_shape: Sequence[int] | None
) -> tuple[ImagePrep, Process]:
    """Describe the preprocessing of a torch module, which may have an example of (C, H, W).

    A transform that does not resize was written for pictures that all have the example's size.
    """
    channels = example_shape[0] if example_shape else channels_of(module)
    prep, process = of_checkpoint(preprocessor, channels, masked=False)
    if not example_shape or prep.rule != "none" or prep.shape:
        return prep, process
    _, height, width = example_shape

    def resize_first(picture: PIL.Image.Image) -> Any:
        picture = _with_channels(picture, len(prep.mean))
        return process(picture.resize((width, height), PIL.Image.Resampling.BILINEAR))

    return replace(prep, rule="exact", size=(height, width), resample="bilinear"), resize_first


def channels_of(module: Any) -> int | None:
    """Return the channels that a torch module's first convolution takes, if a picture has them."""
    counts = (getattr(layer, "in_channels", None) for layer in module.modules())
    first = next((count for count in counts if isinstance(count, int)), None)
    return first if first in (1, 3) else None


def _process_by(prep: ImagePrep) -> Process:
    """Return the function for a preprocessing that has no library behind it."""

    def process(picture: PIL.Image.Image) -> Any:
        import torch

        return {prep.input: torch.from_numpy(prep.prepare(picture)[prep.input])[None]}

    return process


def of_timm(model: Any, changes: Mapping[str, Any] | None = None) -> tuple[ImagePrep, Process]:
    """Describe the transform with which timm evaluates a model, with `changes` to its settings."""
    import timm

    config = timm.data.resolve_model_data_config(model)
    prep = image_steps.of_data_config({**config, **(changes or {})})
    config = {key: (changes or {}).get(key, value) for key, value in config.items()}
    transform = timm.data.create_transform(**config | {"mean": prep.mean, "std": prep.std})

    def process(picture: PIL.Image.Image) -> Any:
        pixels = transform(_with_channels(picture, len(prep.mean)))
        return {prep.input: pixels[None]}

    if not _agrees(prep, process):
        raise UserError(f"ndspark cannot reproduce timm's preprocessing for {config}.")
    return prep, process


def of_torchvision(transform: Any, channels: int | None) -> tuple[ImagePrep, Process]:
    """Describe a `Compose`, or what a torchvision model's `weights.transforms()` returns."""
    from torch import Tensor
    from torchvision.transforms.functional import pil_to_tensor

    described = image_steps.of_transform(transform, channels)
    steps = [type(step).__name__ for step in image_steps.steps_of(transform)]

    def process(picture: PIL.Image.Image) -> Any:
        picture = _with_channels(picture, 3 if "Grayscale" in steps else len(described.mean))
        pixels = pil_to_tensor(picture) if image_steps.takes_tensors(transform) else picture
        return {described.input: transform(pixels).as_subclass(Tensor).float()[None]}

    for scale in (1 / 255, 1.0):  # Whether a conversion to floats scales depends on its settings.
        prep = replace(described, scale=scale)
        if _agrees(prep, process, _MAX_MEAN_UNROUNDED):
            return prep, process
    raise UserError(
        f"ndspark cannot reproduce the preprocessor's steps, {', '.join(steps)}. It can resize "
        "once, with antialiasing, then crop the centre, then scale by 1 / 255 and normalise."
    )


def of_transformers(processor: Any, channels: int, masked: bool) -> tuple[ImagePrep, Process]:
    """Describe a transformers image processor. The other arguments are as in `of_checkpoint`."""
    settings = processor.to_dict()
    steps = {
        name.removeprefix("do_")
        for name, value in settings.items()
        if name.startswith("do_") and value
    }

    def process(picture: PIL.Image.Image) -> Any:
        return processor(_with_channels(picture, channels), return_tensors="pt")

    normalized = "normalize" in steps
    resample = settings.get("resample", PIL.Image.Resampling.BILINEAR)
    unresized = ImagePrep(
        resample=PIL.Image.Resampling(resample).name.lower(),
        crop=_height_and_width(settings.get("crop_size")) if "center_crop" in steps else None,
        scale=settings["rescale_factor"] if "rescale" in steps else 1.0,
        mean=image_steps.per_channel(settings["image_mean"] if normalized else 0, channels),
        std=image_steps.per_channel(settings["image_std"] if normalized else 1, channels),
        bgr="flip_channel_order" in steps,
        on_white="convert_rgb" in steps and _turns_transparency_white(processor),
        pad_to=_height_and_width(settings.get("pad_size")) if "pad" in steps else None,
        mask="pixel_mask" if masked else None,
        # Older checkpoints name this setting without "do_".
        reduce_labels="reduce_labels" in steps or bool(settings.get("reduce_labels")),
    )
    candidates = _resize_candidates(unresized, settings) if "resize" in steps else [unresized]
    for prep in candidates:
        if _agrees(prep, process):
            return prep, process
    raise UserError(
        f"ndspark cannot reproduce what its {type(processor).__name__} does with "
        f"{_suspect_settings(settings, steps)}. Name another image processor with --preprocessor."
    )


def _resize_candidates(unresized: ImagePrep, settings: dict[str, Any]) -> Iterator[ImagePrep]:
    """Yield each way of resizing that the `size` setting may mean, as processors differ on it."""
    size = settings.get("size") or {}
    exact = _height_and_width(size)
    if exact:
        yield replace(unresized, rule="exact", size=exact)
    if size.get("max_height"):
        yield replace(unresized, rule="within", size=(size["max_height"], size["max_width"]))
    side = size.get("shortest_edge")
    if not side:
        return
    if size.get("longest_edge"):
        yield replace(unresized, rule="between", size=(side, size["longest_edge"]))
    yield replace(unresized, rule="shortest", size=(side, side))
    yield replace(unresized, rule="exact", size=(side, side))
    if settings.get("crop_pct"):
        # ConvNeXt's processor resizes to more than `side`, and then crops to it.
        larger = int(side / settings["crop_pct"])
        crop = unresized.crop or (side, side)
        yield replace(unresized, rule="shortest", size=(larger, larger), crop=crop)


def _suspect_settings(settings: dict[str, Any], steps: set[str]) -> str:
    """Name the settings that are the likely reason why a processor could not be reproduced."""
    names = sorted(f"do_{step}" for step in steps - _SUPPORTED_STEPS - _LABEL_STEPS)
    names += [name for name in _UNSUPPORTED_SETTINGS if settings.get(name)]
    return ", ".join(names) if names else f"size={settings.get('size')}"


def _height_and_width(size: dict[str, int] | None) -> Size | None:
    if size and size.get("height"):
        return size["height"], size["width"]
    return None


def _with_channels(picture: PIL.Image.Image, channels: int) -> PIL.Image.Image:
    return picture.convert("L" if channels == 1 else "RGB")


def _turns_transparency_white(processor: Any) -> bool:
    """Test the processor on transparent black, which stays black if alpha is only dropped."""
    transparent = PIL.Image.new("RGBA", (64, 64), (0, 0, 0, 0))
    opaque = PIL.Image.new("RGBA", (64, 64), (0, 0, 0, 255))
    return not np.array_equal(*processor([transparent, opaque])["pixel_values"])


def _agrees(prep: ImagePrep, process: Process, max_mean: float = _MAX_MEAN_DIFFERENCE) -> bool:
    """Return whether `prep` gives the library's pixels for each of the sample pictures."""
    pixel_step = prep.scale / min(prep.std)  # one step of a uint8 pixel, once normalised
    for size in samples.SIZES:
        picture = samples.picture(*size)
        ours = prep.prepare(picture)
        theirs = process(picture)
        for name in ours.keys() & theirs.keys():
            if ours[name].shape != tuple(theirs[name].shape[1:]):
                return False
            difference = np.abs(ours[name] - np.asarray(theirs[name][0]))
            if difference.max() > _MAX_DIFFERENCE * pixel_step:
                return False
            if difference.mean() > max_mean * pixel_step:
                return False
    return True
