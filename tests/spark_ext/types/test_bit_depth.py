"""Files whose numbers are not plain 8-bit colours: wide samples, and masks of classes."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image as PIL

from ndspark.spark_ext import Box2d, Image, UserError
from ndspark.spark_ext.types import pixels
from tests.spark_ext.media import encoded, noise, tiff

RAMP = np.arange(256).reshape(16, 16)
CLASSES = np.array([0, 1, 2, 15, 255], np.uint8)[noise(6, 8) % 5]


def class_mask(**options):
    picture = PIL.fromarray(CLASSES)
    picture.putpalette(noise(256, 3, seed=1).tobytes())
    return Image(encoded(picture, **options))


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("kind", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
def test_a_tiff_gives_its_own_numbers(kind, order, deflate):
    dtype = np.dtype(order + kind)
    limits = np.finfo("f2") if dtype.kind == "f" else np.iinfo(dtype)
    values = np.linspace(float(limits.min), float(limits.max), 48).astype(dtype).reshape(6, 8)
    found = Image(tiff(values, deflate=deflate)).to_numpy("raw")
    np.testing.assert_array_equal(found[:, :, 0], values)


def by_tifffile(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return Image(file.getvalue())


@pytest.mark.parametrize("planes", [False, True])
@pytest.mark.parametrize(("kind", "white"), [("u2", 65535), ("i4", 255), ("f2", 1), ("f8", 255)])
def test_wide_colours_turn_as_bytes_do(kind, white, planes):
    colours = noise(6, 8, 3)
    wide = (colours * (white / 255)).astype(kind)
    for orientation in range(1, 9):
        options = {"photometric": "rgb", "extratags": [(274, "H", 1, orientation)]}
        expected = by_tifffile(colours, **options).to_numpy()  # by Pillow
        layout = {"planarconfig": "separate" if planes else "contig", "compression": "zlib"}
        image = by_tifffile(wide.transpose(2, 0, 1) if planes else wide, **layout, **options)
        np.testing.assert_array_equal(image.to_numpy(), expected)
        raw = (expected * (white / 255)).astype(kind)
        np.testing.assert_array_equal(image.to_numpy("raw"), raw, strict=True)
        assert pixels.verify(image.data, "") == expected.shape[1::-1]
        assert pixels.orientation(image.data, "") == orientation


@pytest.mark.parametrize("alpha", ["assocalpha", "unassalpha"])
def test_wide_colours_keep_their_transparency(alpha):
    colours, options = noise(6, 8, 4) | 1, {"photometric": "rgb", "extrasamples": [alpha]}
    found = by_tifffile(colours / 255, **options).to_numpy("RGBA")
    np.testing.assert_array_equal(found, by_tifffile(colours, **options).to_numpy("RGBA"))


@pytest.mark.parametrize("kind", ["u1", "u2", "f4"])
def test_a_satellites_bands_are_numbers_and_no_picture(kind):
    values = noise(13, 6, 8).astype(kind)
    image = by_tifffile(values, photometric="minisblack", planarconfig="separate")
    np.testing.assert_array_equal(image.to_numpy("raw"), values.transpose(1, 2, 0), strict=True)
    with pytest.raises(UserError, match=r"13 bands.*'raw'"):
        image.to_numpy()
    with pytest.raises(UserError, match="Use to_numpy"):
        image.to_pil("raw")
    with pytest.raises(UserError, match="truncated"):
        Image(image.data[:-100]).to_numpy("raw")


@pytest.mark.filterwarnings("ignore")
def test_no_damage_to_a_wide_tiff_gives_another_error():
    good, rng = by_tifffile(noise(6, 8, 3) / 255, photometric="rgb").data, np.random.default_rng(0)
    refused = 0
    for place, value in rng.integers(0, 256, (400, 2)).tolist():
        try:
            Image(good[:place] + bytes([value]) + good[place + 1 :]).to_numpy()
        except UserError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    "values",
    [
        RAMP.astype("f4"),
        RAMP.astype("f4") / 255,
        RAMP.astype("f2"),
        RAMP / 255,
        RAMP.astype("i8"),
        RAMP.astype("i2"),
        RAMP.astype("i4"),
        RAMP.astype("u4"),
        RAMP.astype("u2") * 257,
        RAMP.astype("i4") * 257,
    ],
    ids=lambda values: f"{values.dtype} to {values.max()}",
)
def test_a_ramp_on_a_known_scale_keeps_every_level(values):
    np.testing.assert_array_equal(Image(tiff(values)).to_numpy("L")[:, :, 0], RAMP)


@pytest.mark.parametrize("values", [RAMP.astype("u1"), RAMP.astype("u2") * 257])
def test_white_may_be_zero(values):
    found = Image(tiff(values, white_is_zero=True)).to_numpy("L")
    np.testing.assert_array_equal(found[:, :, 0], 255 - RAMP)


@pytest.mark.parametrize(
    "values",
    [
        RAMP.astype("f4") * 3 - 300,
        RAMP.astype("f4") / 50,
        (RAMP - 128).astype("i1"),
        (RAMP * 8 - 1024).astype("i2"),
        (RAMP * 2**24).astype("u4"),
        RAMP.astype("u2"),
    ],
    ids=lambda values: f"{values.dtype} to {values.max()}",
)
def test_numbers_with_no_evident_white_are_refused_with_a_way_out(values):
    with pytest.raises(UserError, match=r"which value is white.*'raw'"):
        Image(tiff(values)).to_numpy()
    np.testing.assert_array_equal(Image(tiff(values)).to_numpy("raw")[:, :, 0], values)


def test_16_bit_colours():
    colours = noise(6, 8, 3)
    bright, dark = (Image(tiff(colours * np.uint16(scale))) for scale in (257, 1))
    np.testing.assert_array_equal(bright.to_numpy(), colours)
    with pytest.raises(UserError, match="which value is white"):
        dark.to_numpy()
    np.testing.assert_array_equal(dark.to_numpy("raw"), colours.astype("u2"), strict=True)


@pytest.mark.parametrize("options", [{}, {"transparency": 0}])
def test_a_palette_mask_keeps_its_classes_through_every_edit(options):
    mask = class_mask(**options)
    np.testing.assert_array_equal(mask.to_numpy("P"), CLASSES[:, :, None], strict=True)
    np.testing.assert_array_equal(mask.to_pil("P"), CLASSES)
    np.testing.assert_array_equal(mask.crop(Box2d(1, 2, 5, 6)).to_pil("P"), CLASSES[2:, 1:5])
    np.testing.assert_array_equal(
        mask.resize(16, 18).to_pil("P"), CLASSES.repeat(3, 0).repeat(2, 1)
    )


def test_from_pil_keeps_indices_past_a_short_palette():
    picture = PIL.fromarray(CLASSES)
    picture.putpalette(noise(3, 3).tobytes())
    np.testing.assert_array_equal(Image.from_pil(picture).to_pil("P"), CLASSES)
    assert Image.from_pil(picture, format="JPEG").to_numpy().shape == (6, 8, 3)


def test_grey_masks_of_any_depth_give_their_classes():
    for values in (CLASSES, CLASSES > 1, CLASSES * np.uint16(3)):
        found = Image(encoded(PIL.fromarray(values))).to_numpy("P")
        np.testing.assert_array_equal(found[:, :, 0], values)
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 4, 1, 2, 0, 0, 0, 0)]
    chunks += [b"IDAT" + zlib.compress(bytes([0, 0b00011011])), b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    two_bits = Image(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert two_bits.to_numpy("P").ravel().tolist() == [0, 1, 2, 3]
    with pytest.raises(UserError, match="no class numbers"):
        Image.from_array(noise(4, 4, 3)).to_numpy("P")
