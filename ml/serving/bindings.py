"""Plan once for each set of columns that a loaded model is called with, and run those plans."""

import functools
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime as ort
from pyspark.sql import types as T

from ndspark.ml.answering.choosing import Outputs
from ndspark.ml.answering.new_columns import ComputedChunk, NewColumns
from ndspark.ml.answering.outline import ModelOutline
from ndspark.ml.feeding.feeder import Feeder
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.graph.running import runtime
from ndspark.ml.graph.running.rows import Rows
from ndspark.ml.serving import arguments
from ndspark.ml.serving.sessions import Sessions
from ndspark.spark_ext.errors import UserError

_MAX_BINDINGS = 32  # The plans for this many different sets of columns are kept.


class Binding:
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


class Bindings:
    """The plans of one loaded model. `default` is the one for the inputs that it was loaded for."""

    def __init__(self, model: ModelOutline, outputs: Outputs, options: ScoringOptions) -> None:
        self.model = model
        self._outputs = outputs
        self.options = options
        self.default = self._bind(model.make_argument_feeder(options)[0])
        self._others: dict[tuple[frozenset[str], bool], Binding] = {}
        self._lock = threading.Lock()

    def find(self, names: Iterable[Any], *, is_table: bool) -> Binding:
        """Return the plan for a table's columns, or for keywords, which all name inputs."""
        columns = list(names)
        chosen = self.options.inputs
        if not all(isinstance(name, str) for name in columns):
            raise UserError(
                f"the columns are named {columns[:5]}, expected strings. Name them, or give the "
                "rows as an array."
            )
        is_renamed = is_table and isinstance(chosen, Mapping) and list(chosen) != [*chosen.values()]
        if set(columns) == set(self.default.names) and not is_renamed:
            return self.default
        key = (frozenset(columns), is_table)
        if binding := self._others.get(key):
            return binding
        options = self.options
        if not is_table:
            options = replace(options, inputs={name: name for name in columns})
        binding = self._bind(self.model.make_feeder(columns, options))
        with self._lock:
            if len(self._others) == _MAX_BINDINGS:
                del self._others[next(iter(self._others))]
            return self._others.setdefault(key, binding)

    def _bind(self, feeder: Feeder) -> Binding:
        new_columns = NewColumns.choose(self.model, feeder, self._outputs, [], self.options)
        if not runtime.is_cpu(self.options.provider):
            new_columns.plan.use_accelerator()
        return Binding(new_columns)
