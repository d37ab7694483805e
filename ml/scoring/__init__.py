"""Run a model over a DataFrame. `predict`, `register_model` and `OnnxModel` are the public ways in.

On the driver, `Model` reads the model and sends its files to the executors, and `ml.answering`
chooses the new columns. `dry_run` tries the plan on the first few rows. `predictions` then adds an
Arrow UDF to the DataFrame, whose arguments are the input columns that `columns` selects.

In each Spark task, `Scorer` opens the model, and `ml.answering` computes the new columns with it.

`ml.evaluation` uses the same parts, but computes metrics from the results and adds no columns.
"""

__all__: list[str] = []
