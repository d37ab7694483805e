"""The preprocessing graphs against torchvision."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image as Pillow
from torchvision import transforms
from torchvision.transforms import functional as F

from ndspark.ml import graph
from ndspark.ml.graph import image, merge, op
from ndspark.ml.graph.running.runtime import make_session
from ndspark.spark_ext import Image
from ndspark.spark_ext.errors import UserError

DEMO = Path(__file__).parents[3] / "jobs" / "demo"
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
SIZES = [(37, 53), (64, 31), (16, 16), (16, 41), (9, 14), (1, 5), (21, 200)]


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def assert_matches(model, reference, atol=5e-5):
    """Compare a graph with torchvision. In float32, a pixel's position is good to about 1e-5."""
    session = make_session(model)
    for size in SIZES:
        x = pixels(2, 3, *size).astype(np.float32) / 255
        expected = reference(torch.from_numpy(x)).numpy()
        actual = session.run(None, {"image": x})[0]
        np.testing.assert_allclose(actual, expected, atol=atol, strict=True, err_msg=str(size))


@pytest.mark.parametrize("size", [16, (16, 24), (40, 7)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [True, False])
def test_resize(size, interpolation, antialias):
    reference = transforms.Resize(size, F.InterpolationMode(interpolation), antialias=antialias)
    assert_matches(image.resize(size, interpolation=interpolation, antialias=antialias), reference)


@pytest.mark.parametrize("size", [16, 15, (10, 18), (3, 60)])
def test_center_crop(size):
    assert_matches(image.center_crop(size), transforms.CenterCrop(size), atol=0)


def test_normalize_and_reorder():
    assert_matches(image.normalize(MEAN, STD), transforms.Normalize(MEAN, STD), atol=1e-6)
    assert_matches(
        image.reorder([2, 1, 0], layout="NHWC"), lambda x: x.flip(1).permute(0, 2, 3, 1), atol=0
    )


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA"])
def test_the_usual_chain_on_pillow_images(mode):
    steps = [transforms.Resize(20), transforms.CenterCrop(16), transforms.ToTensor()]
    reference = transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])
    whole = image.preprocess(20, 16, mean=MEAN, std=STD)
    parts = image.to_tensor()
    for step in (image.resize(20), image.center_crop(16), image.normalize(MEAN, STD)):
        parts = merge(parts, step)
    sessions = make_session(whole), make_session(parts)
    for size in SIZES:
        x = pixels(1, *size, len(mode))
        picture = Pillow.frombytes(mode, size[::-1], x.tobytes()).convert("RGB")
        actual, stepwise = (session.run(None, {"image": x})[0] for session in sessions)
        np.testing.assert_array_equal(actual, stepwise)
        # Pillow rounds to 8 bits after each of its two passes.
        np.testing.assert_allclose(actual[0], reference(picture), atol=1.01 / 255 / min(STD))


def test_channels_and_layouts():
    def run(x, *arguments, **keywords):
        return make_session(image.to_tensor(*arguments, **keywords)).run(None, {"image": x})[0]

    x = pixels(2, 5, 6, 3)
    rgb = torch.from_numpy(x).permute(0, 3, 1, 2) / 255
    np.testing.assert_array_equal(run(x, "BGR"), rgb.flip(1))
    np.testing.assert_array_equal(run(x.transpose(0, 3, 1, 2), layout="NCHW"), rgb)
    np.testing.assert_allclose(run(x, "L"), F.rgb_to_grayscale(rgb), atol=1.1e-4)
    np.testing.assert_array_equal(run(x[..., 0], layout="NHW"), rgb[:, [0, 0, 0]])
    np.testing.assert_array_equal(run(x[..., 0], "L", layout="NHW"), rgb[:, :1])


def test_before_the_reference_model_on_decoded_files():
    sample = np.load(DEMO / "fashion_sample.npz")["image"][:8]
    scaled = (sample[:, None].astype(np.float32) / 255 - 0.5) / 0.5
    expected = make_session((DEMO / "fashion_resnet14.onnx").read_bytes()).run(
        None, {"image": scaled}
    )
    pre = image.preprocess(28, 28, mean=0.5, std=0.5, channels="L")
    session = make_session(merge(pre, DEMO / "fashion_resnet14.onnx"))
    decoded = []
    for picture in sample:
        Pillow.fromarray(picture).save(file := io.BytesIO(), "PNG")
        decoded.append(Image(file.getvalue()).to_numpy())
    np.testing.assert_allclose(session.run(None, {"image": decoded})[0], expected[0], atol=1e-4)
    larger = np.kron(decoded, np.ones((1, 3, 3, 1), np.uint8))
    assert session.run(None, {"image": larger})[0].shape == (8, 10)


def test_before_a_fixed_batch_export_of_an_old_opset():
    child = op.GlobalAveragePool("x").to_onnx({"x": (np.float32, [1, 3, 8, 8])}, opset=9)
    session = make_session(merge(image.preprocess((8, 8)), child))
    actual = session.run(None, {"image": np.full((1, 30, 50, 3), 51, np.uint8)})[0]
    np.testing.assert_allclose(actual.ravel(), [0.2] * 3, rtol=1e-6)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"resize": 0}, "positive integer"),
        ({"crop": (1, 2, 3)}, "height, width"),
        ({"mean": MEAN, "channels": "L"}, "3 values, but there are 1"),
        ({"std": 0}, "std"),
        ({"channels": "rgb"}, "RGB"),
        ({"resize": 4, "interpolation": "cubic"}, "bicubic"),
    ],
)
def test_mistakes(keywords, message):
    with pytest.raises(UserError, match=message):
        image.preprocess(**keywords)


def test_the_module_is_an_attribute_of_the_package(monkeypatch):
    monkeypatch.delattr(graph, "image")  # as before its first import
    assert graph.image is image
