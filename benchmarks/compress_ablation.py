"""What each part of the solver is worth: `compress_ablation resnet14|mobilenet|minilm`.

One plan is fitted again and again, each time without one part. The figure is the relative error of
the output on held-out rows.
"""

import sys
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

from benchmarks.common import MODEL
from benchmarks.compress_common import training_rows
from compress import refit
from compress.search import Search
from compress.settings import Settings
from compress.study import Study


def mobilenet():
    """Train a short MobileNetV2 on 20,000 Fashion-MNIST images, once over."""
    import torch
    import torchvision

    torch.manual_seed(0)
    blocks = [[1, 16, 1, 1], [4, 32, 2, 2], [6, 64, 2, 2], [6, 96, 2, 1]]
    network = torchvision.models.MobileNetV2(10, inverted_residual_setting=blocks)
    network.features[0][0] = torch.nn.Conv2d(1, 32, 3, 2, 1, bias=False)
    images, labels = (torch.tensor(column) for column in training_rows(20_000).values())
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    for some, truth in zip(images.split(64), labels.split(64), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(some), truth).backward()
        optimizer.step()
    names = {"input_names": ["image"], "output_names": ["logits"], "dynamic_shapes": [{0: "N"}]}
    return torch.onnx.export(network.eval(), images[:2], verbose=False, **names).model_proto


def subject(name):
    if name == "resnet14":
        return MODEL, training_rows(), 0.05
    if name == "mobilenet":
        return mobilenet(), training_rows(), 0.2
    from benchmarks import compress_models as models

    path = models.hf_hub_download(models.MINILM, "onnx/model.onnx")
    return path, models.tokens(models.sentences()[1000:]), 0.7


def variants(search):
    study = search.study
    own = [replace(one, target=one.target and one.uses[0].result) for one in study.layers]
    return {
        "everything": nullcontext(),
        "outputs weighted equally": patch.dict(search.analysis.metrics, clear=True),
        "no joint descent on the factors": patch.object(refit, "_STEPS", 0),
        "no residual targets": patch.object(study, "layers", own),
        "no refit toward the original": patch.object(
            study, "layers", [replace(one, target=None) for one in study.layers]
        ),
    }


if __name__ == "__main__":
    model, data, keep = subject(sys.argv[1])
    study = Study(model, Settings(data=data, rows=1024, held_out=512))
    study.start()
    search = Search(study, [keep], of_layers=False)
    for name, change in variants(search).items():
        with change:
            search.trials.clear()
            print(f"{name}: {search.for_keep(keep).facts['relative_error']:.4f}", flush=True)
    study.runner.close()
