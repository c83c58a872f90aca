"""From a file's bytes, a PIL image or an array to upright RGB pixels."""

from __future__ import annotations

import io
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from octavo.multimodal.errors import ImageError

# Pillow's other decoders are less hardened, and one runs Ghostscript. JPEG includes the MPO of phones.
_FORMATS = ("PNG", "JPEG", "WEBP")
_CHANNEL_COUNTS = (1, 3, 4)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(value: object, max_pixels: int) -> Image.Image:
    """Of a file, this reads only the header."""
    if isinstance(value, bytes):
        image = _open_file(value)
    elif isinstance(value, Image.Image):
        image = value
    elif hasattr(value, "__array__"):
        image = _from_array(value)
    else:
        raise ImageError(f"must be a PIL image, an array, a tensor or a URL, not {type(value).__name__}.")
    if not image.width or not image.height:
        raise ImageError("has no pixels.")
    if image.width * image.height > max_pixels:
        raise ImageError(
            f"has {image.width} x {image.height} pixels, and the limit is {max_pixels:,}. "
            "Scale it down, or raise --max-image-pixels."
        )
    return image


def upright_rgb(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it on a white page. `image` is not changed."""
    try:
        image.load()
        turn = None
        # Viewers show a picture whose EXIF block is damaged, too.
        with suppress(Exception):
            turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        if image.mode.startswith("I"):
            image = _eight_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image if image.mode == "RGB" else image.convert("RGB")
        return image if turn is None else image.transpose(turn)
    except Exception as error:  # Decoders raise many kinds.
        raise _damaged(error) from None


def _open_file(content: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ImageError("is not a PNG, JPEG or WebP file. Convert it to one of these.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError("has more pixels than can be decoded safely. Scale it down.") from None
    except Exception as error:
        raise _damaged(error) from None


def _damaged(error: Exception) -> ImageError:
    return ImageError(f"is damaged or cut short: {error!s:.200}. Save it again.")


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit grey, which makes nearly all of it white."""
    values = np.asarray(image)
    is_wide = image.mode != "I" or values.max() > 255
    grey = (values.clip(0, 65535) >> 8 * int(is_wide)).astype(np.uint8)
    if isinstance(transparent := image.info.get("transparency"), int):
        grey[values == transparent] = 255
    return Image.fromarray(grey)


def _from_array(value: Any) -> Image.Image:
    is_tensor = hasattr(value, "detach")
    if is_tensor:
        value = (value.float() if value.is_floating_point() else value).detach().cpu()
    array = np.asarray(value.numpy() if is_tensor else value)
    shape = array.shape
    if array.ndim == 3 and shape[0] in _CHANNEL_COUNTS and (is_tensor or shape[2] not in _CHANNEL_COUNTS):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNEL_COUNTS)):
        raise ImageError(
            f"has the shape {shape}. It needs a height and a width, and 1, 3 or 4 channels before or after them."
        )
    if array.dtype.kind not in "buif" or not 0 <= array.min() <= array.max() <= 255:
        raise ImageError("must hold values from 0 to 255, or floats from 0 to 1. Do not normalise it.")
    if array.dtype.kind in "bf":
        array = np.rint(array.astype(np.float32) * (255 if array.max() <= 1 else 1))
    return Image.fromarray(np.ascontiguousarray(array, np.uint8))
