"""Decoding, editing and drawing on an `Image`."""

import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image as PIL

from ndspark.spark_ext import Box2d, Image, ImageType, UserError, columns
from tests import outside
from tests.spark_ext.media import encoded, noise

RGB = noise(6, 8, 3)
GREY = RGB[:, :, 0]


def three(grey):
    return np.repeat(grey[:, :, None], 3, axis=2)


def palette(**options):
    picture = PIL.fromarray(GREY)
    picture.putpalette(noise(256, 3, seed=1).tobytes())
    return encoded(picture, **options)


def ink():
    planes = np.dstack([255 - RGB, np.zeros_like(GREY)])
    return encoded(PIL.frombytes("CMYK", (8, 6), planes.tobytes()), "TIFF")


SHOWN_AS = {
    "grey": (encoded(PIL.fromarray(GREY)), three(GREY)),
    "one bit": (encoded(PIL.fromarray(GREY > 99)), three((GREY > 99) * np.uint8(255))),
    "palette": (palette(), noise(256, 3, seed=1)[GREY]),
    "gif": (palette(format="GIF"), noise(256, 3, seed=1)[GREY]),
    "palette with a hole": (
        palette(transparency=int(GREY[0, 0])),
        np.where(three(GREY) == GREY[0, 0], np.uint8(255), noise(256, 3, seed=1)[GREY]),
    ),
    "opaque alpha": (encoded(PIL.fromarray(RGB).convert("RGBA")), RGB),
    "cmyk": (ink(), RGB),
    "16 bits": (encoded(PIL.fromarray(GREY * np.uint16(257))), three(GREY)),
    "16 bits with a hole": (
        encoded(PIL.fromarray(GREY * np.uint16(257)), transparency=int(GREY[0, 0]) * 257),
        three(np.where(GREY[0, 0] == GREY, np.uint8(255), GREY)),
    ),
    "16-bit pgm": (b"P5 8 6 65535\n" + (GREY * np.uint16(257)).tobytes(), three(GREY)),
    "big-endian tiff": (
        encoded(PIL.fromarray((GREY * np.uint16(256)).astype(">u2")), "TIFF"),
        three(GREY),
    ),
    "float": (encoded(PIL.fromarray(GREY / np.float32(255)), "TIFF"), three(GREY)),
    "webp": (encoded(PIL.fromarray(RGB), "WEBP", lossless=True), RGB),
}


@pytest.mark.parametrize("case", SHOWN_AS)
def test_every_kind_of_file_decodes_to_the_same_rgb(case):
    data, expected = SHOWN_AS[case]
    np.testing.assert_array_equal(Image(data).to_numpy(), expected, strict=True)
    whole = Image(data).crop(Box2d(0, 0, 8, 6))
    np.testing.assert_array_equal(whole.to_numpy(), expected, strict=True)


def test_transparency_lies_on_white_unless_it_is_asked_for():
    rgba = noise(6, 8, 4)
    image, alpha = Image.from_array(rgba), rgba[:, :, 3:] / 255
    blended = rgba[:, :, :3] * alpha + 255 * (1 - alpha)
    np.testing.assert_allclose(image.to_numpy(), blended, atol=0.51)
    np.testing.assert_array_equal(image.to_numpy("RGBA"), rgba)
    np.testing.assert_array_equal(Image.from_array(GREY).to_numpy("L"), GREY[:, :, None])


