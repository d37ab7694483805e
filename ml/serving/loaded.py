"""`load` gives a model that is called like a function, and returns what `predict` would add."""

import functools
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime as ort
import pandas as pd
from pyspark.sql import types as T

from ndspark.ml.answering.choosing import Outputs
from ndspark.ml.answering.new_columns import ComputedChunk, NewColumns
from ndspark.ml.answering.outline import ModelOutline
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.graph.model import loading
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.graph.model.buffered import BufferedModel
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.hub.card import Card
from ndspark.ml.hub.sources import resolve
from ndspark.ml.serving import arguments, frames
from ndspark.ml.serving.sessions import Sessions
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.spark import ship

_MAX_BINDINGS = 32  # The plans for this many different sets of columns are kept.
_NOT_GIVEN: Any = object()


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
    return LoadedModel(BufferedModel.read(resolve(source)), outputs, options, threads)


class LoadedModel:
    """What `load` returns. Threads may call it at once, and it is pickled with its weights."""

    def __init__(
        self, model: BufferedModel, outputs: Outputs, options: ScoringOptions, threads: int | None
    ) -> None:
        self._arguments = (model, outputs, options, threads)
        self._outline = ModelOutline(model.outline)
        self._outputs = outputs
        self._options = options
        self._sessions = Sessions(model, threads or ship.task_cores(), options.provider)
        self._default = self._bind(self._outline.make_argument_feeder(options)[0])
        self._bindings: dict[tuple[frozenset[str], bool], _Binding] = {}
        self._lock = threading.Lock()

    @property
    def inputs(self) -> list[Port]:
        """The inputs that a call gives, each with its `name`, `dtype` and `shape`."""
        return list(self._default.feeder.routing.exposed_inputs)

    @property
    def schema(self) -> T.StructType:
        """The columns that a call returns, with the types that `predict` gives them."""
        return self._default.new_columns.schema()

    @property
    def card(self) -> Card | None:
        """The model's task, classes and preprocessing, if it was exported with them."""
        return self._outline.card

    def __call__(self, data: Any = _NOT_GIVEN, /, **inputs: Any) -> pd.DataFrame:
        """Return a DataFrame with a row for each row that is given. A None gives nulls.

        `data` is a list, an array or a Series of texts, photos or tensors, or one text or photo,
        or a DataFrame. A photo is a PIL image, an `Image`, a file's bytes, uint8 pixels, a path or
        a URI. A model with several inputs takes them as keywords, such as `text` and `text_pair`.
        """
        binding, given = self._choose_binding(data, inputs)
        columns, index = arguments.read_columns(
            {name: given[name] for name in binding.names}, binding.kinds
        )
        schema = binding.schema_for(columns)
        chunks, rows = binding.compute(self._sessions, columns, schema)
        cut_texts = sum(chunk.cut_texts for chunk in chunks)
        if message := binding.new_columns.describe_cut_texts(cut_texts):
            warnings.warn(message, stacklevel=2)
        return frames.to_frame([chunk.arrays for chunk in chunks], schema, rows, index)

    def _choose_binding(
        self, data: Any, keywords: Mapping[str, Any]
    ) -> tuple["_Binding", Mapping[str, Any] | pd.DataFrame]:
        """Return the plan for a call's arguments, and those arguments by their columns' names."""
        default = self._default
        if data is _NOT_GIVEN and keywords:
            return self._binding_for(keywords, is_table=False), keywords
        if data is _NOT_GIVEN:
            raise UserError(f"the model was given nothing. Call it as {self._usage()}.")
        table = arguments.as_named_columns(data)
        if table is not None:
            if keywords:
                raise UserError("give the model either a table or keywords, and not both.")
            return self._binding_for(table, is_table=True), table

        first = default.names[0]
        if first in keywords or (len(default.names) > 1 and not keywords):
            raise UserError(f"give the model each of its inputs once, as {self._usage()}.")
        if default.feeder.routing.text:
            arguments.refuse_listed_pairs(data)
        given = {first: data, **keywords}
        return self._binding_for(given, is_table=False), given

    def _binding_for(self, names: Iterable[Any], *, is_table: bool) -> "_Binding":
        """Return the plan for a table's columns, or for keywords, which all name inputs."""
        columns = list(names)
        chosen = self._options.inputs
        if not all(isinstance(name, str) for name in columns):
            raise UserError(
                f"the columns are named {columns[:5]}, expected strings. Name them, or give the "
                "rows as an array."
            )
        is_renamed = is_table and isinstance(chosen, Mapping) and list(chosen) != [*chosen.values()]
        if set(columns) == set(self._default.names) and not is_renamed:
            return self._default
        key = (frozenset(columns), is_table)
        if binding := self._bindings.get(key):
            return binding
        options = self._options
        if not is_table:
            options = replace(options, inputs={name: name for name in columns})
        binding = self._bind(self._outline.make_feeder(columns, options))
        with self._lock:
            if len(self._bindings) == _MAX_BINDINGS:
                del self._bindings[next(iter(self._bindings))]
            return self._bindings.setdefault(key, binding)

    def _bind(self, feeder: Feeder) -> "_Binding":
        new_columns = NewColumns.choose(self._outline, feeder, self._outputs, [], self._options)
        if not self._sessions.on_cpu:
            new_columns.plan.use_accelerator()
        return _Binding(new_columns)

    def _usage(self) -> str:
        return f"model({', '.join(f'{name}=[...]' for name in self._default.names)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedModel, self._arguments

    def __repr__(self) -> str:
        return f"<LoadedModel: {', '.join(self._default.names)} -> {', '.join(self.schema.names)}>"


