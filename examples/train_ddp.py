"""Train on a Fashion-MNIST table with two processes: DistributedDataParallel over gloo.

    python examples/train_ddp.py TABLE

The datasets take their rank and world size from the process group.
"""

import argparse
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from train_torch import Net, train

from ndspark.ml.torch import Dataset

PROCESSES = 2


def run(rank, rendezvous_file, options):
    """Train and evaluate as one rank. The processes find each other through a file."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", f"file://{rendezvous_file}", rank=rank, world_size=PROCESSES)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = Net()
    columns = ["image", "label"]

    # All ranks get as many batches, so none waits for a gradient that never comes.
    dataset = Dataset(options.table, columns=columns, batch_size=32, shuffle=True)
    train(torch.nn.parallel.DistributedDataParallel(model), dataset, options.epochs)

    # Evaluation has no step that ranks share, so it can keep every row.
    counts = torch.zeros(2, dtype=torch.int64)  # correct rows, and all rows
    with torch.no_grad():
        for batch in Dataset(options.table, columns=columns, batch_size=256, remainder="uneven"):
            correct = model(batch["image"]).argmax(1) == batch["label"]
            counts += torch.tensor([correct.sum(), len(correct)])
    dist.all_reduce(counts)
    if rank == 0:
        print(f"{counts[0]} of {counts[1]} training rows are right")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (f"{folder}/group", options), PROCESSES)


if __name__ == "__main__":
    main()
