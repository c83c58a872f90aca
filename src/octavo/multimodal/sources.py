"""Finds the images in conversations and prompts, and reads the bytes behind their URLs."""

from __future__ import annotations

import base64
import os
import re
import reprlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs
from octavo.errors import ConfigurationError, InvalidRequestError
from octavo.multimodal.errors import ImageError, too_many_bytes
from octavo.multimodal.hosts import AllowedHosts

_OTHER_MEDIA = ("video", "video_url", "audio", "audio_url", "input_audio", "file")
_MAX_NAME_LENGTH = 200
_PART_TYPES = ("image_url", "image_pil", "image")
_SCHEME = re.compile(r"(data|file|https?):", re.IGNORECASE)
_UNQUOTED_AT_ONCE = 2**16
_URL_SAFE_LETTERS = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True)
class ImageSource:
    # A URL, a PIL image, an array or a tensor; or what `PromptImages.screen` has prepared of it.
    value: Any
    # Its path in the request, for error messages.
    field: str
    # The prompt's. Only images with the same one share cached pixels and encodings, whose speed would give them away.
    cache_salt: str | None = None
    # For an image that a tool returned, the indices of its message and its part.
    place_in_result: tuple[int, int] | None = None
    # Why such an image is left out. It continues a sentence that starts with "It ".
    fault: str | None = None

    @property
    def is_remote(self) -> bool:
        return isinstance(self.value, str) and self.value[:4].lower() == "http"


def take_images(messages: Any, placeholder: str) -> tuple[Any, list[ImageSource]]:
    """A conversation with a mark for each image, and the images. What is malformed is left to the template's checks.

    Templates that know images look at a mark's type, and the others get its text. A tool's other attachments become a
    line of text: they stay in the history, so a refusal would end the conversation for good.
    """
    if not isinstance(messages, list | tuple):
        return messages, []
    marked, sources, follows_result = list(messages), [], False
    for index, message in enumerate(messages):
        role, content = (message.get("role"), message.get("content")) if isinstance(message, Mapping) else (None, None)
        # Agents also put a tool's attachments into a user's message right after the result.
        is_from_tool = role in ("tool", "function") or (role == "user" and follows_result)
        follows_result = role == "tool"
        if not isinstance(content, list | tuple):
            continue
        parts = list(content)
        for position, part in enumerate(content):
            kind = part.get("type") if isinstance(part, Mapping) else None
            field = f"messages[{index}].content[{position}]"
            if kind in _PART_TYPES:
                place = (index, position) if is_from_tool else None
                sources.append(ImageSource(_read_part(part, field), field, place_in_result=place))
                parts[position] = {"type": "image", "text": placeholder}
            elif kind in _OTHER_MEDIA and is_from_tool:
                text = f"[An attachment ({_name_of(part)}) is left out. This model cannot read it.]"
                parts[position] = {"type": "text", "text": text}
            elif kind in _OTHER_MEDIA:
                lacks = "no files" if kind == "file" else "no video or audio"
                raise InvalidRequestError(
                    f"`{field}` is of the type {kind}, and Octavo reads {lacks}. It reads only text and images.", field
                )
        marked[index] = {**message, "content": parts}
    return marked, sources


def leave_out_images(messages: Any, sources: Sequence[ImageSource]) -> tuple[Any, list[ImageSource]]:
    """The result of `take_images`, with a line of text in the place of each image that has a fault."""
    contents: dict[int, list[Any]] = {}
    for source in sources:
        if source.fault and source.place_in_result:
            index, position = source.place_in_result
            if index not in contents:
                contents[index] = list(messages[index]["content"])
            contents[index][position] = {"type": "text", "text": f"[An image is left out. It {source.fault}]"}
    if contents:
        messages = [{**m, "content": contents[index]} if index in contents else m for index, m in enumerate(messages)]
    return messages, [source for source in sources if not source.fault]


def _name_of(part: Mapping[str, Any]) -> str:
    name = file.get("filename") if isinstance(file := part.get("file"), Mapping) else None
    return (name if name and isinstance(name, str) else str(part["type"]))[:_MAX_NAME_LENGTH]


def _read_part(part: Mapping[str, Any], field: str) -> Any:
    value = part.get(part["type"], part.get("url"))
    if isinstance(value, Mapping):
        if value.get("detail") not in (None, "auto"):
            _warn_once_of_detail()
        value = value.get("url")
    if value is None or (part["type"] == "image_url" and not isinstance(value, str)):
        raise InvalidRequestError(
            f'`{field}` holds no image. Write it as {{"type": "image_url", "image_url": {{"url": "..."}}}}.', field
        )
    return value


