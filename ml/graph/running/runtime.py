"""Open onnxruntime sessions. No other module chooses a session's options.

`make_session` has the options that `predict` runs a model with, and whatever else runs or times a
model uses it too. The other functions each serve one purpose that those options do not suit.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import onnxruntime as ort

from ndspark.ml.graph.model import binding, linked, loading, weights
from ndspark.ml.graph.model.buffered import BufferedModel
from ndspark.ml.graph.model.describe import count_bytes
from ndspark.spark_ext.errors import UserError, unknown

Runnable = onnx.ModelProto | BufferedModel | bytes | str  # A string is the path of a local file.

_CPU = "CPUExecutionProvider"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"

# On a CPU, onnxruntime 1.32's fused kernel makes MiniLM a tenth slower than the separate operators.
_SLOW_CPU_FUSIONS = ("SkipLayerNormFusion",)


def make_session(
    model: Runnable, *, threads: int = 0, providers: Sequence[str] = (), shares_cores: bool = False
) -> ort.InferenceSession:
    """Open a session on `threads` cores (0 means all), or say why onnxruntime refuses the model.

    With `shares_cores`, idle threads sleep. By default they spin, which slows all other work.
    """
    for provider in providers:
        if provider not in ort.get_available_providers():
            raise unknown("execution provider", provider, ort.get_available_providers())
    options = _options(threads)
    if shares_cores:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if all(map(is_cpu, providers)):
        return _open(model, options)
    return _open(model, options, providers, disabled_fusions=())


def is_cpu(provider: str | None) -> bool:
    """Say whether an execution provider is the CPU's, which is the default."""
    return provider in (None, _CPU)


def profiling_session(model: Runnable, file_prefix: str) -> ort.InferenceSession:
    """Open a one-thread session that records each kernel's time in a file with this prefix."""
    options = _options(threads=1)
    options.enable_profiling = True
    options.profile_file_prefix = file_prefix
    return _open(model, options)


def stock_session(model: Runnable, *, threads: int) -> ort.InferenceSession:
    """Open a session with all of onnxruntime's fusions, as a program outside ndspark would."""
    return _open(model, _options(threads), disabled_fusions=())


def check_loads(model: Runnable) -> None:
    """Raise a `UserError` if onnxruntime refuses the model."""
    _open_without_copying_weights(model, threads=1)


def low_memory_session(model: onnx.ModelProto, *, threads: int, has_arena: bool = True) -> Any:
    """Return a session that, for a huge model, takes little more memory than one of its runs.

    An arena makes small runs faster, but holds on to about twice the memory that a run needs.
    """
    if linked.is_huge(model) and linked.is_linked(model):
        return _SessionPerRun(model, threads)
    options = _options(threads)
    options.enable_cpu_mem_arena = has_arena
    return _open(model, options)


class _SessionPerRun:
    """Stands in for a session, but opens one for each run and so holds no weights between runs."""

    def __init__(self, model: onnx.ModelProto, threads: int) -> None:
        self._linked, self._threads = linked.LinkedModel(model), threads
        self._inputs = [binding.Port.of(value) for value in model.graph.input]

    def get_inputs(self) -> list[binding.Port]:
        return self._inputs

    def run(self, outputs: Any, feeds: Any) -> Any:
        return _open_without_copying_weights(self._linked.model, self._threads).run(outputs, feeds)


def _open_without_copying_weights(model: Runnable, threads: int) -> ort.InferenceSession:
    """By default onnxruntime copies each weight into a layout that multiplies faster."""
    options = _options(threads)
    options.add_session_config_entry("session.disable_prepacking", "1")
    return _open(model, options)


def _options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Failures are raised, so logging them would say it twice.
    return options


def _open(
    model: Runnable,
    options: ort.SessionOptions,
    providers: Sequence[str] = (_CPU,),
    disabled_fusions: Sequence[str] = _SLOW_CPU_FUSIONS,
) -> ort.InferenceSession:
    if isinstance(model, onnx.ModelProto) and linked.is_linked(model):
        options.add_session_config_entry(_DATA_FOLDER, linked.ROOT)
    if isinstance(model, BufferedModel):
        options.add_session_config_entry("session.prepack.enable_parallel", "1")
        buffers = list(model.buffers.values())
        options.add_external_initializers_from_files_in_memory(
            list(model.buffers), buffers, [len(buffer) for buffer in buffers]
        )
    with _as_bytes_or_path(model) as data:
        try:
            return ort.InferenceSession(
                data, options, list(providers), disabled_optimizers=list(disabled_fusions)
            )
        except Exception as error:  # onnxruntime's exceptions share no narrower base class.
            raise UserError(f"onnxruntime cannot load the model: {error}") from None


@contextmanager
def _as_bytes_or_path(model: Runnable) -> Iterator[bytes | str]:
    """Yield the model as onnxruntime takes it: as bytes, or past 2 GB as a local file."""
    if isinstance(model, BufferedModel):
        yield model.outline.SerializeToString()
        model.release_pages()
    elif not isinstance(model, onnx.ModelProto):
        yield model
    elif count_bytes(model) < weights.ONE_FILE_BYTES or linked.is_linked(model):
        yield model.SerializeToString()
    else:
        with tempfile.TemporaryDirectory() as folder:
            loading.save_model(model, f"{folder}/model.onnx")
            yield f"{folder}/model.onnx"
