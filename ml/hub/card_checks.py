"""Check a card that was read from a file: its own values, and that they fit its model."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
import PIL.Image

from ndspark.ml import tasks
from ndspark.ml.graph.model.binding import Port, shape_text
from ndspark.ml.hub.pixels import RULES, ImagePrep
from ndspark.ml.hub.text import FIELDS, TextPrep
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.types.pixels import MAX_PIXELS

_MAX_INTEGER = 2**31 - 1
_FLOAT32 = np.finfo(np.float32)


class _Expected(NamedTuple):
    """What a field may hold."""

    text: str
    fits: Callable[[Any], bool]

    def or_null(self) -> "_Expected":
        return _Expected(f"{self.text}, or null", lambda value: value is None or self.fits(value))


def _integer(low: int, high: int) -> _Expected:
    text = f"a whole number from {low} to {high:,}"
    return _Expected(text, lambda value: type(value) is int and low <= value <= high)


def _one_of(known: Collection[str]) -> _Expected:
    text = f"one of {', '.join(known)}"
    return _Expected(text, lambda value: isinstance(value, str) and value in known)


def _list(item: _Expected, *lengths: int) -> _Expected:
    def fits(value: Any) -> bool:
        has_length = isinstance(value, tuple) and (not lengths or len(value) in lengths)
        return has_length and all(map(item.fits, value))

    count = f" of {' or '.join(map(str, lengths))}" if lengths else ""
    return _Expected(f"a list{count}, each {item.text}", fits)


def _is_text(value: Any) -> bool:
    """JSON can hold half of a surrogate pair, which no library takes."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def _is_pads(value: Any) -> bool:
    if not isinstance(value, dict) or "input_ids" not in value or value.get("attention_mask"):
        return False
    return all(name in FIELDS and _TOKEN_ID.fits(pad) for name, pad in value.items())


def _is_prompts(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_text, (*value, *value.values())))


_TEXT = _Expected("a text", _is_text)
_FLAG = _Expected("true or false", lambda value: isinstance(value, bool))
_NUMBER = _Expected(
    "a finite number",
    lambda value: type(value) in (int, float) and abs(value) <= float(_FLOAT32.max),
)
_POSITIVE = _Expected("a number above 0", lambda value: _NUMBER.fits(value) and value > 0)
_TOKEN_ID = _integer(0, _MAX_INTEGER)
_SIDES = _list(_integer(1, MAX_PIXELS), 2)
_SIZE = _Expected(
    f"a height and a width of 1 to {MAX_PIXELS:,} pixels",
    lambda value: _SIDES.fits(value) and math.prod(value) <= MAX_PIXELS,
)

_TEXT_FIELDS = {
    "tokenizer": _TEXT,
    "pads": _Expected("a padding id for input_ids, and 0 for any attention_mask", _is_pads),
    "limit": _integer(1, _MAX_INTEGER).or_null(),
    "cut_side": _one_of(("left", "right")),
    "prompt": _TEXT,
    **dict.fromkeys(("strip", "lower", "never_pad"), _FLAG),
}
_IMAGE_FIELDS = {
    "rule": _one_of(RULES),
    "size": _list(_integer(0, _MAX_INTEGER), 2),
    "resample": _one_of([kind.name.lower() for kind in PIL.Image.Resampling]),
    "crop": _SIZE.or_null(),
    "scale": _POSITIVE,
    "mean": _list(_NUMBER, 1, 3),
    "pad_to": _SIZE.or_null(),
    "input": _TEXT,
    "mask": _TEXT.or_null(),
    **dict.fromkeys(("crop_to_even", "bgr", "on_white", "reduce_labels"), _FLAG),
}


def _check(section: str, values: Any, fields: Mapping[str, _Expected]) -> None:
    for name, expected in fields.items():
        value = getattr(values, name)
        if not expected.fits(value):
            raise ValueError(f"{section}{name} is {value!r:.60}, expected {expected.text}")


def check_values(card: Any) -> None:
    """Raise a `ValueError` that names the first field of a `Card` whose value is impossible."""
    fields = {
        "task_name": _one_of(tasks.names()).or_null(),
        "problem": _one_of(tasks.problems()),
        "classes": _list(_TEXT).or_null(),
        "source": _TEXT.or_null(),
        "pooling_skips_prompt": _FLAG,
        "prompts": _Expected("a text for each name", _is_prompts).or_null(),
        "similarity": _TEXT.or_null(),
    }
    _check("", card, fields)
    if card.text:
        _check("text.", card.text, _TEXT_FIELDS)
    if card.image:
        _check("image.", card.image, _IMAGE_FIELDS)
        _check_image_steps(card.image)


