"""Export any torch module, given its preprocessing or an example of its inputs."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from typing import Any

import onnx
import torch

from ndspark.ml.hub.card import Card
from ndspark.ml.hub.exporting import check, examples, pictures, tokens, trace
from ndspark.ml.hub.exporting.checkpoint import Checkpoint
from ndspark.ml.hub.exporting.examples import Example
from ndspark.ml.hub.exporting.loaded import ExportableModel, Tensors
from ndspark.ml.hub.library_messages import first_line
from ndspark.ml.hub.text import FIELDS
from ndspark.ml.tasks import SingleLabelClassification, Task, TokenClassification
from ndspark.spark_ext.errors import UserError

Call = Callable[[Tensors], Any]  # from the export's inputs to whatever the module returns

# Other names, such as `padding_mask`, are often those of a mask that is 1 on the padding.
_OTHER_TOKEN_NAMES = {"mask": "attention_mask", "segment_ids": "token_type_ids"}
_TRACED_ROWS = 2  # torch would fix an axis of size 1.


class Outputs:
    """Names a module's outputs. `class_count`, if known, helps to find the one for the task."""

    def __init__(self, task: Task | None, class_count: int | None) -> None:
        self.task = task
        self._class_count = class_count

    def reader(self, call: Call, batch: Tensors) -> Callable[[Tensors], Tensors]:
        """Return a function that calls the module and names its outputs, after trying `batch`."""
        rows = len(next(iter(batch.values())))
        # A loss, or anything else that is one number for the whole batch, is left out.
        found = {name: value for name, value in _flatten(call(batch)).items() if value.ndim}
        if not found or any(len(value) != rows for value in found.values()):
            raise UserError(
                f"for {rows} rows it gives {examples.describe(found) or 'no tensor'}, expected "
                "tensors with the rows on their first axis. Wrap it in a module that returns those."
            )
        names = {name: f"{name}_output" if name in batch else name for name in found}
        lone_score = self._find_lone_score(found)
        if self.task and len(self.task.outputs) == 1:
            main = lone_score or self._find_main(self.task, found)
            del names[main]
            names = {main: self.task.outputs[0], **names}

        def run(inputs: Tensors) -> Tensors:
            outputs = _flatten(call(inputs))
            for name, value in found.items():
                if name == lone_score:
                    outputs[name] = outputs[name].reshape(-1, 1)
                elif outputs[name].ndim < value.ndim:  # A bare `squeeze()` drops a batch of one.
                    outputs[name] = outputs[name][None]
            return {new_name: outputs[name] for name, new_name in names.items()}

        return run

    def _find_lone_score(self, found: Tensors) -> str | None:
        """Name the only output, if it is one score for each row, with no axis for scores."""
        if not self.task or self.task.name != SingleLabelClassification.name or len(found) > 1:
            return None
        ((name, value),) = found.items()
        return name if value.ndim == 1 and value.is_floating_point() else None

    def _find_main(self, task: Task, found: Tensors) -> str:
        (needed,) = task.outputs
        fitting = [name for name, value in found.items() if value.ndim == task.output_rank]
        if needed in fitting:
            return needed
        if len(fitting) > 1 and task.class_axis is not None:
            sizes = {name: found[name].shape[task.class_axis] for name in fitting}
            fitting = [name for name in fitting if sizes[name] == self._class_count]
        if len(fitting) != 1 or needed in found:
            raise UserError(
                f"the task {task.name!r} needs one output with {task.output_rank} axes, and it "
                f"gives {examples.describe(found)}. Wrap it in a module that returns only that one."
            )
        return fitting[0]


def _flatten(result: Any, name: str = "") -> Tensors:
    """Name the tensors in what a module returns, by their keys, their fields or their places."""
    if isinstance(result, torch.Tensor):
        return {name or "output": result}
    parts: Mapping[Any, Any] = {}
    if isinstance(result, Mapping):
        parts = result
    elif hasattr(result, "_asdict"):
        parts = result._asdict()
    elif is_dataclass(result):
        parts = {field.name: getattr(result, field.name) for field in fields(result)}
    elif isinstance(result, tuple | list):
        parts, name = dict(enumerate(result)), name or "output"
    tensors: Tensors = {}
    for key, part in parts.items():
        tensors |= _flatten(part, f"{name}_{key}" if name else str(key))
    return tensors


@contextmanager
def _explain_failure(inputs: Tensors, advice: str) -> Iterator[None]:
    """Say which inputs the module's own code failed on."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # A module's own code may raise anything.
        raise UserError(
            f"it fails on {examples.describe(inputs)} ({type(error).__name__}: "
            f"{first_line(error)}). {advice}"
        ) from error


def refuse_packed_sequences(module: Any) -> None:
    """Make the module's recurrent layers explain why a packed input cannot be exported."""

    def refuse(_layer: Any, arguments: tuple[Any, ...]) -> None:
        if any(isinstance(value, torch.nn.utils.rnn.PackedSequence) for value in arguments):
            raise UserError(
                "it packs its sequences, which torch cannot export. Wrap it in a module that takes "
                "only the ids, with no mask or lengths, and does not pack them. ndspark pads no "
                "row of such a model, so the results are the same."
            )

    for layer in module.modules():
        if isinstance(layer, torch.nn.RNNBase):
            layer.register_forward_pre_hook(refuse)


