"""Write a model, with its preprocessing, in the forms in which people serve models.

`destination` checks where a model is to go, and hands it to its format:

- `sentence_folder` writes a folder for sentence-transformers, around a graph from `sentence_graph`.
- `mlflow_folder` writes an MLflow model, with a `wheel` of ndspark and a `signature`. MLflow runs
  it through `pyfunc`, and `registry` registers it.

`folders` writes a folder all at once. `ml.hub` reads each of these forms back.
"""

from ndspark.ml.publishing.destination import save

__all__ = ["save"]
