"""`register_model`: a model as a function in SQL."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import SparkSession

from ndspark.ml.feeding.wiring import Wiring
from ndspark.ml.graph.model import loading
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.hub.sources import resolve
from ndspark.ml.scoring.chunks import Types, fed_type
from ndspark.ml.scoring.options import ScoringOptions
from ndspark.ml.scoring.predictions import Outputs, Prediction
from ndspark.ml.scoring.scorer import Model
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.functions._layouts import guessed
from ndspark.spark_ext.versions import from_arrow_type, register_udf


def register_model(
    spark: SparkSession,
    name: str,
    model: ModelSource,
    *,
    inputs: Sequence[str] | Mapping[str, str] | str | None = None,
    outputs: Outputs = None,
    batch_size: int | None = None,
    provider: str | None = None,
    pre: ModelSource | None = None,
    errors: str = "raise",
) -> None:
    """Make `SELECT name(column) FROM t` run the model, as `predict` would.

    The function takes one argument for each input, in the model's order, or one text or image.
    `inputs` names the arguments in another order, or as `["text", "text_pair"]` for a pair. It
    returns the output, or a struct if there are several or `errors` is "null".
    """
    options = ScoringOptions.from_arguments(locals())
    prepared = Model(model)
    graph = None if pre is None else loading.load_model(resolve(pre))
    if isinstance(inputs, str):  # as for `predict`: the one input, whatever it is called
        feeder = prepared.make_feeder([inputs], replace(options, pre=graph))
        arguments = [inputs]
    else:
        order = {slot: slot for slot in inputs or ()}
        slots = Wiring.of(prepared.inputs, prepared.card, graph, [], order).slots
        arguments = list(dict.fromkeys([*order, *(slot.name for slot in slots)]))
        feeder = prepared.make_feeder(arguments, replace(options, inputs=order, pre=graph))
    prediction = Prediction.of(prepared, feeder, outputs, [], options)
    scorer = prepared.send_to_executors(spark, prediction.plan, options)

    def types(arrays: Sequence[pa.Array]) -> Types:
        if len(arrays) != len(arguments):
            raise UserError(
                f"{name} takes ({', '.join(arguments)}), but was given {len(arrays)} arguments. "
                "For others, such as a pair of texts, register it with inputs=[...]."
            )
        found = (guessed(from_arrow_type(array.type)) for array in arrays)
        return {column: fed_type(column, t) for column, t in zip(arguments, found, strict=True)}

    register_udf(spark, name, prediction.udf(scorer, types, prediction.schema()))
