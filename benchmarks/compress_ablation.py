"""What each part of the solver is worth: `compress_ablation resnet14|minilm [CACHE]`.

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


def subject(name):
    if name == "resnet14":
        return MODEL, training_rows(), 0.05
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
    study = Study(model, Settings(data=data, held_out=1024, cache=next(iter(sys.argv[2:]), None)))
    study.start()
    search = Search(study, [keep], of_layers=False)
    for name, change in variants(search).items():
        with change:
            search.trials.clear()
            print(f"{name}: {search.for_keep(keep).facts['relative_error']:.4f}", flush=True)
    study.runner.close()
