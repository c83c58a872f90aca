"""The failure of one image."""


class ImageError(Exception):
    """Its message goes on from "Image 2 ", and gives the cause and the remedy."""
