"""Train on a Fashion-MNIST table with Lightning, in one process or several.

    pip install pytorch-lightning
    python examples/train_lightning.py TABLE --devices 2

The dataset follows the trainer's epoch and rank. With StatefulDataLoader, a checkpoint from the
middle of an epoch resumes at the next batch.
"""

import argparse

import pytorch_lightning as pl
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from train_torch import Net

from ndspark.ml.torch import Dataset


class LightningClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch, _):
        logits, labels = self.net(batch["image"]), batch["label"].long()
        accuracy = (logits.argmax(1) == labels).float().mean()
        self.log("accuracy", accuracy, on_step=False, on_epoch=True, sync_dist=True)
        return torch.nn.functional.cross_entropy(logits, labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--devices", type=int, default=1)
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    dataset = Dataset(options.table, columns=["image", "label"], batch_size=32, shuffle=True)
    trainer = pl.Trainer(max_epochs=options.epochs, devices=options.devices, logger=False)
    trainer.fit(LightningClassifier(), StatefulDataLoader(dataset, batch_size=None))
    trainer.print(f"accuracy in the last epoch: {trainer.callback_metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main()
