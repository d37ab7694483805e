"""One worker of two: note the ids that tf.distribute gives it by epoch, and run the example."""

import json
import os
import runpy
import sys
from pathlib import Path

import tensorflow as tf

from ndspark.ml.tf import from_table

examples, fashion, table = sys.argv[1:]
rank, strategy = int(os.environ["RANK"]), tf.distribute.MultiWorkerMirroredStrategy()
own = {"rank": rank, "world_size": 2, "remainder": "uneven"}


def rows(columns=("id",), **options):
    return from_table(table, columns=columns, shuffle=True, **options)


datasets = {
    "whole": rows(batch_size=12),
    "batched by TensorFlow": rows().batch(12),
    "ragged": rows(["id", "tokens"], batch_size=12, pad=["tokens"]),
    "ranks given": rows(batch_size=12, **own),
}
if rank == 0:
    for dataset in datasets.values():
        next(iter(dataset))  # A peek on one worker must not shift its epochs.
datasets = {name: strategy.experimental_distribute_dataset(d) for name, d in datasets.items()}


def ids(dataset):
    parts = (part for batch in dataset for part in strategy.experimental_local_results(batch["id"]))
    return [n for part in parts for n in part.numpy().tolist()]


seen = {name: {epoch: ids(dataset) for epoch in range(2)} for name, dataset in datasets.items()}
if rank == 0:
    print("\nexample tf_distribute", flush=True)
runpy.run_path(f"{examples}/train_tf_distribute.py")["train"](strategy, fashion, 6)
Path(f"{rank}.json").write_text(json.dumps(seen))
