"""The callable that `load` returns."""

import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import pandas as pd
from pyspark.sql import types as T

from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.graph.model.binding import Port
from ndspark.ml.hub.card import Card
from ndspark.ml.serving import arguments, frames
from ndspark.ml.serving.bindings import Binding, Bindings
from ndspark.ml.serving.sessions import Sessions
from ndspark.spark_ext.errors import UserError

_NOT_GIVEN: Any = object()
_OPTIONS = frozenset(field.name for field in fields(ScoringOptions))


class LoadedModel:
    """What `load` returns. Threads may call it at once, and it is pickled with its weights."""

    def __init__(self, bindings: Bindings, sessions: Sessions, pickled: tuple[Any, ...]) -> None:
        self._bindings = bindings
        self._default = bindings.default
        self._sessions = sessions
        self._pickled = pickled  # It is a function that opens the model again, and its arguments.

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
        return self._bindings.model.card

    def __call__(self, data: Any = _NOT_GIVEN, /, **inputs: Any) -> pd.DataFrame:
        """Return a DataFrame with a row for each row that is given. A None gives nulls.

        `data` is a list, an array or a Series of texts, photos or tensors, or one text or photo,
        or a DataFrame. A photo is a PIL image, an `Image`, an open file or its bytes, uint8
        pixels, a path or a URI. A model with several inputs takes them as keywords, such as `text`
        and `text_pair`.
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
    ) -> tuple[Binding, Mapping[str, Any] | pd.DataFrame]:
        """Return the plan for a call's arguments, and those arguments by their columns' names."""
        default = self._default
        if options := sorted(_OPTIONS.intersection(keywords).difference(default.names)):
            raise UserError(
                f"{options[0]} is chosen when the model is loaded, and not in a call: "
                f"nd.load(source, {options[0]}=...)."
            )
        if data is _NOT_GIVEN and keywords:
            return self._bindings.find(keywords, is_table=False), keywords
        if data is _NOT_GIVEN:
            raise UserError(f"the model was given nothing. Call it as {self._usage()}.")
        table = arguments.as_named_columns(data)
        if table is not None:
            if keywords:
                raise UserError("give the model either a table or keywords, and not both.")
            if len(default.names) == 1 and self._bindings.options.inputs is None:
                arguments.refuse_features(table, default.kinds)
            return self._bindings.find(table, is_table=True), table

        first = default.names[0]
        if first in keywords or (len(default.names) > 1 and not keywords):
            raise UserError(f"give the model each of its inputs once, as {self._usage()}.")
        if default.feeder.routing.text:
            arguments.refuse_listed_pairs(data)
        given = {first: data, **keywords}
        return self._bindings.find(given, is_table=False), given

    def _usage(self) -> str:
        return f"model({', '.join(f'{name}=[...]' for name in self._default.names)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._pickled

    def __repr__(self) -> str:
        return f"<LoadedModel: {', '.join(self._default.names)} -> {', '.join(self.schema.names)}>"