def test_a_cmyk_jpeg_is_not_inverted():
    data = encoded(PIL.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")
    np.testing.assert_allclose(Image(data).to_numpy()[4, 4], [255, 0, 0], atol=2)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(orientation, format):
    turned = RGB.swapaxes(0, 1)
    views = [RGB, RGB[:, ::-1], RGB[::-1, ::-1], RGB[::-1]]
    views += [turned, turned[:, ::-1], turned[::-1, ::-1], turned[::-1]]
    exif = PIL.Exif()
    exif[274] = orientation
    image, expected = Image(encoded(PIL.fromarray(RGB), format, exif=exif)), views[orientation - 1]
    np.testing.assert_array_equal(image.to_numpy(), expected)
    np.testing.assert_array_equal(image.crop(Box2d(1, 2, 4, 6)).to_numpy(), expected[2:6, 1:4])


@pytest.mark.parametrize("path", [None, *outside.params("media/*.JPG", "media/*.png")])
def test_photos_decode_as_in_pillow(tmp_path, path):
    if path is None:
        PIL.fromarray(RGB).save(path := tmp_path / "é b.JPG")
    np.testing.assert_array_equal(Image(path).to_numpy(), PIL.open(path).convert("RGB"))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "BMP", "WEBP"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.6])
def test_a_truncated_file_is_refused_by_its_path(tmp_path, format, kept):
    data = encoded(PIL.fromarray(noise(64, 64, 3)), format)
    (path := tmp_path / "cut.img").write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(UserError, match=r"cut\.img is corrupt"):
        Image(path).to_numpy()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 12_000, 100_000])
def test_the_pixel_limit_is_checked_on_the_header(side):
    data = encoded(PIL.fromarray(GREY))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    forged = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    with pytest.raises(UserError, match=r"limit .*80,000,000"):
        Image(forged).to_numpy()


def test_crop_takes_the_touched_pixels_within_the_image():
    image = Image.from_array(RGB)
    np.testing.assert_array_equal(image.crop(Box2d(0.5, 1.9, 3.1, 4)).to_numpy(), RGB[1:4, :4])
    np.testing.assert_array_equal(image.crop(Box2d(-5, 4, 99, 99)).to_numpy(), RGB[4:])
    with pytest.raises(UserError, match="lies outside"):
        image.crop(Box2d(8, 0, 9, 1))


def test_resize_takes_width_then_height():
    expected = PIL.fromarray(RGB).resize((3, 5))
    np.testing.assert_array_equal(Image.from_array(RGB).resize(3, 5).to_numpy(), expected)
    with pytest.raises(UserError, match="limit"):
        Image.from_array(RGB).resize(10**6, 10**6)


def test_files_on_disk_and_on_s3(tmp_path, s3):
    for folder in (str(tmp_path), s3.uri()):
        image = Image.from_array(RGB, f"{folder}/new/a b.png")
        assert image == Image(f"{folder}/new/a b.png") != image.to_embedded()
        np.testing.assert_array_equal(image.to_numpy(), RGB)
        assert Image.from_array(RGB, f"{folder}/b.JPG").to_bytes()[:2] == b"\xff\xd8"
        with pytest.raises(UserError, match=r"absent\.png"):
            Image(f"{folder}/absent.png").to_numpy()


@pytest.mark.parametrize("array", [RGB / 255, RGB.transpose(2, 0, 1), RGB[0, 0], RGB[:0]])
def test_an_array_that_is_no_picture_is_refused(array):
    with pytest.raises(UserError, match=r"expected uint8|limit"):
        Image.from_array(array)


def test_batches_decode_on_many_threads():
    arrays = noise(16, 6, 8, 3)
    column = pa.array([{"data": Image.from_array(a).data, "uri": None} for a in arrays])
    with ThreadPoolExecutor(8) as pool:
        for batch in pool.map(lambda _: columns.to_numpy(column, ImageType()), range(16)):
            np.testing.assert_array_equal(batch, arrays, strict=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "BMP", "WEBP", "TIFF", "PPM"])
def test_a_damaged_file_gives_a_picture_or_a_user_error(format):
    exif = PIL.Exif()
    exif[274] = 6
    data, random = encoded(PIL.fromarray(RGB), format, exif=exif), np.random.default_rng(0)
    refused = 0
    for position in random.integers(min(len(data), 300), size=100):
        damaged = bytearray(data)
        damaged[position] ^= 1 << random.integers(8)
        try:
            assert Image(damaged).to_numpy().shape[2] == 3
        except UserError:
            refused += 1
    assert refused
