"""`register_model` makes a model a function in SQL."""

from collections.abc import Mapping, Sequence

import pyarrow as pa
from pyspark.sql import SparkSession

from ndspark.ml.answering.choosing import Outputs
from ndspark.ml.answering.decoding import Types, decoding_type
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.scoring.predictions import PredictionColumns
from ndspark.ml.scoring.scorer import Model
from ndspark.spark_ext.errors import UserError
from ndspark.spark_ext.functions._udt_inference import with_inferred_udts
from ndspark.spark_ext.versions import from_arrow_type, register_udf

# Before a parenthesis, SQL reads these as keywords, although they are no functions.
_KEYWORDS = {"all", "distinct", "identifier", "interval"}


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
    threshold: float = 0.5,
    prefix: str | None = None,
    long_texts: str = "cut",
    candidate_labels: Sequence[str] | None = None,
    template: str | None = None,
) -> None:
    """Make `SELECT name(column) FROM t` run the model, as `predict` would.

    The function takes one argument for each input, in the model's order, or one text or image.
    `inputs` names the arguments in another order, or as `["text", "text_pair"]` for a pair. It
    returns the output, or a struct if there are several or `errors` is "null". It gives an answer,
    such as `prediction`, only if `outputs` names it. The name of one of Spark's own functions is
    refused.
    """
    options = ScoringOptions.from_arguments(locals())
    scoring_model = Model(model)
    feeder, arguments = scoring_model.make_argument_feeder(options)
    new_columns = PredictionColumns.of(
        scoring_model, feeder, outputs, [], options, adds_answers=False
    )
    scorer = scoring_model.send_to_executors(spark, new_columns.plan, options)
    _check_name(spark, name)

    def find_types(arrays: Sequence[pa.Array]) -> Types:
        """Work out the arguments' types from a batch, since no query is known in advance."""
        if len(arrays) != len(arguments):
            raise UserError(
                f"{name} takes ({', '.join(arguments)}), but was given {len(arrays)} arguments. "
                "For others, such as a pair of texts, register it with inputs=[...]."
            )
        types = {}
        for argument, array in zip(arguments, arrays, strict=True):
            types[argument] = decoding_type(
                argument, with_inferred_udts(from_arrow_type(array.type))
            )
        return types

    udf = new_columns.make_udf(spark, scorer, find_types, new_columns.schema())
    register_udf(spark, name, udf)


def _check_name(spark: SparkSession, name: str) -> None:
    """Refuse a name that has a meaning in Spark's SQL.

    Depending on its version, Spark would either run its own function in place of the model, or
    run the model wherever any code in the session means its own function.
    """
    built_in = {row[0] for row in spark.sql("SHOW SYSTEM FUNCTIONS").collect()}
    if name.lower() in built_in | _KEYWORDS:
        raise UserError(
            f"{name} is built into Spark's SQL, so it cannot name a model. "
            f"Choose another name, such as {name}_model."
        )
