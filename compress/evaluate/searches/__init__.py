"""Judge an embedder by what a search finds, and a reranker by its order.

The arithmetic is that of `compare`, from `ndspark.ml.metrics.search`. This package supplies the
vectors and the scores. `held_out` searches or ranks the held-out rows among themselves, in the
tasks that run both models on them. `table` also searches the rows to fit on. `corpus` searches the
user's documents, of which `pooling` chooses those that each model must embed. Each of the three
gives `outcome.SearchValues`.
"""