class _Binding:
    """The plan for one set of columns. It is made once, and serves every call that gives those."""

    def __init__(self, new_columns: NewColumns) -> None:
        self.new_columns = new_columns
        self.feeder = new_columns.plan.feeder
        self.names = list(dict.fromkeys(self.feeder.columns.values()))
        self.kinds = arguments.ColumnKinds.of(self.feeder)
        self._decode = functools.partial(arguments.decode, names=self.names, kinds=self.kinds)
        self._schema = new_columns.schema()

    def schema_for(self, columns: Sequence[Rows]) -> T.StructType:
        """Return the new columns' types. They differ if the first good row has no batch axis."""
        routing = self.feeder.routing
        if routing.text or routing.image:
            return self._schema
        for row in range(len(columns[0])):
            with suppress(UserError):  # Scoring reports the row's error.
                cells, _ = self._decode([column[row : row + 1] for column in columns])
                for batch in self.feeder.batches(cells):
                    if batch.stacked:
                        return self._schema
                    unstacked = replace(self.new_columns.plan, stacked=False)
                    return replace(self.new_columns, plan=unstacked).schema()
        return self._schema

    def compute(
        self, sessions: Sessions, columns: Sequence[Rows], schema: T.StructType
    ) -> tuple[list[ComputedChunk], np.ndarray | None]:
        """Return the new columns in chunks, and the rows' indices if their order has changed."""
        parts = sessions.divide(self.new_columns.plan, columns)
        if not parts:
            chunks = self.new_columns.compute(sessions.main, [columns], self._decode, schema)
            return list(chunks), None

        def work(
            session: ort.InferenceSession, parts: Iterable[np.ndarray]
        ) -> tuple[list[ComputedChunk], list[np.ndarray]]:
            taken = []

            def batches() -> Iterable[list[Rows]]:
                for rows in parts:
                    taken.append(rows)
                    yield [arguments.take(column, rows) for column in columns]

            return list(self.new_columns.compute(session, batches(), self._decode, schema)), taken

        results = sessions.side_by_side(work, parts)
        rows = np.concatenate([part for _, taken in results for part in taken])
        return [chunk for chunks, _ in results for chunk in chunks], rows
