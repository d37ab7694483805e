"""The models of the compression benchmark, and what `ndspark compress` is asked to do with them."""

from typing import NamedTuple

from benchmarks.common import MODEL as REFERENCE_MODEL
from benchmarks.compression import datasets


class ModelSpec(NamedTuple):
    source: str | None  # This is what `ndspark export` takes. None stands for `--cifar100-model`.
    dataset: type[datasets.Dataset]
    is_transformer: bool = False
    test_rows: int | None = None  # A slow model is tested on so many evenly spaced rows.


_DISTILBERT = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"

MODELS = {
    "distilbert": ModelSpec(_DISTILBERT, datasets.Sst2, True),
    "minilm": ModelSpec(_MINILM, datasets.StsBenchmark, True),
    "minilm-search": ModelSpec(_MINILM, datasets.Cranfield, True),
    "vit": ModelSpec("hf:google/vit-base-patch16-224", datasets.Photos, True, 500),
    "dinov2": ModelSpec("hf:facebook/dinov2-small", datasets.PhotoSearch, True, 500),
    "detr": ModelSpec("hf:facebook/detr-resnet-50", datasets.Coco, True),
    "resnet18": ModelSpec("hf:timm/resnet18.a1_in1k", datasets.Photos),
    "resnet50": ModelSpec("hf:microsoft/resnet-50", datasets.Photos),
    "cifar100": ModelSpec(None, datasets.Cifar100, test_rows=2000),
    "mobilenetv2": ModelSpec("hf:timm/mobilenetv2_100.ra_in1k", datasets.Photos),
    "mobilenetv3": ModelSpec("hf:timm/mobilenetv3_small_100.lamb_in1k", datasets.Photos),
    "efficientnet": ModelSpec("hf:timm/efficientnet_b0.ra_in1k", datasets.Photos),
    "resnet14": ModelSpec(str(REFERENCE_MODEL), datasets.FashionMnist),
}


class Case(NamedTuple):
    """One job. With a `speed`, `--keep` is set for that speed over the strongest baseline."""

    model: str
    flags: str
    speed: float | None = None
    split: str = "fit"  # This names the dataset's table that the job is given.


FAST = "--int8 --budget latency"

CASES = {
    # These cut a model to a speed, or to a size, with no training.
    "distilbert": Case("distilbert", FAST, speed=2.7),
    "distilbert-drop": Case("distilbert", f"{FAST} --max-drop 1 --label label"),
    "distilbert-bytes": Case("distilbert", "--int8 --budget bytes --keep 25MB"),
    "minilm": Case("minilm", FAST, speed=2.4),
    "minilm-search": Case("minilm-search", FAST, speed=2),
    "resnet18": Case("resnet18", FAST, speed=1.5),
    "resnet50-half": Case("resnet50", "--keep 0.5"),
    "resnet14": Case("resnet14", f"{FAST} --keep 0.2 --label label"),
    "vit": Case("vit", f"{FAST} --methods merge-tokens --rows 96 --held-out 16", speed=2.04),
    "resnet50": Case("resnet50", FAST, speed=2),
    "resnet50-resolution": Case("resnet50", f"{FAST} --methods resolution", speed=2.03),
    "dinov2": Case("dinov2", "--budget macs --keep 0.7 --methods prune,factorise"),
    "dinov2-half": Case("dinov2", "--budget macs --keep 0.5"),
    # These train the cut model too.
    "distilbert-distilled": Case("distilbert", f"{FAST} --distill 36000", speed=4.1),
    "minilm-distilled": Case("minilm", f"{FAST} --distill 240000", speed=3.7),
    "minilm-search-distilled": Case(
        "minilm-search", f"{FAST} --distill 2400 --rows 384 --held-out 128", speed=2
    ),
    "cifar100-distilled": Case(
        "cifar100",
        f"{FAST} --methods prune,resolution --distill 9000 --rows 256 --held-out 128",
        speed=5,
    ),
    # These are cascades, which are given no labels.
    "distilbert-cascade": Case("distilbert", "--cascade --max-drop 1", split="unseen"),
    "distilbert-cascade-train": Case("distilbert", "--cascade --max-drop 1 --held-out 2000"),
    "resnet50-cascade": Case("resnet50", "--cascade --max-drop 1 --methods resolution"),
    # These only quantise.
    "distilbert-int8": Case("distilbert", "--int8 --rows 512 --held-out 256"),
    "minilm-int8": Case("minilm", "--int8"),
    "detr-int8": Case("detr", "--int8 --rows 8 --held-out 8"),
    "vit-int8": Case("vit", "--int8 --rows 64 --held-out 16"),
    "resnet18-int8": Case("resnet18", "--int8"),
    "mobilenetv2-int8": Case("mobilenetv2", "--int8 --rows 128 --held-out 64"),
    "mobilenetv3-int8": Case("mobilenetv3", "--int8 --rows 128 --held-out 64"),
    "efficientnet-int8": Case("efficientnet", "--int8 --rows 128 --held-out 64"),
}
