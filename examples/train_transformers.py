"""Train on a Fashion-MNIST table with Hugging Face's Trainer, in one process or several.

    pip install transformers accelerate
    torchrun --standalone --nproc-per-node 2 examples/train_transformers.py TABLE FOLDER

Trainer makes its own batches, so the dataset has no batch_size and gives rows.
"""

import argparse

import torch
from train_torch import Net
from transformers import Trainer, TrainingArguments

from ndspark.ml.torch import Dataset


class TrainerClassifier(Net):
    """The network as Trainer calls it: it gets `label` as `labels`, and returns a loss."""

    def forward(self, image, labels):
        logits = super().forward(image)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels.long()), "logits": logits}


def compute_metrics(result):
    correct = result.predictions.argmax(1) == result.label_ids
    return {"accuracy": correct.mean(), "rows": len(correct)}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("folder", help="for checkpoints")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    settings = TrainingArguments(
        options.folder,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=256,
        learning_rate=5e-3,
        use_cpu=not torch.cuda.is_available(),
    )
    dataset = Dataset(options.table, columns=["image", "label"], shuffle=True)
    trainer = Trainer(
        TrainerClassifier(), settings, train_dataset=dataset, compute_metrics=compute_metrics
    )
    trainer.train()
    metrics = trainer.evaluate(Dataset(options.table, columns=["image", "label"]))
    trainer.accelerator.print(
        f"accuracy: {metrics['eval_accuracy']:.3f}, of {metrics['eval_rows']} rows"
    )


if __name__ == "__main__":
    main()
