"""Quantise pretrained MobileNets and EfficientNets, and measure their top-1 accuracy and CPU time.

    python -m benchmarks.compress_mobile --data FOLDER [MODEL...]

The first photos of `FOLDER/photos/labels.csv` are fitted on, and the last 700 are the test.
"""

import csv

import numpy as np
from PIL import Image

from benchmarks.compress_common import ndspark
from benchmarks.pretrained import argument_parser, one_thread_session, time_in_turn
from ndspark.compress import compress

MODELS = (
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv2_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
)
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def pixels(path):
    """Prepare a photo as these models expect: a centre crop of 224 pixels, from a side of 256."""
    image = Image.open(path).convert("RGB")
    factor = 256 / min(image.size)
    image = image.resize([round(side * factor) for side in image.size], Image.BICUBIC)
    left, top = ((side - 224) // 2 for side in image.size)
    crop = np.asarray(image.crop((left, top, left + 224, top + 224)))
    return ((crop / np.float32(255) - MEAN) / STD).transpose(2, 0, 1)


def answers(session, photos):
    batches = np.split(photos, len(photos) // 4)
    logits = [session.run(None, {"pixel_values": batch})[0] for batch in batches]
    return np.concatenate(logits).argmax(axis=1)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="names in timm")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    with (options.data / "photos/labels.csv").open() as listing:
        rows = list(csv.DictReader(listing))
    photos = np.stack([pixels(options.data / "photos" / row["path"]) for row in rows])
    test_rows = options.test_rows or 700
    labels = np.array([int(row["label"]) for row in rows[-test_rows:]])

    for name in options.models:
        path = options.work / f"{name}.onnx"
        if not path.exists():
            ndspark("export", f"hf:timm/{name}", "--out", path)
        small = compress(path, data=photos[:192], rows=128, int8=True).model.SerializeToString()
        sessions = {"float": one_thread_session(path), "int8": one_thread_session(small)}
        found = {kind: answers(session, photos[-test_rows:]) for kind, session in sessions.items()}
        times = time_in_turn(sessions, {"pixel_values": photos[:4]}, quantile=0.25)
        for kind in sessions:
            top1 = 100 * np.mean(found[kind] == labels)
            print(f"{name}, {kind}: top-1 {top1:.1f}, {times[kind] / 4:.2f} ms a photo")
        agreement = 100 * np.mean(found["int8"] == found["float"])
        print(f"{name}: agreement {agreement:.1f}%, {len(small) / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
