"""One rank of two: note the ids that each trainer gives it in each epoch, and run the examples."""

import json
import os
import runpy
import sys
from collections import defaultdict
from pathlib import Path

import pytorch_lightning as pl
import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

from ndspark.ml.torch import Dataset, collate
from ndspark.spark_ext import UserError

examples, fashion, table = sys.argv[1:]
rank, seen = int(os.environ["RANK"]), defaultdict(lambda: defaultdict(list))
accelerator = Accelerator()


def rows(**options):
    return Dataset(table, columns=["id"], shuffle=True, **options)


def example(name, *arguments):
    accelerator.print(f"\nexample {name}", flush=True)
    runpy.run_path(f"{examples}/train_{name}.py")["main"]([fashion, *arguments, "--epochs", "6"])


loaders = {
    "rows": accelerator.prepare(DataLoader(rows(), 6)),
    "batches": accelerator.prepare(DataLoader(rows(batch_size=6), None)),
    "rows in workers": accelerator.prepare(DataLoader(rows(), 6, num_workers=3)),
    "batches in workers": accelerator.prepare(DataLoader(rows(batch_size=7), None, num_workers=3)),
    "ranks given": accelerator.prepare(DataLoader(rows(rank=rank, world_size=2), 6)),
    "not dispatched": prepare_data_loader(DataLoader(rows(), 6, num_workers=2)),
    "not prepared": DataLoader(rows(remainder="uneven"), 6),
}
for name, loader in loaders.items():
    for epoch in range(2):
        if name == "not prepared":
            loader.dataset.set_epoch(epoch)
        steps, batches = len(loader), [batch["id"].tolist() for batch in loader]
        assert len(batches) == steps, name
        seen[name][epoch] = [n for batch in batches for n in batch]

ragged = DataLoader(Dataset(table, columns=["tokens"]), 6, collate_fn=collate)
if rank == 0:  # the only one that reads
    try:
        next(iter(accelerator.prepare(ragged)))
    except UserError as error:
        print(error)


class Noting(torch.nn.Linear, TrainerCallback):
    def on_epoch_begin(self, args, state, control, **_):
        self.ids = seen[self.name][int(state.epoch)]

    def forward(self, id):
        self.ids += id.tolist()
        return {"loss": super().forward(id[:, None].float()).sum()}


for name, checkpoint in [("Trainer", None), ("Trainer, resumed", "run/checkpoint-12")]:
    model = Noting(1, 1)
    model.name = name
    settings = TrainingArguments(
        "run",
        num_train_epochs=2,
        per_device_train_batch_size=6,
        dataloader_num_workers=3,
        save_steps=12,
        use_cpu=True,
    )
    Trainer(model, settings, train_dataset=rows(), callbacks=[model]).train(checkpoint)


class Echo(torch.nn.Linear):
    def forward(self, id):
        return {"id": id}


for dispatches in (True, False):
    settings = TrainingArguments(
        "run",
        per_device_eval_batch_size=6,
        accelerator_config={"dispatch_batches": dispatches},
        use_cpu=True,
    )
    found = Trainer(Echo(1, 1), settings).predict(Dataset(table, columns=["id"])).predictions
    seen["Trainer.predict"][f"dispatches={dispatches}"] = found.tolist()

try:
    next(iter(Dataset(table, columns=["tokens"], shuffle=True, seed=rank)))
    seen["seeds"]["by rank"] = "accepted"
except UserError as error:
    seen["seeds"]["by rank"] = str(error)

sys.path.insert(0, examples)
example("transformers", "example")
example("accelerate")


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch, _):
        seen["Lightning"][self.current_epoch] += batch["id"].tolist()
        return self.weight.sum()

    def validation_step(self, batch, _):
        seen["Lightning, validating"][self.current_epoch] += batch["id"].tolist()
        self.log("rows", float(len(batch["id"])), on_step=True, sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


# The shorter share is a whole number of batches, so the longer one has a batch more.
validation = DataLoader(rows(), len(rows()))
trainer = pl.Trainer(
    max_epochs=2,
    devices=2,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    num_sanity_val_steps=0,
)
trainer.fit(Module(), DataLoader(rows(), 6), validation)
example("lightning", "--devices", "2")
Path(f"{rank}.json").write_text(json.dumps(seen))
