"""The metrics of `evaluate`, `compare` and `compress`, and their confidence intervals. No Spark.

A table is evaluated in chunks, on many machines. So every metric is computed in the same steps,
whose intermediate results can be merged:

1. **Bind.** A user names a `Metric`. `binding.bind_metric` checks its settings, and ties it to one
   model's outputs. The result is a *bound metric*, a `BoundMetric`. `kinds` has a subclass
   for each metric, and `catalog` lists their names.
2. **Read.** `Predictions` holds a chunk's outputs and labels. A reader from `reading` turns
   those into classes or boxes, whichever shapes they have.
3. **Observe.** The bound metric turns what was read into `Contributions`: for each row a few
   numbers under a key. For F1 the key is a class, and the numbers count the row's true positives,
   labels and predictions of that class.
4. **Accumulate.** A `MetricAccumulator` adds up each key's numbers, for all rows and for each
   slice. The sums have no rounding, so the result does not depend on how the rows were divided.
   A metric that sorts rows, such as AUC, needs all the contributions of a key in one place instead.
5. **Estimate.** Each key gives a *term*: a numerator and a weight. The metric is the sum of the
   numerators over the sum of the weights. So accuracy has one key, and a macro average has a key
   for each class, with weight 1.
6. **Find the uncertainty.** `influence` works out how far the metric would move without each row,
   and `intervals` turns the spread of those influences into a confidence interval.

One chunk may not show what its data mean: scores from 0 to 1 may be probabilities or logits, and a
label of zeros and ones may be one-hot or multi-label. So steps 2 to 4 are done for every *reading*
that a chunk allows, and step 5 takes the first reading that all chunks allowed.

`local_evaluator` runs all the steps in one process, for the compressor. `ndspark.ml.evaluation`
runs them on Spark.
"""

__all__: list[str] = []
