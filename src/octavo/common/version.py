"""The installed version."""

from importlib.metadata import version

__version__ = version("octavo")
__version_tuple__ = tuple(int(part) for part in __version__.split(".")[:3])
