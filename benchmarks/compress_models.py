"""Compress two public models through the command line: `minilm FOLDER` or `resnet50 FOLDER`.

The text is Debian's `fortunes` and the photographs are its `mate-backgrounds`, or else the folders
FORTUNES and PHOTOS. Further flags go to the command.
"""

import os
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image

from benchmarks.compress_common import ingest, ndspark, ragged_table, stages
from ml.graph.runtime import make_session

MINILM = "Xenova/all-MiniLM-L6-v2"


def sentences():
    """Return the distinct quotations, without their attributions, in random order."""
    found = set()
    for file in Path(os.environ.get("FORTUNES", "/usr/share/games/fortunes")).iterdir():
        if not file.suffix and "ascii" not in file.name:
            for entry in file.read_text(errors="ignore").split("\n%\n"):
                words = entry.partition("\t-- ")[0].split()
                if 5 <= len(words) <= 60:
                    found.add(" ".join(words))
    return list(np.random.default_rng(0).permutation(sorted(found)))


def tokens(texts):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    encoded = tokenizer.encode_batch([str(text) for text in texts])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {  # without the tokenizer's own padding
        name: [list(getattr(one, field))[: sum(one.attention_mask)] for one in encoded]
        for name, field in fields.items()
    }


def embeddings(model, columns):
    """Return each sentence's mean token vector, at unit length."""
    session, found = make_session(model), []
    for row in zip(*columns.values(), strict=True):
        feeds = {name: np.array([cell]) for name, cell in zip(columns, row, strict=True)}
        found.append(session.run(None, feeds)[0][0].mean(axis=0))
    return found / np.linalg.norm(found, axis=1, keepdims=True)


def minilm(folder):
    texts, model = sentences(), hf_hub_download(MINILM, "onnx/model.onnx")
    table = ragged_table(folder / "sentences.parquet", **tokens(texts[1000:]))
    compressed(model, table, 0.7, folder / "minilm-small.onnx")
    unseen = tokens(texts[:1000])
    before, after = (embeddings(str(m), unseen) for m in (model, folder / "minilm-small.onnx"))
    print(
        f"mean cosine on 1,000 sentences outside the table: {np.vecdot(before, after).mean():.4f}"
    )


def crops(count):
    """Return random square crops of photographs, as the model takes them."""
    photos = sorted(Path(os.environ.get("PHOTOS", "/usr/share/backgrounds/mate")).rglob("*.jpg"))
    photos = [Image.open(photo).convert("RGB").reduce(2) for photo in photos]
    random, found = np.random.default_rng(0), []
    for index in range(count):
        photo = photos[index % len(photos)]
        side = int(min(photo.size) * random.uniform(0.3, 1))
        left, top = (random.integers(size - side + 1) for size in photo.size)
        found.append(photo.resize((224, 224), box=(left, top, left + side, top + side)))
    scaled = (np.float32(found) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.float32(scaled).transpose(0, 3, 1, 2)


def export_resnet50(path):
    import safetensors.torch
    import torch
    import torchvision

    network = torchvision.models.resnet50().eval()  # timm's weights have the same names
    weights = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    network.load_state_dict(safetensors.torch.load_file(weights))
    names = {"input_names": ["image"], "output_names": ["logits"]}
    torch.onnx.export(
        network, torch.zeros(2, 3, 224, 224), path, dynamic_shapes=[{0: "N"}], **names
    )


def resnet50(folder):
    if not (folder / "resnet50.onnx").exists():
        export_resnet50(folder / "resnet50.onnx")
    table = ingest(folder / "crops", image=crops(512))
    compressed(folder / "resnet50.onnx", table, 0.5, folder / "resnet50-small.onnx")


def compressed(model, table, keep, out):
    flags = ["--data", table, "--keep", keep, "--out", out, "--overwrite", *sys.argv[3:]]
    report, seconds, peaks = ndspark(
        "compress", model, *flags, "--report", out.with_suffix(".json")
    )
    print(f"keep {keep}: {seconds:.0f} s ({stages(report)}), peak MB {peaks}")
    print(f"rows {report['rows']}")
    for side in ("before", "after", "plain_int8"):
        print(side, {name: value for name, value in (report[side] or {}).items() if value})


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    {"minilm": minilm, "resnet50": resnet50}[sys.argv[1]](Path(sys.argv[2]))
