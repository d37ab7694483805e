"""The loaders that `benchmarks.loaders` compares on arrays. Each is called a peer.

A peer has:

- a `name` to print, and the `module` that it needs, which also names its store's folder;
- `write(path, images, labels)`, which stores the rows in the peer's own format;
- `modes`, the names of the ways in which it can read a shuffled epoch;
- `open(path, shape, batch_size, mode)`, which returns a function from an epoch's number to
  (images, labels) batches;
- perhaps `start()`, for what a process does only once, such as imports. That is not timed.
"""

import importlib.util
import itertools
import json
import logging
import math
import os
import sys
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader

from ndspark.ml.torch import Dataset
from ndspark.spark_ext import NDArrayType, cells, convert, session, write_table


def random_batches(count, size, epoch):
    order = np.random.default_rng(epoch).permutation(count)
    return (order[start : start + size] for start in range(0, count, size))


def flat_table(images, labels):
    """Return the rows as an Arrow table, with each image as one list of numbers."""
    rows = pa.FixedSizeListArray.from_arrays(images.reshape(-1), math.prod(images.shape[1:]))
    return pa.table({"image": rows, "label": labels})


def flat_tensors(table, shape):
    """Turn rows of a `flat_table` back into tensors of images and labels."""
    image, label = (table[name] for name in ("image", "label"))
    pixels = image.chunk(0) if image.num_chunks == 1 else image.combine_chunks()
    pixels = pixels.flatten().to_numpy().reshape(-1, *shape)
    return torch.from_numpy(pixels), torch.from_numpy(label.to_numpy())


class Memmap:
    """Random rows of an uncompressed .npy file, which is about as fast as a loader can be."""

    name = "NumPy memmap"
    module = "numpy"
    modes = ("random rows",)

    def write(self, path, images, labels):
        path.mkdir()
        np.save(path / "images.npy", images)
        np.save(path / "labels.npy", labels)

    def open(self, path, shape, batch_size, mode):
        images = np.asarray(np.load(path / "images.npy", mmap_mode="r"))
        labels = np.load(path / "labels.npy")

        def epoch(number):
            for rows in random_batches(len(labels), batch_size, number):
                yield torch.from_numpy(images[rows]), torch.from_numpy(labels[rows])

        return epoch


