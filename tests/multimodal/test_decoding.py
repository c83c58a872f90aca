import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from octavo.multimodal.decoding import open_image, upright_rgb
from octavo.multimodal.errors import ImageError
from tests.support.images import encoded, noise

WHITE = (255, 255, 255)


def decode(content):
    return upright_rgb(open_image(content, 10**6))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "MPO"])
def test_exif_orientation(kind):
    options = {"save_all": True, "append_images": [noise(8, 8)]} if kind == "MPO" else {}
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        content = encoded(noise(24, 16), kind, exif=exif, **options)
        image = decode(content)
        assert image.size == ((16, 24) if orientation > 4 else (24, 16))
        assert np.array_equal(image, ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "wanted"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, WHITE),
        ("RGBA", (255, 0, 0, 128), "WEBP", {"lossless": True}, (255, 127, 127)),
        ("LA", (0, 0), "PNG", {}, WHITE),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, WHITE),
        ("P", (10, 20, 30), "PNG", {}, (10, 20, 30)),
        ("P", (10, 20, 30), "PNG", {"transparency": 0}, WHITE),
        ("1", 1, "PNG", {}, WHITE),
        ("L", 100, "JPEG", {}, (100, 100, 100)),
        ("I;16", 100 * 257, "PNG", {}, (100, 100, 100)),
        ("I;16", 300, "PNG", {"transparency": 300}, WHITE),
        ("CMYK", (255, 0, 0, 0), "JPEG", {}, (0, 255, 255)),
        ("RGB", (0, 0, 0), "JPEG", {"exif": b"Exif\0\0damaged"}, (0, 0, 0)),
    ],
)
def test_colours(mode, colour, kind, options, wanted):
    image = decode(encoded(Image.new(mode, (8, 8), colour), kind, **options))
    assert (image.mode, image.getpixel((3, 3))) == ("RGB", wanted)


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "BMP", "EPS"])
def test_other_decoders_are_not_used(kind):
    with pytest.raises(ImageError, match="not a PNG, JPEG or WebP"):
        decode(encoded(noise(8, 8), kind))


def test_the_pixel_limit_needs_only_the_header():
    with pytest.raises(ImageError, match="2000 x 2000"):
        decode(encoded(Image.new("1", (2000, 2000)))[:60])


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(["PNG", "JPEG", "WEBP"]), st.integers(0, 700), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused(kind, position, damage):
    content = encoded(noise(16, 16), kind)
    try:
        image = decode(content[:position] + damage + content[position + 4 :])
    except ImageError:
        return
    assert image.mode == "RGB"
