"""Run a model over a DataFrame. `predict`, `register_model` and `OnnxModel` are the public ways in.

On the driver, `Model` reads the model, plans how to feed it with `ml.feeding`, and sends its files
to the executors. `dry_run` tries the plan on the first few rows. `predictions` then adds an Arrow
UDF to the DataFrame, whose arguments are the input columns that `columns` selects.

In each Spark task, `Scorer` cuts the Arrow batches into `chunks` that fit in memory, decodes each
one, and runs the plan on it. `output_columns` turns the results back into Arrow arrays.

`ml.evaluation` uses the same parts, but computes metrics from the results and adds no columns.
"""

__all__: list[str] = []