class NdsparkArrays:
    """ndspark's loader for torch."""

    name = "ndspark"
    module = "ndspark"
    modes = ("Dataset", "Dataset in a DataLoader")

    def write(self, path, images, labels):
        """Hand Spark the rows in files, as a user's data would come, and call `write_table`."""
        raw = path.with_name("input.parquet")
        table = pa.table({"image": cells.from_numpy(images), "label": labels})
        pq.write_table(table, raw, row_group_size=2**23 // images[0].nbytes, use_dictionary=False)
        df = session().read.parquet(str(raw))
        write_table(df.select(convert.wrap(df.image, NDArrayType()).alias("image"), "label"), path)
        raw.unlink()

    def open(self, path, shape, batch_size, mode):
        dataset = Dataset(path, batch_size=batch_size, shuffle=True)
        loader = dataset if mode == "Dataset" else DataLoader(dataset, None)

        def epoch(number):
            dataset.set_epoch(number)
            return ((batch["image"], batch["label"]) for batch in loader)

        return epoch


class NdsparkInTensorFlow(NdsparkArrays):
    """ndspark's loader for TensorFlow, iterated from Python."""

    name = "ndspark in tf.data"
    modes = ("from_table",)

    def start(self):
        import tensorflow as tf

        list(tf.data.Dataset.range(1))

    def open(self, path, shape, batch_size, mode):
        from ndspark.ml.tf import from_table

        dataset = from_table(path, batch_size=batch_size, shuffle=True)
        return lambda _: ((batch["image"], batch["label"]) for batch in dataset)


class NdsparkInTfFunction(NdsparkInTensorFlow):
    """Takes the batches inside a tf.function, as Keras does, with no Python for each."""

    name = "ndspark in a tf.function"
    modes = ("from_table",)

    def open(self, path, shape, batch_size, mode):
        import tensorflow as tf

        from ndspark.ml.tf import from_table

        dataset = from_table(path, batch_size=batch_size, shuffle=True)
        count = tf.function(lambda: dataset.reduce(0, lambda n, b: n + tf.shape(b["image"])[0]))
        count = count.get_concrete_function()
        # The batches stay in the graph, so report their total as one batch that takes no memory.
        return lambda _: [(np.broadcast_to(0, (int(count()), *shape)), None)]


class TensorFlowAlone(NdsparkInTensorFlow):
    """Hands out one batch from memory again and again: what tf.data costs with no loader."""

    name = "tf.data alone"
    modes = ("no loading",)

    def open(self, path, shape, batch_size, mode):
        import tensorflow as tf

        steps, rest = divmod(len(Dataset(path)), batch_size)
        images, labels = np.zeros((batch_size, *shape), np.uint8), np.zeros(batch_size, int)
        dataset = tf.data.Dataset.from_tensors({"image": images, "label": labels}).repeat(steps)
        last = {"image": images[:rest], "label": labels[:rest]}
        return lambda _: ((b["image"], b["label"]) for b in itertools.chain(dataset, [last]))


class Lance:
    """A Lance dataset of flattened images."""

    name = "Lance"
    module = "lance"
    modes = ("shuffles whole batches only", "take")

    def start(self):
        import lance.torch.data  # noqa: F401

    def write(self, path, images, labels):
        import lance

        lance.write_dataset(flat_table(images, labels), path)

    def open(self, path, shape, batch_size, mode):
        import lance
        from lance.sampler import ShardedBatchSampler
        from lance.torch.data import LanceDataset

        dataset = lance.dataset(path)

        def whole_batches(number):
            sampler = ShardedBatchSampler(0, 1, randomize=True, seed=number)
            for batch in LanceDataset(dataset, batch_size, sampler=sampler):
                yield batch["image"].reshape(-1, *shape), batch["label"]

        def rows(number):
            for chosen in random_batches(dataset.count_rows(), batch_size, number):
                yield flat_tensors(dataset.take(np.sort(chosen)), shape)

        return rows if mode == "take" else whole_batches


class HuggingFaceDatasets:
    """A memory-mapped Arrow dataset of flattened images."""

    name = "Hugging Face datasets"
    module = "datasets"
    modes = ("Arrow format", "NumPy format")

    def write(self, path, images, labels):
        import datasets

        datasets.Dataset(flat_table(images, labels)).save_to_disk(path)

    def open(self, path, shape, batch_size, mode):
        import datasets

        dataset = datasets.load_from_disk(path)
        as_arrow, as_numpy = dataset.with_format("arrow"), dataset.with_format("numpy", dtype=None)

        def arrow(number):
            for chosen in random_batches(len(dataset), batch_size, number):
                yield flat_tensors(as_arrow[chosen], shape)

        def numpy(number):
            for batch in as_numpy.shuffle(number, keep_in_memory=True).iter(batch_size):
                image = torch.from_numpy(batch["image"]).reshape(-1, *shape)
                yield image, torch.from_numpy(batch["label"])

        return arrow if mode == "Arrow format" else numpy


class Rikai:
    """Rikai's loader for torch, from the folder that the variable RIKAI names."""

    name = "Rikai"
    module = "rikai"
    modes = ("not shuffled",)

    def write(self, path, images, labels):
        """Write its layout with pyarrow: its own writer needs Spark 3.2 and a jar."""
        array = NDArrayType().jsonValue() | {"pyClass": "rikai.spark.types.NDArrayType"}
        fields = [{"name": "image", "type": array}, {"name": "label", "type": "long"}]
        schema = json.dumps({"type": "struct", "fields": fields})
        table = pa.table(
            {"image": cells.from_numpy(images), "label": labels},
            metadata={"org.apache.spark.sql.parquet.row.metadata": schema},
        )
        path.mkdir()
        rows = 2**25 // images[0].nbytes  # Rikai's 32 MB row groups
        pq.write_table(table, path / "part-0.parquet", rows, compression="none")

    def open(self, path, shape, batch_size, mode):
        if "rikai" not in sys.modules:
            sys.path.append(os.environ["RIKAI"])
            for name in ("rikai.spark.sql.codegen", "rikai.spark.utils"):
                sys.modules[name] = (
                    mock.Mock()
                )  # These need Spark 3.2, and loading does not use them.
        from rikai.pytorch.data import Dataset as RikaiDataset

        logging.getLogger("Rikai").setLevel(logging.WARNING)

        def epoch(number):
            loader = DataLoader(RikaiDataset(str(path)), batch_size)
            return ((batch["image"], batch["label"]) for batch in loader)

        return epoch


def is_installed(peer):
    if peer.module == "rikai":
        return "RIKAI" in os.environ
    return importlib.util.find_spec(peer.module) is not None
