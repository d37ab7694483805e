"""Read timm's data config, or the steps of a torchvision transform, as an `ImagePrep`."""

import math
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image

from ndspark.ml.hub import card_checks
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.pixels import ImagePrep, Size
from ndspark.spark_ext.errors import UserError, unknown

# What a data config means if it leaves these out: the whole picture, stretched as the loaders do.
_WHOLE_PICTURE = {"interpolation": "bilinear", "crop_pct": 1.0, "crop_mode": "squash"}
_REQUIRED_KEYS = ("input_size", "mean", "std")
_CROP_MODES = ("center", "squash", "border")

# torchvision's and timm's steps, by the names of their classes.
_FROM_PICTURE = ("ToTensor", "MaybeToTensor", "PILToTensor", "MaybePILToTensor", "ToImage")
# These steps need no setting of their own. The comparison on samples shows what they do.
_PLAIN_STEPS = (
    *_FROM_PICTURE,
    *("ToDtype", "ConvertImageDtype", "ToPureTensor", "ToPILImage", "RGB", "Grayscale"),
    *("Identity", "Lambda", "function"),
)
_PRESETS = ("ImageClassification", "SemanticSegmentation")  # what `weights.transforms()` returns


def per_channel(values: Any, channels: int) -> tuple[float, ...]:
    """Return one value for each channel, from either that or a single value."""
    values = np.ravel(np.asarray(values))
    if channels not in (1, 3) or len(values) not in (1, channels):
        raise UserError(
            f"it takes {channels} channels and normalises {len(values)}. Expected 1 or 3 of both. "
            "Pass the mean and std that it was trained with in its preprocessor."
        )
    return tuple(map(float, np.broadcast_to(values, channels)))


def of_data_config(settings: Mapping[str, Any]) -> ImagePrep:
    """Describe what timm does to evaluate a model, given the dict of `resolve_data_config`."""
    config = _checked_config(settings)
    channels, height, width = map(int, config["input_size"])
    size = (math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"]))
    rule = _resize_rule(config["crop_mode"], size)
    mean = per_channel(config["mean"], channels)
    prep = ImagePrep(
        rule=rule,
        size=size,
        resample=config["interpolation"],
        crop=(height, width),
        crop_to_even=True,
        fill=tuple(round(255 * value) for value in mean) if rule == "inside" else None,
        mean=mean,
        std=per_channel(config["std"], channels),
    )
    try:
        card_checks.check_values(Card(None, image=prep))
    except ValueError as error:
        raise UserError(f"the data config {dict(settings)} is not valid: {error}.") from None
    return prep


def _checked_config(settings: Mapping[str, Any]) -> dict[str, Any]:
    known = (*_REQUIRED_KEYS, *_WHOLE_PICTURE)
    # A model's whole `pretrained_cfg` has many other keys.
    for key in () if "architecture" in settings else settings:
        if key not in known:
            raise unknown("key of a data config", str(key), known)
    if missing := [key for key in _REQUIRED_KEYS if key not in settings]:
        raise UserError(
            f"the data config lacks {' and '.join(missing)}. Each pixel becomes "
            "(pixel / 255 - mean) / std, so a mean of 0 and a std of 1 / 255 leave it as it is."
        )
    config = _WHOLE_PICTURE | dict(settings)
    size: Any = config["input_size"]
    if np.shape(size) != (3,) or size[0] not in (1, 3):
        raise UserError(
            f"input_size is {size!r}, expected (channels, height, width), with 1 or 3 channels. "
            "That holds for a model that takes its channels last too."
        )
    if not isinstance(config["crop_pct"], numbers.Real) or not float(config["crop_pct"]) > 0:
        raise UserError(f"crop_pct is {config['crop_pct']!r}, expected a share above 0.")
    if config["crop_mode"] not in _CROP_MODES:
        raise unknown("crop_mode", str(config["crop_mode"]), _CROP_MODES)
    return config


def _resize_rule(crop_mode: str, size: Size) -> str:
    if crop_mode == "squash":
        return "exact"
    if crop_mode == "border":
        return "inside"
    return "shortest" if size[0] == size[1] else "cover"


def steps_of(transform: Any) -> Iterator[Any]:
    """Yield the steps of a `Compose`, at any depth, or else the transform itself."""
    name = type(transform).__name__
    if name not in ("Compose", "Sequential"):
        yield transform
        return
    for step in transform.transforms if name == "Compose" else transform:
        yield from steps_of(step)


def takes_tensors(transform: Any) -> bool:
    """Say whether a transform starts from a uint8 tensor, as the loaders give, or a picture."""
    for step in steps_of(transform):
        if type(step).__name__ in (*_FROM_PICTURE, *_PRESETS):
            return False
        if type(step).__name__ == "ToPILImage":
            break
    return True


def of_transform(transform: Any, channels: int | None) -> ImagePrep:
    """Describe a torchvision transform, for a model that takes this many channels, if known."""
    prep = ImagePrep(crop_to_even=True)
    mean: Any = 0
    std: Any = 1
    for step in steps_of(transform):
        name = type(step).__name__
        if name in ("Normalize", *_PRESETS):
            mean, std = step.mean, step.std
        if name == "Grayscale":
            channels = step.num_output_channels
        if name != "Normalize" and name not in _PLAIN_STEPS:
            prep = _with_geometry(prep, step)
    if channels is None:
        channels = 1 if np.shape(mean) == (1,) else 3
    return replace(prep, mean=per_channel(mean, channels), std=per_channel(std, channels))


def _with_geometry(prep: ImagePrep, step: Any) -> ImagePrep:
    """Add a step that resizes or crops, and refuse any other."""
    name = type(step).__name__
    if name in _PRESETS:
        crop = getattr(step, "crop_size", None)
        prep = replace(prep, crop=crop and _pair(crop))
        return _resized(prep, step.resize_size, step) if step.resize_size else prep
    if name == "Resize" and step.max_size is None:
        return _resized(prep, step.size, step)
    if name == "ResizeKeepRatio":
        return replace(_resized(prep, step.size, step), rule="inside" if step.longest else "cover")
    if name == "CenterCrop":
        return replace(prep, crop=_pair(step.size))
    if name == "CenterCropOrPad":
        fill = tuple(step.fill) if np.ndim(step.fill) else None
        return replace(prep, crop=_pair(step.size), fill=fill)
    raise UserError(
        f"the preprocessor has the step {name}, which ndspark cannot store in a model. Pass the "
        "transform that you validate with: Resize with no max_size, CenterCrop, Grayscale, "
        "ToTensor or ToDtype, and Normalize."
    )


def _resized(prep: ImagePrep, size: Any, step: Any) -> ImagePrep:
    interpolation = getattr(step.interpolation, "value", step.interpolation)
    if isinstance(interpolation, int):  # one of Pillow's constants
        interpolation = PIL.Image.Resampling(interpolation).name.lower()
    prep = replace(prep, resample=interpolation.removesuffix("-exact"))
    if np.size(size) == 2:
        return replace(prep, rule="exact", size=_pair(size))
    return replace(prep, rule="shortest", size=_pair(size))


def _pair(size: Any) -> Size:
    height, width = np.broadcast_to(size, 2).tolist()
    return height, width
