"""Run a model in this process, with no Spark and no JVM. `load` is the public way in.

`opening` makes a `loaded.LoadedModel`. That reads what it is called with as `arguments`, finds the
plan for those among its `bindings`, and has `ml.answering` compute the columns that `predict` would
add. `sessions` spreads that work over the cores, and `frames` makes the pandas DataFrame.
"""

from ndspark.ml.serving.opening import load

__all__ = ["load"]
