"""Decoding an image file in any pixel format, and cropping it to a network's input size."""

import math
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from dt_cnt.errors import UserError

# Pillow tells these apart by content. Others are refused: it would run a program to read EPS.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm",
            ".pgm")  # fmt: skip
CROP_AREA, CROP_RATIO = (0.08, 1.0), 4 / 3  # the usual limits of an ImageNet training crop
# The transformation that makes a photograph upright, for each EXIF orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def upright(image: Image.Image, channels: int) -> Image.Image:
    """Return the picture as a viewer shows it, in grey or RGB."""
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PPM", "PNG")):
        kind = "floating-point" if image.mode == "F" else "signed or 32-bit"
        raise UserError(
            f"Its pixels are {kind} numbers, which do not say what is black and what is white. "
            "Save the images with 8 or 16 bits, unsigned."
        )
    image.load()  # this rotates a TIFF upright, and drops its orientation tag
    # Pillow's exif_transpose also writes the tags again, and fails on one of the wrong type.
    with suppress(Exception):  # no orientation, or damaged EXIF, which viewers ignore too
        image = image.transpose(TURNS[image.getexif()[ExifTags.Base.Orientation]])
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
        image = Image.fromarray((np.asarray(image).clip(0, 65_535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")


def open_image(source: Path | IO[bytes], channels: int, name: object = None) -> Image.Image:
    try:
        with Image.open(source, formats=FORMATS) as image:
            return upright(image, channels)
    except MemoryError:
        raise
    except Exception as error:  # on a damaged file, Pillow's decoders raise almost any kind
        unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = f"it is none of {', '.join(FORMATS)}" if unknown else str(error).rstrip(".")
        reason = getattr(error, "strerror", None) or reason
        raise UserError(f"Cannot read the image {name or source}: {reason}.") from None


def _resized_crop(
    image: Image.Image, size: int, box: tuple[float, float, float, float]
) -> np.ndarray:
    resized = image.resize((size, size), Image.Resampling.BILINEAR, box)
    return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)


def centre_crop(image: Image.Image, size: int, share: float = 1.0) -> np.ndarray:
    """Resize the central square, whose side is `share` of the shorter one, to (C, size, size)."""
    side = min(image.size) * share
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return _resized_crop(image, size, (left, top, left + side, top + side))


def random_crop(image: Image.Image, size: int, rng: np.random.Generator) -> np.ndarray:
    area = image.width * image.height * rng.uniform(*CROP_AREA)
    ratio = CROP_RATIO ** rng.uniform(-1, 1)
    width = min(math.sqrt(area * ratio), image.width)
    height = min(math.sqrt(area / ratio), image.height)
    left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
    right, bottom = min(left + width, image.width), min(top + height, image.height)
    return _resized_crop(image, size, (left, top, right, bottom))
