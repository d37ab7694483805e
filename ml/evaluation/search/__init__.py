"""The Spark steps that judge a search. `search_plan` has decided on it by then.

1. **Check the keys** (`keys`), before any model runs. For an embedder's agreement, also choose
   which rows serve as queries (`sampling`).
2. **Keep the outputs** (`kept_outputs`). The evaluation's one pass over the rows also gives their
   vectors or scores, which are cached. A corpus gets a pass of its own.
3. **Rank** (`ranking`). `ndspark.ml.search` finds each query's neighbours, or a reranker's rows are
   grouped by their query. The outcome has one row for each query.
4. **Judge** (`judging`). Each query gets its values from `ndspark.ml.metrics.search`. They are then
   summed, and given intervals, as the rows' values of any other metric are.
5. **Describe the examples** (`query_examples`). Only the few queries that the page shows, and their
   documents, are looked up in the tables again.

`running` takes these steps. A row's *id* is the hash of its inputs, so copies of a row share one.
"""
