"""Train on a Fashion-MNIST table with Spark's TorchDistributor.

    python examples/train_on_spark.py TABLE
    spark-submit examples/train_on_spark.py s3://bucket/TABLE --on-executors

Each process reads its own rows straight from the table: none passes through Spark. On executors,
ndspark must be installed there, and all the processes need a free slot at once.
"""

import argparse

import torch
import torch.distributed as dist
from pyspark.ml.torch.distributor import TorchDistributor

import ndspark as nd
from ndspark.ml.torch import Dataset


def train(dataset, epochs):
    """Train in one process. The dataset takes its rank from the group that is started here."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(28 * 28, 10))
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(epochs):
        dataset.set_epoch(epoch)
        counts = torch.zeros(2, dtype=torch.int64)  # correct rows, and all rows
        for batch in dataset:
            logits, labels = model(batch["image"] / 127.5 - 1), batch["label"].long()
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
            counts += torch.tensor([(logits.argmax(1) == labels).sum(), len(labels)])
    dist.all_reduce(counts)
    dist.destroy_process_group()
    return counts.tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--on-executors", action="store_true", help="default: on the driver")
    options = parser.parse_args()

    nd.session()
    # The table is opened once, so that all processes read the same files even if it grows.
    dataset = Dataset(options.table, columns=["image", "label"], batch_size=32, shuffle=True)
    distributor = TorchDistributor(
        options.processes, local_mode=not options.on_executors, use_gpu=False
    )
    correct, rows = distributor.run(train, dataset, options.epochs)
    print(f"accuracy in the last epoch: {correct / rows:.3f}, of {rows} rows")


if __name__ == "__main__":
    main()
