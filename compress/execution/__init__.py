"""Run tasks in this process or on Spark. No other part of the compressor knows Spark.

A task is a function with no arguments, which may be pickled. The rest of the compressor gives its
tasks to a `TaskRunner`, which runs them on threads, or to its subclass `SparkRunner`. Either one
offers three things:

- `broadcast` sends a large value, such as a network, to each executor once.
- `run` and `run_all` run independent tasks.
- `tree_aggregate` sums statistics over shards of the rows, and gives the totals to further tasks.
  The order of the additions is fixed, so a job gives the same model on any number of cores.

`table` samples a user's table, and `spark_training` runs distillation on executors.
`stage_timings` records where the time went. The modules that import pyspark are themselves imported
only by a job that uses Spark.
"""