@cache
def _warn_once_of_detail() -> None:
    logger.warning("An image has a `detail`, which has no effect. `mm_processor_kwargs` sets the resolution.")


def read_multi_modal_data(data: object) -> list[ImageSource]:
    if data is None:
        return []
    if not isinstance(data, Mapping):
        raise InvalidRequestError('multi_modal_data must be a dict, such as {"image": image}.', "multi_modal_data")
    for kind, value in data.items():
        if kind != "image" and value is not None and not (isinstance(value, list) and not value):
            raise InvalidRequestError(
                f'Octavo does not support {reprlib.repr(kind)} in multi_modal_data, only "image".', "multi_modal_data"
            )
    given: Any = data.get("image")
    if given is None:
        return []
    items = given if isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 4 else [given]
    return [item if isinstance(item, ImageSource) else ImageSource(item, "multi_modal_data") for item in items]


@dataclass
class FetchTime:
    """What is left of the time for all fetches of one prompt."""

    seconds: float


class UrlReader:
    """Safe to share between threads."""

    def __init__(self, arguments: EngineArgs) -> None:
        self._max_bytes = arguments.max_image_bytes
        self._max_redirects = arguments.max_image_redirects
        self._hosts = AllowedHosts(arguments.allowed_media_domains or ())
        self._folder = None
        if given := arguments.allowed_local_media_path:
            self._folder = Path(given).expanduser().resolve()
            if not self._folder.is_dir():
                raise ConfigurationError(f"allowed_local_media_path must be a folder, but {given!r} is none.")

    def read(self, url: str, time_left: FetchTime) -> bytes:
        scheme = _SCHEME.match(url)
        if scheme is None:
            raise ImageError(f"has the URL {reprlib.repr(url)}. It must start with data:, https:, http: or file:.")
        match scheme[1].lower():
            case "data":
                content = self._read_data(url)
            case "file":
                content = self._read_file(url)
            case _:
                content = self._fetch(url, time_left)
        if len(content) > self._max_bytes:
            raise too_many_bytes(self._max_bytes)
        return content

    def _fetch(self, url: str, time_left: FetchTime) -> bytes:
        # Imported here because aiohttp would slow the start of every vision model.
        from octavo.multimodal.fetching import fetch

        start = time.monotonic()
        try:
            return fetch(url, self._hosts, time_left.seconds, self._max_bytes, self._max_redirects)
        finally:
            time_left.seconds -= time.monotonic() - start

    def _read_data(self, url: str) -> bytes:
        # Base64 takes 4 characters for 3 bytes. The rest allows for line breaks and escapes.
        if len(url) > 2 * self._max_bytes + 1024:
            raise too_many_bytes(self._max_bytes)
        header, _, payload = url.partition(",")
        if not header.lower().endswith(";base64"):
            raise ImageError("has a data URL of the wrong form. Write it as data:image/png;base64,...")
        try:
            letters = _unquote(payload).translate(_URL_SAFE_LETTERS, b" \t\r\n").rstrip(b"=")
            return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
        except ValueError:
            raise ImageError("has a data URL that is not valid base64.") from None

    def _read_file(self, url: str) -> bytes:
        if self._folder is None:
            raise ImageError("is a local file. Send a data URL, or name its folder in --allowed-local-media-path.")
        # The same words whether or not the file exists, so that they tell nothing of other folders.
        outside = ImageError("is not under --allowed-local-media-path. Give its absolute path, as file:///...")
        try:
            parts = urlsplit(url)
            name = url2pathname(parts.path)
            # On Windows, even resolving the name of a share would contact its host.
            if parts.netloc not in ("", "localhost") or name.replace("\\", "/").startswith("//"):
                raise outside
            path = Path(os.path.realpath(name))
            # After a loop of links, `realpath` leaves the rest of a path as it is.
            is_resolved = not any(step.is_symlink() for step in (path, *path.parents))
        except (OSError, ValueError):
            raise outside from None
        if not is_resolved or not path.is_relative_to(self._folder):
            raise outside
        try:
            # Opening a pipe would wait for ever.
            if not path.is_file():
                raise ImageError("names no file. Check its path.")
            if path.stat().st_size > self._max_bytes:
                raise too_many_bytes(self._max_bytes)
            return path.read_bytes()
        except OSError as error:
            raise ImageError(f"cannot be read: {error.strerror}.") from None


def _unquote(text: str) -> bytes:
    """In pieces, since the library makes an object for each escape."""
    pieces, start = [], 0
    while start < len(text):
        end = start + _UNQUOTED_AT_ONCE
        if (escape := text.find("%", end - 2, end)) >= 0:
            end = escape
        pieces.append(unquote_to_bytes(text[start:end]))
        start = end
    return b"".join(pieces)
