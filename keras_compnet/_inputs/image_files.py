"""Decodes and resizes image files, in the same way for training, prediction and the command line."""

import re
import struct
from collections.abc import Iterable, Sequence
from os import PathLike
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from keras_compnet._core import checks
from keras_compnet._core.types import AnyPath
from keras_compnet.structures import letterbox

Box = tuple[float, float, float, float]  # left, top, right, bottom, in pixels

MAX_PIXELS = 80_000_000
_HIGH_BYTE_LIMIT = 64  # The high bytes of 14-bit values are below this.
# The formats are listed because Pillow would otherwise hand PostScript named "photo.jpg" to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error, Image.DecompressionBombError)


def read_image(path: AnyPath) -> np.ndarray:
    """Read a photo upright, with any transparency over white.

    Args:
        path: A JPEG, PNG, WebP, BMP, TIFF, GIF or PPM file.

    Returns:
        RGB uint8 of shape `(height, width, 3)`.

    Raises:
        ValueError: Naming the file, if it is broken or has more than 80 million pixels.

    >>> read_image("photos/boat/0.png").shape
    (32, 32, 3)
    """
    with open(path, "rb") as stream:
        return decode_oriented(stream, str(path))[0]


def decode_oriented(stream: IO[bytes], name: str, upright: bool = True) -> tuple[np.ndarray, int]:
    """The pixels, and the EXIF orientation that was undone."""
    try:
        with Image.open(stream, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            deep = image.mode in ("RGB", "RGBA") and bool(_swapped_tiles(image))
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if upright else 1
            if upright:
                ImageOps.exif_transpose(image, in_place=True)
            pixels = np.array(image) if deep else None
            if pixels is not None and pixels[..., :3].max() < _HIGH_BYTE_LIMIT:
                pixels[..., :3] = _to_8_bits(pixels[..., :3].astype("uint16") << 8 | _low_bytes(stream, upright))
                return np.array(_to_rgb(Image.fromarray(pixels))), orientation
            return np.array(_to_rgb(image)), orientation
    except Image.DecompressionBombError:
        raise ValueError(f"Cannot read {name}: it is over the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise ValueError(f"Cannot read {name}: it is broken, or in none of the formats {', '.join(FORMATS)}.") from None
    except DECODING_ERRORS as error:
        raise ValueError(f"Cannot read {name}: {str(error).rstrip('.')}.") from error


def _swapped_tiles(image: ImageFile.ImageFile) -> list:
    """Tiles of the other byte order, which give the low bytes of 16-bit colour. Pillow keeps only the high ones."""
    tiles = []
    for tile in image.tile:
        mode, *rest = tile.args if isinstance(tile.args, tuple) else [tile.args]
        if found := re.fullmatch(r"(RGB[AX]?;16)([BLN])", str(mode)):
            tiles.append(tile._replace(args=(found[1] + ("L" if found[2] == "B" else "B"), *rest)))
    return tiles


def _low_bytes(stream: IO[bytes], upright: bool) -> np.ndarray:
    with Image.open(stream, formats=FORMATS) as image:
        image.tile = _swapped_tiles(image)
        return np.asarray(ImageOps.exif_transpose(image) if upright else image)[..., :3]


def _to_8_bits(values: np.ndarray) -> np.ndarray:
    """The top 8 of the bits in use. Cameras put 10, 12 or 14 bits into the low end of 16 without saying so."""
    widened = ((values >> 8 == values & 255) | (values & 255 == 0)).all()
    bits = 16 if widened else next(bits for bits in range(8, 17, 2) if int(values.max()) < 2**bits)
    return (values >> (bits - 8)).astype(np.uint8)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        # `convert` clips 16-bit grey at 255.
        values = np.asarray(image)
        clear = values == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(clear, np.uint8(255), _to_8_bits(values * ~clear)))
    elif image.mode in ("I", "F"):
        raise ValueError("signed, 32-bit and floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def check_size(image_size: Sequence[int]) -> tuple[int, int]:
    if np.ndim(image_size) != 1 or len(image_size) != 2:
        raise ValueError(f"`image_size` must be (height, width). Received: image_size={image_size!r}")
    return checks.count("image_size[0]", image_size[0]), checks.count("image_size[1]", image_size[1])


def resize_image(image: np.ndarray, image_size: Sequence[int]) -> np.ndarray:
    """Stretch one image with Pillow's antialiased bilinear filter, as the loaders do.

    Args:
        image: RGB uint8 of shape `(height, width, 3)`.
        image_size: The new `(height, width)`.

    Returns:
        RGB uint8 of that size.

    >>> resize_image(images[0], (20, 40)).shape
    (20, 40, 3)
    """
    height, width = check_size(image_size)
    image = np.asarray(image)
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[-1] != 3 or not image.size:
        raise ValueError(
            f"`image` must be uint8 of shape (height, width, 3). Received: dtype={image.dtype}, shape={image.shape}"
        )
    return letterbox.resize(image, (height, width))


def crop_image(image: np.ndarray, box: Box) -> np.ndarray:
    """The part of the box that lies in the image, to the nearest pixel. It may be empty."""
    left, top, right, bottom = (max(0, round(edge)) for edge in box)
    return image[top:bottom, left:right]


def load_images(paths: Iterable[AnyPath], image_size: Sequence[int]) -> np.ndarray:
    """Read and resize files.

    Args:
        paths: Image files.
        image_size: `(height, width)`.

    Returns:
        One uint8 array of shape `(len(paths), height, width, 3)`.

    >>> load_images(["photos/boat/0.png", "photos/bus/1.png"], (64, 64)).shape
    (2, 64, 64, 3)
    """
    listed = as_list(paths)
    images = np.empty((len(listed), *check_size(image_size), 3), np.uint8)
    for index, path in enumerate(listed):
        images[index] = resize_image(read_image(path), image_size)
    return images


def as_list(paths: AnyPath | Iterable[AnyPath]) -> list[AnyPath]:
    return [paths] if isinstance(paths, str | PathLike) else list(paths)
