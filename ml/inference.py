"""Run an ONNX model over a DataFrame, to add its outputs as columns or to measure it."""

from pyspark.sql import DataFrame

from ml.graph.binding import Inputs, bind
from ml.graph.runtime import ModelSource
from ml.scoring import evaluation, predictions
from ml.scoring.measures import Metrics, bind_with_label, measures_for
from ml.scoring.predictions import Outputs
from ml.scoring.scorer import Model
from spark_ext.convert import check_frame
from spark_ext.errors import unwrapped

__all__ = ["evaluate", "predict"]


def predict(
    df: DataFrame,
    model: ModelSource,
    *,
    inputs: Inputs = None,
    outputs: Outputs = None,
    batch_size: int | None = None,
    provider: str | None = None,
) -> DataFrame:
    """Return `df` with a new column for each output. A row with a null input gets nulls.

    `inputs` is `{model input: column}`, or one column for a model with one input. By default an
    input takes the column of its name. `outputs` is `{model output: new column}`, by default
    all. `provider` names an onnxruntime execution provider, by default the CPU's.
    """
    check_frame(df)
    prepared = Model(model)
    names = predictions.output_columns(prepared, outputs, df.columns)
    plan = prepared.plan(bind(prepared.inputs, df.columns, inputs), names, batch_size)
    scorer = prepared.send(df.sparkSession, plan, provider)
    new = predictions.prediction_columns(df, prepared, scorer, list(names.values()), {})
    return df.select("*", *new)


def evaluate(
    df: DataFrame,
    model: ModelSource,
    *,
    label: str,
    inputs: Inputs = None,
    metrics: Metrics = ("accuracy",),
    output: str | None = None,
    batch_size: int | None = None,
    provider: str | None = None,
) -> dict[str, float]:
    """Return each metric by name, with "rows", and the rows "skipped" for a null input or label.

    A metric is "accuracy", "top5" (any k), "f1", "f1_macro", "f1_micro", "f1_weighted", "auc", a
    loss (its name, a NumPy function or an ONNX graph), or an output of the model to average.
    A mapping names them. `output` is the one to compare with the labels, if there are several.
    """
    check_frame(df)
    prepared = Model(model)
    measures = measures_for(prepared, metrics, output)
    bound = bind_with_label(prepared, df.columns, inputs, label, measures)
    plan = prepared.plan(bound, measures.outputs, batch_size)
    with unwrapped():
        scorer = prepared.send(df.sparkSession, plan, provider)
        return evaluation.measure(df, prepared, scorer, measures, label)
