"""`evaluate` and `compare`: the metrics of one model, or of two, over a DataFrame.

Both do the same work. `ndspark.ml.metrics` defines the metrics, and explains the terms *bound
metric*, *contribution*, *reading* and *influence*. This package runs them on Spark, so that each
model runs once on each row, and the driver gets only sums and a few example rows. `running` takes
the steps in this order:

1. **Plan** (`plan`, `search_plan`), with no Spark. Load the models, match columns to their inputs,
   choose the metrics, and refuse what cannot work.
2. **Scan the labels and the slices** (`label_scan`, `slices`). Each query reads a column or two.
   The metrics are then bound to the classes that the table has, so a mismatch is refused early.
3. **Score** (`partition`, `chunk_scoring`). Each Spark task runs every model on its rows, chunk by
   chunk, and adds their contributions to a `PartialResult`. It sends that on as a pickled record
   (`records`), along with any contributions that the next two steps need.
4. **Reduce** (`reducing`). The executors merge the partial results. The contributions to a ranking
   metric, such as AUC, are first shuffled so that each class's meet in one task.
5. **Sum the influences** (`influence_sums`), if confidence intervals are wanted. A row's influence
   depends on the metric's final value, so this is a second pass, over the cached records.

A metric of a search, such as nDCG, has a value for each query, which depends on many rows. Step 3
then also keeps the rows' vectors or scores. The package `search` turns those into the queries'
values, which go through steps 4 and 5 as well.

The outcome is `EvaluationResults` (`results`). `Evaluation` and `Comparison` present it to users:
`gate` decides whether a candidate passes, `tables` words the figures, and `page` makes the HTML.

Wherever a list has an entry for each model, the only model or the baseline comes first, and the
candidate second. A *slice* is the rows that share a value of the column `by`. A *group* is the
number of a slice, or `ALL_ROWS`.
"""
