"""Turn rows into the columns that `predict` adds, with no Spark session and no DataFrame.

`ModelOutline` plans how to feed a model with `ml.feeding`. `NewColumns` then chooses the new
columns. Their `values` are the model's outputs and the `answers` that its task reads from them, for
each row, or in `window_lists` for each window of its text.

To compute them, it cuts the rows into `chunks` that fit in memory, and has each one `scored`, bad
rows included. `decoding` turns Arrow arrays into cells, and `output_columns` turns outputs into
Arrow arrays.

`ml.scoring` does this in Spark's tasks, and `ml.serving` in the user's own process.
"""

__all__: list[str] = []
