"""From a table's columns to a model's batches, and from its outputs back to rows, with no Spark.

`predict`, `evaluate` and `compress` all feed a model through one class, `feeder.Feeder`:

    feeder = Feeder(model, ["review"])
    batches = feeder.batches({"review": ["Good.", "Not the film that I had hoped for."]})
    results = [run(batch.feeds) for batch in batches]  # `run` returns the outputs by name.
    outputs = feeder.gather(batches, results)  # Each output has one value for each row.

A *cell* is one row's value in one column, and `cells` maps a name to all the rows' values. A *port*
is an input or an output of a graph. The rows take this path:

1. `routing` decides, once, which column feeds what. A column may feed an input of the model
   directly. Or it goes first through the tokeniser or the image preprocessing that the model's card
   holds, or through a graph that the user gave as `pre`.
2. Each cell becomes a tensor. `raw` does that for texts and pictures, `token_ids` completes texts
   that are tokenised already, `preprocessing` runs the `pre` graph, and `cells` converts all else.
   `decoders` adds the inputs that a language model needs beside its tokens, such as an empty cache.
   A row of texts may become several of the model's rows: `reading` lists the ways, and `text_setup`
   chooses among them.
3. `batching` groups rows of one shape, pads texts where it may, and stacks each group into a
   `batch.Batch`. That changes the rows' order, so a batch records which rows it holds.
   `batch_sizes` says how large a batch is by default, and `fixed_sizes` how large it may be.
4. The batches are run. `compress` runs them itself. Scoring uses `running`, which runs each row
   alone unless the graph shows that rows stay apart, and `independence` finds that they do.
5. `gathering` splits the outputs into rows, trims the padding and restores the order. The model's
   task then post-processes them, and the model rows of each table row are joined.

`plan.RowPlan` does steps 2 to 5 in one call, and is what scoring sends to the executors.
"""

__all__: list[str] = []
