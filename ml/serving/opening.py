"""`load` gives a model that is called like a function, and returns what `predict` would add."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

from ndspark.ml.answering.choosing import Outputs
from ndspark.ml.answering.outline import ModelOutline
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.graph.model import loading
from ndspark.ml.graph.model.buffered import BufferedModel
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.hub.sources import resolve
from ndspark.ml.serving.sessions import Sessions
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import ship

if TYPE_CHECKING:
    from ndspark.ml.serving.loaded import LoadedModel


def load(
    source: ModelSource,
    *,
    inputs: Sequence[str] | Mapping[str, str] | str | None = None,
    outputs: Outputs = None,
    batch_size: int | None = None,
    provider: str | None = None,
    pre: ModelSource | None = None,
    errors: str = "raise",
    threshold: float = 0.5,
    prefix: str | None = None,
    long_texts: str = "cut",
    candidate_labels: Sequence[str] | None = None,
    template: str | None = None,
    threads: int | None = None,
) -> "LoadedModel":
    """Return a model to call in this process, with no Spark and no Java.

    Calling it with texts, photos or arrays returns a pandas DataFrame of the columns that `predict`
    adds. `source` and the options are those of `predict`. `inputs` is needed only to choose among a
    DataFrame's columns, and may also list the inputs, as `["text", "text_pair"]` does for pairs.
    `threads` is the most cores that one call uses, by default all.
    """
    options = ScoringOptions.from_arguments(locals())
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise UserError(f"threads is {threads!r}, expected a whole number from 1.")
    if isinstance(inputs, list | tuple):
        options = replace(options, inputs={name: name for name in inputs})
    if pre is not None:
        options = replace(options, pre=loading.load_model(resolve(pre)))
    return _open(BufferedModel.read(resolve(source)), outputs, options, threads)


def _open(
    model: BufferedModel, outputs: Outputs, options: ScoringOptions, threads: int | None
) -> "LoadedModel":
    """Plan how to feed the model while another thread opens its session, which takes as long."""
    with ThreadPoolExecutor(1, "ndspark") as pool:
        sessions = pool.submit(Sessions, model, threads or ship.task_cores(), options.provider)
        # This imports pandas, which can use the same wait.
        from ndspark.ml.serving.bindings import Bindings
        from ndspark.ml.serving.loaded import LoadedModel

        bindings = Bindings(ModelOutline(model.outline), outputs, options)
        return LoadedModel(bindings, sessions.result(), (_open, (model, outputs, options, threads)))
