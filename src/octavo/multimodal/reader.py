"""Reads a prompt's images, and puts their tokens in the place of its placeholders."""

from __future__ import annotations

import hashlib
import json
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from PIL import Image

from octavo.common.image_input import ImageInput
from octavo.config.arguments import EngineArgs
from octavo.config.image_limits import images_per_prompt
from octavo.config.settings import ModelSource
from octavo.errors import ConfigurationError, ContextLengthError, InvalidRequestError
from octavo.multimodal.cache import ImageCache, PreparedImage
from octavo.multimodal.decoding import open_image, upright_rgb
from octavo.multimodal.errors import ImageError
from octavo.multimodal.processors.base import Settings
from octavo.multimodal.processors.loading import load_processor
from octavo.multimodal.prompts import PromptBudget
from octavo.multimodal.sources import FetchTime, ImageSource, UrlReader
from octavo.multimodal.tokens import ImageTokens
from octavo.text.tokenizer import Tokenizer

# Decoding one photograph can take hundreds of megabytes. Images with more than a quarter of
# `max_image_pixels` are decoded one at a time.
_IMAGES_AT_ONCE = 4


class _TooManyTokensError(Exception):
    def __init__(self, token_count: int) -> None:
        self.token_count = token_count


class ImageReader:
    """A vision model's `PromptImages`."""

    def __init__(self, arguments: EngineArgs, source: ModelSource, tokenizer: Tokenizer, *, is_optional: bool) -> None:
        """With `is_optional`, a prompt that has no images is read as a text model would, whatever its tokens."""
        self._arguments = arguments
        self._is_optional = is_optional
        self._max_count = images_per_prompt(arguments.limit_mm_per_prompt)
        self._urls = UrlReader(arguments)
        self._cache = ImageCache(arguments.mm_processor_cache_gb * 2**30)
        self._working = threading.Semaphore(_IMAGES_AT_ONCE)
        self._working_on_large = threading.Lock()
        self._processor = processor = load_processor(source)
        self.placeholder = processor.placeholder
        self._tokens = ImageTokens(processor, source, tokenizer)
        try:
            self._settings = self._apply(processor.settings, arguments.mm_processor_kwargs or {})
        except ValueError as error:
            raise ConfigurationError(f"mm_processor_kwargs: {error}") from None

    def screen(self, sources: Sequence[ImageSource], changes: Mapping[str, object], context: int) -> list[ImageSource]:
        """Those that pass come back prepared. If there are too many, or they fill the context, the newest are kept."""
        settings = self._request_settings(changes)
        time_left = FetchTime(self._arguments.image_fetch_timeout)
        screened, room = list(sources), context
        returned = [index for index, source in enumerate(sources) if source.place_in_result]
        allowed = self._max_count - (len(sources) - len(returned))
        for age, index in enumerate(reversed(returned)):
            source = sources[index]
            try:
                if age >= allowed:
                    raise ImageError("is one of more images than a prompt may hold.")
                entry = self._prepare(source, settings, time_left, room)
                screened[index], room = replace(source, value=entry), room - len(entry.token_ids)
            except ImageError as error:
                screened[index] = replace(source, fault=str(error))
            except _TooManyTokensError:
                screened[index] = replace(source, fault="does not fit this model's context.")
            except Exception:  # Pillow and NumPy raise many kinds on what they are given.
                screened[index] = replace(source, fault="cannot be read.")
        return screened

    def expand(
        self, token_ids: list[int], sources: Sequence[ImageSource], changes: Mapping[str, object], budget: PromptBudget
    ) -> tuple[list[int], tuple[ImageInput, ...]]:
        settings = self._request_settings(changes)
        token_ids, positions = self._find_placeholders(token_ids, sources, budget.field)
        time_left = FetchTime(self._arguments.image_fetch_timeout)
        prepared: dict[int, PreparedImage] = {}
        growth = 0
        # From the end that truncation keeps, so that the images which it drops are never read.
        for index in reversed(range(len(positions))) if budget.cuts_left else range(len(positions)):
            if budget.keep is None:
                others = len(token_ids) - 1 + growth
            else:
                others = growth + (len(token_ids) - 1 - positions[index] if budget.cuts_left else positions[index])
                if others >= budget.keep:
                    break
            with _as_request_error(index, sources[index], others, budget):
                entry = self._prepare(sources[index], settings, time_left, budget.size - others)
            prepared[positions[index]] = entry
            growth += len(entry.token_ids) - 1

        expanded: list[int] = []
        images, done = [], 0
        for position, entry in sorted(prepared.items()):
            expanded += token_ids[done:position]
            images.append(replace(entry.image, start=len(expanded) + entry.image.start))
            expanded += entry.token_ids
            done = position + 1
        expanded += token_ids[done:]
        kept = budget.cut(expanded)
        dropped = len(expanded) - len(kept) if budget.cuts_left else 0
        return kept, tuple(replace(image, start=image.start - dropped) for image in images)

    def spell(
        self, token_ids: list[int], sources: Sequence[ImageSource], changes: Mapping[str, object], field: str
    ) -> list[int]:
        settings = self._request_settings(changes)
        token_ids, positions = self._find_placeholders(token_ids, sources, field)
        time_left = FetchTime(self._arguments.image_fetch_timeout)
        expanded = list(token_ids)
        for index, position in reversed(list(enumerate(positions))):
            with _as_request_error(index, sources[index], 0, PromptBudget(0, field)):
                expanded[position : position + 1] = self._prepare(
                    sources[index], settings, time_left, math.inf
                ).token_ids
        return expanded

    def _apply(self, settings: Settings, changes: Mapping[str, object]) -> Settings:
        return self._processor.apply(settings, {key: value for key, value in changes.items() if value is not None})

    def _request_settings(self, changes: Mapping[str, object]) -> Settings:
        try:
            settings = self._apply(self._settings, changes)
        except ValueError as error:
            raise InvalidRequestError(f"mm_processor_kwargs: {error}", "mm_processor_kwargs") from None
        ceiling = self._arguments.mm_processor_kwargs
        if ceiling and self._processor.largest_size(settings) > self._processor.largest_size(self._settings):
            raise InvalidRequestError(
                f"mm_processor_kwargs asks for larger images than the engine's own allow, which are {ceiling}. "
                "Ask for less, or raise those.",
                "mm_processor_kwargs",
            )
        return settings

    def _find_placeholders(
        self, token_ids: list[int], sources: Sequence[ImageSource], field: str
    ) -> tuple[list[int], list[int]]:
        """The prompt with any margins around its placeholders, and their positions in that."""
        if self._is_optional and not sources:
            return token_ids, []
        if len(sources) > self._max_count:
            raise InvalidRequestError(
                f"At most {self._max_count} image(s) may be provided in one prompt, and this has {len(sources)}. "
                "Send fewer, or raise --limit-mm-per-prompt.",
                field,
            )
        token_ids, wanted = self._tokens.add_margins(token_ids), self._tokens.placeholder_id
        positions = [position for position, token_id in enumerate(token_ids) if token_id == wanted]
        if len(positions) == len(sources):
            return token_ids, positions
        token = self._processor.image_token
        if field != "messages":
            remedy = f"Write {self.placeholder} once for each image of multi_modal_data, and do not expand it."
        elif len(positions) > len(sources):
            remedy = f"Take {token} out of the text: the chat template writes it for each image."
        else:
            remedy = "The chat template leaves images out. Put them in a user's message, or use another template."
        raise InvalidRequestError(
            f"The prompt has {len(positions)} image placeholder(s), {token}, but {len(sources)} image(s). {remedy}",
            field,
        )

    def _prepare(
        self, source: ImageSource, settings: Settings, time_left: FetchTime, max_tokens: float
    ) -> PreparedImage:
        value = self._urls.read(source.value, time_left) if isinstance(source.value, str) else source.value
        # A file's bytes find it in the cache before it is decoded.
        file_key = _digest(["file", source.cache_salt], settings, value) if isinstance(value, bytes) else None
        entry = self._cache.get(file_key) if file_key else None
        if isinstance(value, PreparedImage):
            entry = value
        if entry is None:
            with self._working:
                image = open_image(value, self._arguments.max_image_pixels)
                pixels = max(image.width * image.height, self._scaled_pixels(image, settings, max_tokens))
                is_large = pixels * _IMAGES_AT_ONCE > self._arguments.max_image_pixels
                with self._working_on_large if is_large else nullcontext():
                    image = upright_rgb(image)
                    digest = _digest([image.size, source.cache_salt], settings, image.tobytes())
                    entry = self._cache.get(digest) or self._preprocess(image, settings, digest)
                    del image
                self._cache.put(file_key or digest, entry)
        if len(entry.token_ids) > max_tokens:
            raise _TooManyTokensError(len(entry.token_ids))
        return entry

    def _scaled_pixels(self, image: Image.Image, settings: Settings, max_tokens: float) -> float:
        try:
            count = self._processor.count_tokens(*image.size, settings)
            usual_count = self._processor.count_tokens(*image.size, self._settings)
        except ValueError as error:
            raise ImageError(f"has a shape that this model cannot read: {error}. Crop or pad it.") from None
        limit = self._arguments.max_image_pixels
        if count > usual_count and count * self._processor.token_pixels > limit:
            raise ImageError(
                f"would be scaled up to more than {limit:,} pixels. Ask for less in mm_processor_kwargs, or raise "
                "--max-image-pixels."
            )
        if count > max_tokens:
            raise _TooManyTokensError(count)
        return count * self._processor.token_pixels

    def _preprocess(self, image: Image.Image, settings: Settings, digest: bytes) -> PreparedImage:
        try:
            patches = self._processor.cut(image, settings)
        except ValueError as error:
            raise ImageError(f"cannot be preprocessed at {image.width} x {image.height} pixels: {error}.") from None
        token_ids, span = self._tokens.encode_image(patches.text)
        return PreparedImage(token_ids, ImageInput(digest, span.start, len(span), patches.values, patches.grid))


