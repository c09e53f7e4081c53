import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from keras_compnet.data import find_images, load_images, read_image, resize_image

pytestmark = pytest.mark.tensorflow

CLEAN = np.random.default_rng(0).integers(0, 256, (10, 14, 3), dtype=np.uint8)
GREY = CLEAN[..., 0]
BLOCKS = np.kron(CLEAN[:2, :3], np.ones((16, 16, 1), np.uint8))  # flat blocks survive JPEG


def read_back(tmp_path, image, name, **options):
    image.save(tmp_path / name, **options)
    pixels = read_image(tmp_path / name)
    assert pixels.dtype == np.uint8
    return pixels


def png(width, height, depth, colour_type, rows):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    "name, mode, options",
    [
        ("a.png", "RGB", {}),
        ("a.bmp", "RGB", {}),
        ("a.tiff", "RGB", {"compression": "tiff_lzw"}),
        ("a.webp", "RGB", {"lossless": True}),
        ("a.png", "RGBA", {}),
        ("a.tif", "CMYK", {}),
        ("A.PNG", "RGB", {}),
        ("really a png.jpg", "RGB", {"format": "PNG"}),
        ("no extension", "RGB", {"format": "PNG"}),
        ("vélo à Zürich 2.png", "RGB", {}),
    ],
)
def test_file_is_found_and_gives_the_clean_pixels(tmp_path, name, mode, options):
    np.testing.assert_array_equal(read_back(tmp_path, Image.fromarray(CLEAN).convert(mode), name, **options), CLEAN)
    assert find_images(tmp_path) == [tmp_path / name]


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg_gives_the_clean_pixels_within_its_rounding(tmp_path, mode):
    pixels = read_back(tmp_path, Image.fromarray(BLOCKS).convert(mode), "a.JPG", quality=100, subsampling=0)
    np.testing.assert_allclose(pixels.astype(int), BLOCKS, atol=2)


STORED = {
    1: lambda image: image,
    2: np.fliplr,
    3: lambda image: np.rot90(image, 2),
    4: np.flipud,
    5: lambda image: image.swapaxes(0, 1),
    6: np.rot90,
    7: lambda image: np.rot90(image, 2).swapaxes(0, 1),
    8: lambda image: np.rot90(image, -1),
}


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff"])
def test_exif_orientation_is_undone(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"a.jpg": {"quality": 100, "subsampling": 0}, "a.webp": {"lossless": True}}.get(name, {})
    pixels = read_back(tmp_path, Image.fromarray(STORED[orientation](BLOCKS)), name, exif=exif, **options)
    np.testing.assert_allclose(pixels.astype(int), BLOCKS, atol=2 if name == "a.jpg" else 0)


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.pgm"])
@pytest.mark.parametrize("values", [GREY, GREY.astype(np.uint16) * 257], ids=["8-bit", "16-bit"])
def test_grey_fills_three_channels(tmp_path, name, values):
    np.testing.assert_array_equal(read_back(tmp_path, Image.fromarray(values), name), np.dstack([GREY] * 3))


def test_16_bit_colour_png(tmp_path):
    rows = [row.tobytes() for row in (CLEAN.astype(np.uint16) * 257).astype(">u2")]
    (tmp_path / "a.png").write_bytes(png(14, 10, 16, 2, rows))
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), CLEAN)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_cameras_fewer_bits_in_a_16_bit_file_fill_the_range(bits, tmp_path):
    deep = CLEAN.astype(np.uint16) << (bits - 8) | (2 ** (bits - 8) - 1) // 3
    (tmp_path / "a.png").write_bytes(png(14, 10, 16, 2, [row.tobytes() for row in deep.astype(">u2")]))
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), CLEAN)
    for name in ("b.png", "b.tiff"):
        np.testing.assert_array_equal(read_back(tmp_path, Image.fromarray(deep[..., 0]), name)[..., 1], CLEAN[..., 0])


def test_a_dark_photo_that_was_widened_to_16_bits_stays_dark(tmp_path):
    dark = Image.fromarray(GREY.astype(np.uint16) // 32 * 257)
    np.testing.assert_array_equal(read_back(tmp_path, dark, "a.png")[..., 0], GREY // 32)


def palette_image():
    image = Image.fromarray(np.arange(140, dtype=np.uint8).reshape(10, 14))
    image.putpalette(CLEAN.tobytes())
    return image


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.bmp"])
def test_palette_is_looked_up(tmp_path, name):
    np.testing.assert_array_equal(read_back(tmp_path, palette_image(), name), CLEAN)


def test_transparent_pixels_are_white(tmp_path):
    alpha, expected = np.full((10, 14), 255, np.uint8), CLEAN.copy()
    alpha[0, 0], expected[0, 0] = 0, 255
    np.testing.assert_array_equal(read_back(tmp_path, Image.fromarray(np.dstack([CLEAN, alpha])), "a.png"), expected)
    np.testing.assert_array_equal(read_back(tmp_path, palette_image(), "b.png", transparency=0), expected)
    grey = read_back(tmp_path, Image.fromarray(np.dstack([GREY, alpha])), "c.png")
    np.testing.assert_array_equal(grey[..., 1], expected[..., 0])


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"%!PS-Adobe-3.0 EPSF-3.0\n", "half"])
def test_broken_file_is_named(tmp_path, content):
    path = tmp_path / "bad.jpg"
    Image.fromarray(BLOCKS).save(path)
    path.write_bytes(path.read_bytes()[:-60] if content == "half" else content)
    with pytest.raises(ValueError, match="Cannot read .*bad.jpg"):
        read_image(path)


def test_float_pixels_are_refused_not_clipped(tmp_path):
    with pytest.raises(ValueError, match="a.tiff.*floating-point"):
        read_back(tmp_path, Image.fromarray(GREY.astype(np.float32) / 255), "a.tiff")


@pytest.mark.parametrize("side", [9_000, 100_000])
def test_huge_image_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "huge.png").write_bytes(png(side, side, 8, 2, []))  # decoding would report missing pixels
    with pytest.raises(ValueError, match="huge.png.*limit of 80,000,000 pixels"):
        read_image(tmp_path / "huge.png")


def test_resize_is_pillow_bilinear_stretching(tmp_path):
    expected = np.asarray(Image.fromarray(CLEAN).resize((5, 20), Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(resize_image(CLEAN, (20, 5)), expected)
    Image.fromarray(CLEAN).save(tmp_path / "a.png")
    np.testing.assert_array_equal(load_images([tmp_path / "a.png"] * 2, (20, 5)), [expected] * 2)
    np.testing.assert_array_equal(load_images(str(tmp_path / "a.png"), (20, 5)), [expected])


@pytest.mark.parametrize("image, size", [(CLEAN / 255, (4, 4)), (GREY, (4, 4)), (CLEAN, 4), (CLEAN, (4, 0))])
def test_resize_checks_its_arguments(image, size):
    with pytest.raises(ValueError, match="Received"):
        resize_image(image, size)