def _check_image_steps(image: ImagePrep) -> None:
    """Check the fields whose range depends on other fields."""
    channels = len(image.mean)
    fields = {
        "std": _list(_POSITIVE, *{1, channels}),
        "fill": _list(_integer(0, 255), channels).or_null(),
    }
    if image.rule in ("exact", "cover"):
        fields["size"] = _SIZE
    elif image.rule in ("between", "within", "inside"):
        fields["size"] = _list(_integer(1, _MAX_INTEGER), 2)
    _check("image.", image, fields)
    if image.rule == "shortest" and not _SIZE.fits(image.size[:1] * 2):
        raise ValueError(f"image.size is {image.size}, expected {_SIZE.text}")
    if (255 * image.scale + max(map(abs, image.mean))) / min(image.std) > float(_FLOAT32.max):
        raise ValueError("image.scale, image.mean and image.std give pixels past float32's range")
    if image.scale / max(image.std) < float(_FLOAT32.smallest_normal):
        raise ValueError("image.scale and image.std give pixels that float32 cannot tell apart")
    unpadded = image.crop or (image.size if image.rule == "exact" else (0, 0))
    if image.pad_to and any(np.greater(unpadded, image.pad_to)):
        raise ValueError(f"image.pad_to is {image.pad_to}, expected at least {unpadded}")
    if image.mask == image.input:
        raise ValueError(f"image.input and image.mask both name {image.input!r}")


def check_text_fits(prep: TextPrep, model: onnx.ModelProto, ports: Mapping[str, Port]) -> None:
    """Refuse a tokeniser that does not work, or whose tokens the model cannot take."""
    (example,) = prep.encode([""]).cells["input_ids"]  # It has the special tokens.
    for name in prep.inputs:
        port = ports[name]
        kinds = "iufb" if name == "attention_mask" else "iuf"
        if np.dtype(port.dtype or object).kind not in kinds or not _takes_tokens(port):
            raise _misfit(f"its tokeniser gives whole numbers, and the input {name!r} is {port}")
    tokenizer = prep.load().tokenizer
    # A token that was added after training may lack a row. Only a text that has it then fails.
    ordinary_tokens = tokenizer.vocabulary_size - len(tokenizer.added_tokens)
    highest = {"input_ids": max(ordinary_tokens - 1, example.max(initial=0))}
    for name in set(prep.inputs) - {"attention_mask"}:
        needed = max(highest.get(name, 0), prep.pads[name])
        rows = embedding_rows(model, name)
        if rows is not None and needed >= rows:
            raise _misfit(f"it gives {name} up to {needed:,}, and the model embeds only {rows:,}")


def _takes_tokens(port: Port) -> bool:
    return port.shape is None or len(port.shape) == 2


def embedding_rows(model: onnx.ModelProto, name: str) -> int | None:
    """Return the rows of the table that an input is looked up in, if that is plain to see."""
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    for node in model.graph.node:
        has_other_axis = any(attribute.i for attribute in node.attribute)
        is_lookup = node.op_type == "Gather" and node.input[1:] == [name] and not has_other_axis
        if is_lookup and shapes.get(node.input[0]):
            return shapes[node.input[0]][0]
    return None


def check_image_fits(prep: ImagePrep, ports: Mapping[str, Port]) -> None:
    """Refuse a preprocessing whose pixels can never have the shape that the model takes."""
    sides: tuple[int | str, ...] = prep.shape or ("height", "width")
    shape: tuple[int | str, ...] = ("batch", len(prep.mean), *sides)
    port = ports[prep.input]
    if not (port.takes(shape) or port.takes(shape[1:])):
        raise _misfit(f"it gives pixels {shape_text(shape)}, and the input {port.name!r} is {port}")


def check_image_is_not_skipped(prep: ImagePrep, ports: Mapping[str, Port], fed: Port) -> None:
    """Refuse to give raw pictures to the float input `fed` because `prep` names a missing one."""
    if prep.input not in ports and np.dtype(fed.dtype or object).kind == "f":
        raise _misfit(
            f"it prepares pictures for {prep.input!r}, which is no input, so {fed.name!r} would "
            "get them unprepared"
        )


def _misfit(cause: str) -> UserError:
    return UserError(f"the model's card does not fit its graph: {cause}. Export the model again.")
