"""The evaluate and compare jobs, on tables that ingest wrote."""

import json
import re

import numpy as np
import onnx
import pytest
from PIL import Image as PIL

from ndspark.ml.hub.card import Card
from ndspark.ml.hub.pixels import ImagePrep
from tests.ml.feeding.models import parsed
from tests.ml.metrics import photos
from tests.servers import ROOT

pytestmark = pytest.mark.usefixtures("spark")


def test_a_folders_classes_are_matched_by_name(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("red", "blue"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index, colour in enumerate([name] * 3 + ["lime"]):
            PIL.new("RGB", (9, 9 + index), colour).save(f"photos/{name}/{index}.png")
    assert cli("ingest", "photos", "table").code == 0
    model = parsed("""(float[N,3,4,4] pixel_values) => (float[N,3] logits)
        { logits = ReduceMean<axes = [2,3], keepdims = 0>(pixel_values) }""")
    for file, classes in {"a.onnx": ("Red", "Green", "Blue"), "b.onnx": ("x", "y", "z")}.items():
        Card("classify", classes, image=ImagePrep("exact", (4, 4))).write(model)
        onnx.save(model, file)
    (tmp_path / "mine.py").write_text("def red(p, y):\n    print('noise')\n    return p[:, 0]\n")
    job = ["--data", "table", "--label", "label", "--input", "image"]

    facts = cli("evaluate", "a.onnx", *job, "--metric", "accuracy,mine.py:red", "--json").json
    assert (facts["accuracy"], facts["mine.py:red"], facts["rows"]) == (0.75, 3 / 8, 8)
    refusal = cli("evaluate", "b.onnx", *job)
    assert (refusal.code, "'blue' is none of" in refusal.err) == (2, True)
    way_out = ["--set", "classes=red,green,blue", "--by", "category", "--report", "page.html"]
    shown = cli("evaluate", "b.onnx", *job, *way_out, "--metric", "accuracy,confusion")
    assert (shown.out.split()[:2], shown.out.count("uncertain")) == (["accuracy", "0.75"], 2)
    assert (tmp_path / "page.html").read_text().count("data:image/jpeg") == 2  # the rest are right
    (tmp_path / "folder.html").mkdir()
    for flags, message in [
        (["--set", "clases=a"], "Did you mean 'classes'"),
        (["--report", "a.onnx"], "ends in .html"),
        (["--report", "folder.html"], "is a folder"),
        (["--by", "nope"], "no column named 'nope'"),
    ]:
        assert message in cli("evaluate", "a.onnx", *job, *flags).err


def test_a_detector_on_a_coco_file_and_a_gate_that_fails(cli, tmp_path, monkeypatch):
    """Each photo is one grey level, by which the model looks its answers up."""
    monkeypatch.chdir(tmp_path)
    rng, count = np.random.default_rng(0), 30
    truths = photos.annotations(rng, count)
    found = photos.detections(rng, truths)
    (tmp_path / "images").mkdir()
    coco = {
        "images": [],
        "annotations": [],
        "categories": [{"id": n, "name": f"thing {n}"} for n in range(3)],
    }
    for index in rng.permutation(count).tolist():
        PIL.new("RGB", photos.SIZE[::-1], (index,) * 3).save(f"images/{index}.png")
        coco["images"].append(
            {"id": index, "file_name": f"{index}.png", "height": 300, "width": 400}
        )
        for item in truths[index]:
            x, y, right, bottom = item["box"]
            more = {
                "category_id": item["label"],
                "iscrowd": int(item["crowd"]),
                "area": item["area"],
            }
            coco["annotations"].append(
                {"image_id": index, "bbox": [x, y, right - x, bottom - y], **more}
            )
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    assert cli("ingest", "coco.json", "table", "--images", "images").code == 0
    owner = np.repeat(np.arange(count, dtype="f4"), list(map(len, found["scores"])))
    for file, shift in {"good.onnx": 0, "bad.onnx": 20}.items():
        answers = {name: np.concatenate(rows) for name, rows in found.items()}
        model = parsed(
            """(uint8[1,H,W,3] image) => (float[K,4] b, float[K] scores, int64[K] labels) {
            real = Cast<to = 1>(image) level = ReduceMax<keepdims = 0>(real)
            own = Equal(owner, level)
            b = Compress<axis = 0>(all_boxes, own) scores = Compress(all_scores, own)
            labels = Compress(all_labels, own) }""",
            owner=owner,
            **{f"all_{n}": rows + shift * (n == "boxes") for n, rows in answers.items()},
        )
        onnx.save(model, file)
    job = ["--data", "table", "--label", "annotations", "--set", "boxes=b", "--partitions", 3]

    facts = cli("evaluate", "good.onnx", *job, "--metric", "map,map50,map75", "--json").json
    summary, by_class = photos.coco(truths, found)
    assert {name: facts[name] for name in summary} == pytest.approx(summary, abs=1e-12)
    assert list(facts["map_by_class"].values()) == pytest.approx(list(by_class.values()))

    gate = cli("compare", "good.onnx", "bad.onnx", *job, "--max-drop", 1, "--report", "page.html")
    assert (gate.code, "the candidate is worse" in gate.out) == (3, True)
    page = (tmp_path / "page.html").read_text()
    assert all(
        f'<g class="{side}"><rect' in page for side in ("truth", "first-model", "second-model")
    )
    report = cli("compare", "bad.onnx", "good.onnx", *job, "--max-drop", 1, "--json").json
    assert (report["passed"], report["metrics"]["map"]["candidate"]) == (True, facts["map"])


def test_yolo_behind_the_manuals_letterbox_with_the_names_that_it_notes(cli, tmp_path, monkeypatch):
    """The model finds a white square. It is so small that half a pixel's error would show."""
    monkeypatch.chdir(tmp_path)
    manual = (ROOT / "docs" / "reference" / "metric-settings.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})
    coco = {"images": [], "annotations": [], "categories": [{"id": 7, "name": "square"}]}
    for index, (width, height) in enumerate([(640, 427), (333, 640), (320, 100)]):
        photo = PIL.new("RGB", (width, height))
        photo.paste("white", (50, 20, 56, 26))
        photo.save(f"{index}.png")
        size = {"width": width, "height": height}
        coco["images"].append({"id": index, "file_name": f"{index}.png", **size})
        coco["annotations"].append({"image_id": index, "bbox": [50, 20, 6, 6], "category_id": 7})
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    assert cli("ingest", "coco.json", "table", "--images", ".").code == 0
    model = parsed(
        """(float[1,3,640,640] images) => (float[1,7,1] output0) <float cut = {0.5}> {
        bright = Greater(images, cut) white = Cast<to = 1>(bright)
        columns = ReduceMax<axes = [1,2], keepdims = 0>(white)
        rows = ReduceMax<axes = [1,3], keepdims = 0>(white)
        both = Concat<axis = 0>(columns, rows)
        sums = MatMul(both, places) size = MatMul(both, ones) centre = Div(sums, size)
        box = Concat<axis = 0>(centre, size, scores) output0 = Unsqueeze(box, first) }""",
        places=np.arange(0.5, 640, dtype="f4")[:, None],
        ones=np.ones((640, 1), "f4"),
        scores=np.float32([[0.1], [0.9], [0]]),
        first=np.array([0]),
    )
    job = [
        "--data",
        "table",
        "--input",
        "image",
        "--pre",
        "letterbox.onnx",
        "--label",
        "annotations",
    ]
    onnx.save(model, "bare.onnx")
    assert "label is 7, expected 0 to 2" in cli("evaluate", "bare.onnx", *job).err
    onnx.helper.set_model_props(model, {"names": "{0: 'ring', 1: 'square', 2: 'star'}"})
    onnx.save(model, "yolo.onnx")
    facts = cli("evaluate", "yolo.onnx", *job, "--set", "frame=letterbox", "--json").json
    assert facts["map_by_class"] == {"square": 1}
