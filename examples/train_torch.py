"""Train a small CNN on a Fashion-MNIST table with PyTorch, and export it to ONNX.

    python examples/train_torch.py TABLE model.onnx

TABLE has the columns image (uint8, 28×28) and label. `ndspark ingest` makes one from an .npz.
The export needs the extra `hub`.
"""

import argparse

import onnx
import torch
from torch import nn
from torch.utils.data import DataLoader

import ndspark as nd
from ndspark.ml.torch import Dataset


class Net(nn.Module):
    """A CNN that takes the table's raw pixels, so the exported model needs no preprocessing."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3, stride=2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 6 * 6, 10),
        )

    def forward(self, image):
        return self.layers(image.unsqueeze(1).float() / 127.5 - 1)


def train(model, dataset, epochs):
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    loader = DataLoader(dataset, batch_size=None)  # The dataset makes the batches.
    for epoch in range(epochs):
        dataset.set_epoch(epoch)
        total = 0.0
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"].long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("out")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    model = Net()
    dataset = Dataset(options.table, columns=["image", "label"], batch_size=64, shuffle=True)
    train(model, dataset, options.epochs)
    example = next(iter(dataset))["image"]
    onnx.save(nd.export(model, task="classify", example=example), options.out)


if __name__ == "__main__":
    main()