def load(
    module: Any, outputs: Outputs, preprocessor: Checkpoint, example: Example | None
) -> ExportableModel:
    """Describe a module that takes what `preprocessor` makes of a text or a picture."""
    task_name = outputs.task.name if outputs.task else None
    call: Call
    if pictures.present(preprocessor) or preprocessor.library == "timm":
        shape = example.picture_shape if example else None
        image, preprocess = pictures.for_module(module, preprocessor, shape)
        card = Card(task_name, image=image)
        advice = (
            "If it takes pictures of one size, resize to that in the preprocessor, or pass a "
            "batch of them as example=."
        )

        def call(inputs: Tensors) -> Any:
            return module(inputs[image.input])

    else:
        call, accepted = _text_call(module, example)
        text, preprocess = tokens.for_model(preprocessor, tokens.positions(module), accepted)
        if isinstance(outputs.task, TokenClassification):
            tokens.check_words(text, preprocess)
        card = Card(task_name, text=text)
        advice = (
            "Pass the tokeniser that it was trained with, with its model_max_length set to the "
            "most tokens that the module takes."
        )
    batch = check.to_tensors(trace.example_batch(card)[0])
    with _explain_failure(batch, advice):
        run = outputs.reader(call, batch)

    def reference(row: Any) -> Tensors:
        inputs = {name: value for name, value in preprocess(row).items() if name in card.inputs}
        with _explain_failure(inputs, advice):
            return run(inputs)

    return ExportableModel(card, module, run, reference)


def _text_call(module: Any, example: Example | None) -> tuple[Call, list[str]]:
    """Return the way to give tokens to a module, and which of a tokeniser's outputs it takes."""
    if example and "input_ids" in example.arrays and example.arrays.keys() <= FIELDS.keys():
        return example.call, list(example.arrays)
    parameters = inspect.signature(module.forward).parameters
    by_position = [] if "input_ids" in parameters else ["input_ids"]
    keywords = {}
    for name, parameter in list(parameters.items())[len(by_position) :]:
        field = _OTHER_TOKEN_NAMES.get(name, name)
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if field in FIELDS:
            keywords[field] = name
        elif parameter.default is parameter.empty and not is_variadic:
            raise UserError(
                f"its forward needs {name}, and a tokeniser gives {', '.join(FIELDS)}. Wrap it in "
                "a module that takes those."
            )
    kinds = [parameter.kind for parameter in parameters.values()]
    if inspect.Parameter.VAR_KEYWORD in kinds:  # It passes the others on to an encoder.
        if kinds[0] in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD):
            by_position = []
        keywords = {name: name for name in FIELDS if name not in by_position} | keywords

    def call(inputs: Tensors) -> Any:
        named = {name: inputs[field] for field, name in keywords.items() if field in inputs}
        return module(*(inputs[field] for field in by_position), **named)

    return call, [*by_position, *keywords]


def export_by_example(module: Any, outputs: Outputs, example: Example) -> onnx.ModelProto:
    """Trace and check a module that has no preprocessing, and return it with no card.

    The batch is free. So is the length of token ids, unless the module or its trace fixes it.
    """
    batch = check.to_tensors(example.batch(_TRACED_ROWS))
    advice = (
        f"Those are two rows of the example, which has {examples.describe(example.arrays)}. It "
        "must be a batch as the module takes it, with the rows on the first axis."
    )
    with _explain_failure(batch, advice):
        run = outputs.reader(example.call, batch)
    loaded = ExportableModel(Card(None), module, run, run)
    if example.token_inputs:
        with suppress(Exception):  # Whatever is not due to the length fails again below.
            check.run_source(loaded, example.batch(1, example.token_inputs))
            return _trace(loaded, example, example.token_inputs)
    return _trace(loaded, example, [])


def _trace(loaded: ExportableModel, example: Example, any_length: list[str]) -> onnx.ModelProto:
    batch = example.batch(_TRACED_ROWS)
    outputs = check.run_source(loaded, batch)
    check.check_source(loaded, batch, outputs)
    axes = {
        name: {0: "batch", 1: "length"} if name in any_length else {0: "batch"} for name in batch
    }
    model = trace.trace(loaded.model, loaded.run, batch, axes, list(outputs))
    others = [example.batch(1, any_length), example.batch(3), example.varied_batch(5)]
    check.check_batches(model, loaded, others)
    return model
