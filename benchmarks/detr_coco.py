"""DETR on COCO's photos: `evaluate` against transformers' own post-processing and pycocotools."""

import argparse
import json
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from ndspark.jobs import cli
from ndspark.ml.inference import evaluate
from ndspark.spark_ext import read_table, session

MODEL_NAME = "facebook/detr-resnet-50"
# These are the first figures of pycocotools' summary, in its order.
FIGURES = ("map", "map50", "map75", "map_small", "map_medium", "map_large")


def first_photos(annotations_file, count):
    """Return a COCO file's content, cut down to its first photos."""
    coco = {"info": {}} | json.loads(Path(annotations_file).read_text())  # pycocotools needs info.
    coco["images"] = coco["images"][:count]
    photo_ids = {photo["id"] for photo in coco["images"]}
    coco["annotations"] = [item for item in coco["annotations"] if item["image_id"] in photo_ids]
    return coco


def ndspark_figures(coco_file, photo_folder, model, table):
    """Ingest the photos into a table, and evaluate the model on it."""
    spark = session(None, {"spark.ui.showConsoleProgress": "false", "spark.log.level": "OFF"})
    with suppress(SystemExit):
        cli.main(["ingest", coco_file, table, "--images", photo_folder])
    df = read_table(spark, table)
    return evaluate(df, model, inputs="image", label="annotations", metrics=FIGURES[:3])


def reference_figures(coco_file, photo_folder):
    """Run the model with transformers, and return pycocotools' summary of its boxes."""
    # ndspark resizes photos with Pillow, so the reference must too.
    processor = AutoImageProcessor.from_pretrained(MODEL_NAME, backend="pil")
    model = AutoModelForObjectDetection.from_pretrained(MODEL_NAME).eval()
    truth = COCO(coco_file)
    detections = []
    for entry in truth.imgs.values():
        photo = Image.open(Path(photo_folder, entry["file_name"])).convert("RGB")
        with torch.no_grad():
            outputs = model(**processor(images=photo, return_tensors="pt"))
        (result,) = processor.post_process_object_detection(outputs, 0, [photo.size[::-1]])
        boxes, scores, labels = (result[key].tolist() for key in ("boxes", "scores", "labels"))
        for (left, top, right, bottom), score, label in zip(boxes, scores, labels, strict=True):
            box = [left, top, right - left, bottom - top]
            detections.append(
                {"image_id": entry["id"], "bbox": box, "score": score, "category_id": label}
            )
    evaluator = COCOeval(truth, truth.loadRes(detections), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", help="a COCO instances file")
    parser.add_argument("images", help="the folder of its photos")
    parser.add_argument("--photos", type=int, default=16, help="the first so many")
    parser.add_argument("--model", default=f"hf:{MODEL_NAME}", help="its export, if there is one")
    arguments = parser.parse_args()

    coco = first_photos(arguments.annotations, arguments.photos)
    with tempfile.TemporaryDirectory() as scratch:
        coco_file = f"{scratch}/coco.json"
        Path(coco_file).write_text(json.dumps(coco))
        ours = ndspark_figures(coco_file, arguments.images, arguments.model, f"{scratch}/table")
        reference = reference_figures(coco_file, arguments.images)

    photo_count, object_count = len(coco["images"]), len(coco["annotations"])
    print(f"{photo_count} photos, {object_count} objects: evaluate, and the reference")
    for name, reference_value in zip(FIGURES, reference, strict=False):
        value = -1 if ours[name] is None else ours[name]  # pycocotools gives -1 for no objects.
        print(f"{name:<12}{value:10.6f}{reference_value:10.6f}")


if __name__ == "__main__":
    main()
