"""The failure of one image."""


class ImageError(Exception):
    """Its message goes on from "Image 2 ", and gives the cause and the remedy."""


def too_many_bytes(limit: int) -> ImageError:
    return ImageError(f"is larger than {limit:,} bytes. Send a smaller file, or raise --max-image-bytes.")
