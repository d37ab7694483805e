"""Recognise an image file by its name."""

# HEIC cannot be decoded. It is listed so that a phone's photos give an error, and are not ignored.
_SUFFIXES = {
    *("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif"),
    *("ppm", "pgm", "pbm", "pnm", "jp2", "heic", "heif"),
}


def is_image(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in _SUFFIXES
