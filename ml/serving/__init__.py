"""Run a model in this process, with no Spark and no JVM. `load` is the public way in.

A `LoadedModel` reads what it is called with as `arguments`, and has `ml.answering` compute the
columns that `predict` would add. `sessions` spreads that work over the cores, and `frames` turns
the result into a pandas DataFrame.
"""

from ndspark.ml.serving.loaded import LoadedModel, load

__all__ = ["LoadedModel", "load"]
