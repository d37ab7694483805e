"""Images of any size as one tensor, against Pillow's own decoding and resampling."""

import io

import numpy as np
import pytest
from PIL import Image as PIL
from PIL import ImageOps
from pyspark.sql import types as T

from ndspark.ml.data import Reader
from ndspark.spark_ext import Box2d, Box2dType, Image, ImageType, UserError
from ndspark.spark_ext.types import resizing
from tests.ml.data.tables import write


@pytest.fixture(params=["SIMD", "Pillow"])
def resampler(request, monkeypatch):
    if request.param == "Pillow":
        monkeypatch.setattr(resizing, "simd", None)


def photo(height, width, format="JPEG", mode="RGB", turn=1, **options):
    coarse = np.random.default_rng(height).integers(0, 256, (3, 4, 4), np.uint8)
    picture = PIL.fromarray(coarse).resize((width, height), PIL.Resampling.BICUBIC)
    picture = picture if mode == "RGBA" else picture.convert("RGB").convert(mode)
    exif, file = PIL.Exif(), io.BytesIO()
    exif[0x0112] = turn
    picture.save(file, format, **options, **({"exif": exif} if turn > 1 else {}))
    return Image(file.getvalue())


def table(path, images):
    return write(path / "t", {"image": images}, {"image": ImageType()})


def error(found, image, size, mode="RGB"):
    expected = image.to_pil(mode).resize(size[::-1], PIL.Resampling.BILINEAR)
    return np.abs(found.astype(int) - np.atleast_3d(expected))


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_any_file_arrives_at_one_size(tmp_path, resampler, mode):
    images = [photo(50, 70, turn=turn, subsampling=turn % 3) for turn in range(1, 10)]
    images += [photo(45, 33, mode=m) for m in ("L", "CMYK")] + [photo(5, 3, progressive=True)]
    images += [photo(90, 61, "PNG", m, turn=6) for m in ("RGB", "RGBA", "P", "L")]
    images += [photo(1, 1, "WEBP"), photo(30, 40)]
    (batch,) = Reader(table(tmp_path, images), image_size=(30, 40), modes={"image": mode})
    assert batch["image"].shape == (len(images), 30, 40, len(mode))
    assert batch["image"].dtype == np.uint8 and batch["image"].flags.writeable
    for found, image in zip(batch["image"], images, strict=True):
        assert error(found, image, (30, 40), mode).max() <= 2  # each of two passes rounds


@pytest.mark.parametrize("turn", [1, 3, 6])
@pytest.mark.parametrize(("height", "width"), [(101, 141), (203, 165), (413, 645)])
def test_a_large_jpeg_is_decoded_smaller_but_never_too_small(
    tmp_path, monkeypatch, resampler, height, width, turn
):
    image, decoded, resampled = (
        photo(height, width, turn=turn, subsampling=0),
        [],
        resizing._resample_bilinear,
    )
    monkeypatch.setattr(
        resizing, "_resample_bilinear", lambda *a: decoded.append(a[0]) or resampled(*a)
    )
    (batch,) = Reader(table(tmp_path, [image]), image_size=(30, 40))
    wanted = (40, 30) if turn > 4 else (30, 40)
    assert 1 <= min(np.divide(decoded[0].shape[:2], wanted)) < 2
    assert error(batch["image"][0], image, (30, 40)).mean() < 1
    drafted = PIL.open(io.BytesIO(image.data))
    _, box = drafted.draft(None, wanted[::-1])
    expected = ImageOps.exif_transpose(drafted.resize(wanted[::-1], PIL.Resampling.BILINEAR, box))
    assert np.abs(batch["image"][0].astype(int) - np.asarray(expected)).max() <= 2


@pytest.mark.parametrize("size", [None, (4, 9)])
def test_channels_come_first_at_any_depth(tmp_path, size):
    images = [photo(6, 7), photo(8, 5, "PNG")]
    columns = {"one": [*images, None], "many": [images, [], images[:1]]}
    path = write(tmp_path / "t", columns, {"one": ImageType(), "many": T.ArrayType(ImageType())})
    (last,), (first,) = (Reader(path, image_size=size, channels_first=f) for f in (False, True))
    assert first["one"][2] is None and len(first["many"][1]) == 0
    for n in range(2):
        for found in (first["one"][n], first["many"][0][n]):
            np.testing.assert_array_equal(found, last["one"][n].transpose(2, 0, 1), strict=True)
            assert found.flags.c_contiguous and found.shape[1:] == (size or found.shape[1:])


def test_class_numbers_are_never_blended(tmp_path):
    mask = PIL.fromarray(np.random.default_rng(0).choice([0, 9, 200], (21, 13)).astype(np.uint8))
    path = table(tmp_path, [Image.from_pil(mask)])
    (batch,) = Reader(path, image_size=(8, 32), modes={"image": "P"})
    expected = np.asarray(mask.resize((32, 8), PIL.Resampling.NEAREST))
    np.testing.assert_array_equal(batch["image"], expected[None, ..., None], strict=True)


@pytest.mark.parametrize("length", [2, 100, -60])
def test_a_truncated_jpeg_is_an_error(tmp_path, length):
    path = table(tmp_path, [Image(photo(64, 64).data[:length])])
    with pytest.raises(UserError, match=r"column 'image': .* is corrupt"):
        list(Reader(path, image_size=(8, 8)))


def test_bad_settings_are_refused(tmp_path):
    columns = {"id": [0], "image": [photo(4, 4)], "boxes": [[Box2d(0, 0, 1, 1)]]}
    path = write(tmp_path / "t", columns, {"image": ImageType(), "boxes": T.ArrayType(Box2dType())})
    for settings, message in [
        ({"image_size": 224}, r"\(height, width\)"),
        ({"image_size": (2.5, 2)}, r"\(height, width\)"),
        ({"image_size": (0, 2)}, "the limit is"),
        ({"image_size": (10**5, 10**5)}, "the limit is"),
        ({"scale_boxes": True}, "Pass that too"),
        ({"image_size": (2, 2), "scale_boxes": "image"}, "True, False or a dict"),
        ({"image_size": (2, 2), "scale_boxes": {"box": "image"}}, "Did you mean 'boxes'"),
        ({"image_size": (2, 2), "scale_boxes": {"boxes": "id"}}, "no image column"),
        ({"channels_first": "yes"}, "True or False"),
        ({"channels_first": True, "columns": ["id"]}, "is for columns of images"),
    ]:
        with pytest.raises(UserError, match=message):
            Reader(path, **settings)