@contextmanager
def _as_request_error(index: int, source: ImageSource, other_tokens: int, budget: PromptBudget) -> Iterator[None]:
    """Turns an image's failure into the request's."""
    try:
        yield
    except ImageError as error:
        raise InvalidRequestError(f"Image {index + 1} {error}", source.field) from None
    except _TooManyTokensError as error:
        if budget.keep is not None and budget.keep <= budget.context:
            raise InvalidRequestError(
                f"Truncating the prompt to {budget.keep} tokens would cut through image {index + 1}, which has at "
                f"least {error.token_count}. Keep more tokens, or at most {other_tokens} to drop the image.",
                "truncate_prompt_tokens",
            ) from None
        raise ContextLengthError(
            f"This model's maximum context length is {budget.context} tokens, but image {index + 1} needs at least "
            f"{error.token_count} and the rest of the prompt {other_tokens}. Send fewer or smaller images, lower "
            "their resolution with mm_processor_kwargs, or raise max_model_len.",
            budget.field,
        ) from None
    except Exception as error:  # Pillow and NumPy raise many kinds on what they are given.
        raise InvalidRequestError(
            f"Image {index + 1} cannot be read: {type(error).__name__}: {error!s:.200}. Save it again.", source.field
        ) from None


def _digest(kind: object, settings: Settings, content: bytes) -> bytes:
    digest = hashlib.sha256(json.dumps([kind, settings], sort_keys=True).encode())
    digest.update(content)
    return digest.digest()
