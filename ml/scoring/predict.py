"""`predict` adds a model's outputs to a DataFrame, as new columns."""

from pyspark.sql import DataFrame

from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.graph.model.binding import Inputs
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.scoring.predictions import Outputs, PredictionColumns
from ndspark.ml.scoring.scorer import Model
from ndspark.spark_ext.convert import check_frame


def predict(
    df: DataFrame,
    model: ModelSource,
    *,
    inputs: Inputs = None,
    outputs: Outputs = None,
    batch_size: int | None = None,
    provider: str | None = None,
    pre: ModelSource | None = None,
    errors: str = "raise",
) -> DataFrame:
    """Return `df` with a new column for each output. A row with a null input gets nulls.

    `model` is an ONNX model, or anything that `export` takes. `inputs` is `{model input: column}`,
    or one column for a model with one input, a tokeniser or image preprocessing. By default an
    input takes the column of its name. `outputs` is `{model output: new column}`, by default
    all. `provider` names an onnxruntime execution provider, by default the CPU's.

    `pre` is a graph that runs before the model. With `errors="null"`, a row that cannot be scored
    gets null outputs, and the reason in a column `error`.

    The call reads eight rows, to check that a batch gives each row what it gives alone. The rest
    is lazy. `df` may be a stream.
    """
    options = ScoringOptions.from_arguments(locals())
    return add_predictions(df, model, outputs, options)


def add_predictions(
    df: DataFrame,
    model: ModelSource,
    outputs: Outputs,
    options: ScoringOptions,
    *,
    keeps_arrays: bool = False,
) -> DataFrame:
    """Do the work of `predict`. With `keeps_arrays`, an `[N, 1]` output is an array column."""
    check_frame(df)
    scoring_model = Model(model)
    feeder = scoring_model.make_feeder(df.columns, options)
    new_columns = PredictionColumns.of(scoring_model, feeder, outputs, df.columns, options)
    if keeps_arrays:
        new_columns = new_columns.keeping_arrays(new_columns.all_column_names)
    scorer = scoring_model.make_scorer(df, new_columns.plan, options)
    return df.select("*", *new_columns.expressions(df, scorer, source={}))
