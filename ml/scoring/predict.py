"""`predict` adds a model's outputs to a DataFrame, as new columns."""

from collections.abc import Sequence

from pyspark.sql import DataFrame

from ndspark.ml.answering.choosing import Outputs
from ndspark.ml.feeding.options import ScoringOptions
from ndspark.ml.graph.model.binding import Inputs
from ndspark.ml.graph.model.loading import ModelSource
from ndspark.ml.scoring import dry_run
from ndspark.ml.scoring.predictions import PredictionColumns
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
    threshold: float = 0.5,
    prefix: str | None = None,
    long_texts: str = "cut",
    candidate_labels: Sequence[str] | None = None,
    template: str | None = None,
) -> DataFrame:
    """Return `df` with the model's answers and outputs as new columns. A null input gives nulls.

    If the model's card names a task, the answer is in plain columns: `prediction` and `confidence`
    for a classifier, `entities` for a token tagger, or `objects` for a detector. `threshold` is the
    probability that an object, or a label of a multi-label classifier, must pass.

    `model` is an ONNX model, or anything that `export` takes. `inputs` is `{model input: column}`,
    or one column for a model with one input, a tokeniser or image preprocessing. By default an
    input takes the column of its name. `outputs` lists the answers and outputs to add, or maps
    them to new names. `provider` names an onnxruntime execution provider, by default the CPU's.

    `prefix` is put before each text, in place of the model's default prompt. `long_texts` says what
    becomes of a text past the model's limit: "cut", "mean" to pool its windows, or "chunks" to list
    them. `candidate_labels` makes an entailment model a zero-shot classifier, and `template` is its
    hypothesis, with `{}` for the label.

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
    adds_answers: bool = True,
    keeps_arrays: bool = False,
) -> DataFrame:
    """Do the work of `predict`. Without `adds_answers`, an answer must be named in `outputs`.

    With `keeps_arrays`, an `[N, 1]` output is an array column.
    """
    check_frame(df)
    scoring_model = Model(model)
    feeder = scoring_model.make_feeder(df.columns, options)
    new_columns = PredictionColumns.of(
        scoring_model, feeder, outputs, df.columns, options, adds_answers=adds_answers
    )
    if keeps_arrays:
        new_columns = new_columns.keeping_arrays(new_columns.all_column_names)
    scorer = scoring_model.send_to_executors(df.sparkSession, new_columns.plan, options)
    dry_run.adjust_plan(df, scorer, new_columns.cut_texts_message)
    return df.select("*", *new_columns.expressions(df, scorer, source={}))
