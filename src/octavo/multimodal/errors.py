"""The failure of one image."""


class ImageError(Exception):
    """Its message continues a sentence that starts with "Image 2 ". It gives the cause and the remedy."""


def too_many_bytes(limit: int) -> ImageError:
    return ImageError(f"is larger than {limit:,} bytes. Send a smaller file, or raise --max-image-bytes.")
