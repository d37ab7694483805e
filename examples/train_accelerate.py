"""Train on a Fashion-MNIST table with Accelerate, in one process or several.

    pip install accelerate
    ACCELERATE_USE_CPU=1 torchrun --standalone --nproc-per-node 2 examples/train_accelerate.py TABLE

A prepared loader sets the epoch and shares the rows out, so the dataset gives it the whole table.
"""

import argparse

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from train_torch import Net

from ndspark.ml.torch import Dataset


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    accelerator = Accelerator()
    net = Net()
    dataset = Dataset(options.table, columns=["image", "label"], batch_size=32, shuffle=True)
    model, optimizer, loader = accelerator.prepare(
        net, torch.optim.Adam(net.parameters(), 3e-3), DataLoader(dataset, batch_size=None)
    )
    for _ in range(options.epochs):
        correct = []
        for batch in loader:
            logits, labels = model(batch["image"]), batch["label"].long()
            optimizer.zero_grad()
            accelerator.backward(torch.nn.functional.cross_entropy(logits, labels))
            optimizer.step()
            correct.append(accelerator.gather_for_metrics((logits.argmax(1) == labels).float()))
    correct = torch.cat(correct)
    accelerator.print(f"accuracy in the last epoch: {correct.mean():.3f}, of {len(correct)} rows")


if __name__ == "__main__":
    main()
