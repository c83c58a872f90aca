"""The interface through which the input processor reads a prompt's images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from octavo.common.image_input import ImageInput
from octavo.errors import InvalidRequestError
from octavo.multimodal.sources import ImageSource


@dataclass(frozen=True)
class PromptBudget:
    """The tokens that a prompt may take."""

    context: int
    # The argument that holds the prompt.
    field: str
    # Truncation leaves this many.
    keep: int | None = None
    cuts_left: bool = False

    @property
    def size(self) -> int:
        return self.context if self.keep is None else min(self.context, self.keep)

    def cut(self, token_ids: list[int]) -> list[int]:
        if self.keep is None:
            return token_ids
        return token_ids[-self.keep :] if self.cuts_left else token_ids[: self.keep]


class PromptImages(Protocol):
    """Safe to use from any thread. Its methods may wait for the network, and raise `InvalidRequestError`.

    `changes` is a request's `mm_processor_kwargs`.
    """

    @property
    def placeholder(self) -> str: ...

    def screen(self, sources: Sequence[ImageSource], changes: Mapping[str, object], context: int) -> list[ImageSource]:
        """The same images, with a `fault` on each that a tool returned and that the model cannot be shown."""

    def expand(
        self, token_ids: list[int], sources: Sequence[ImageSource], changes: Mapping[str, object], budget: PromptBudget
    ) -> tuple[list[int], tuple[ImageInput, ...]]:
        """The prompt with its images' tokens, truncated, and the images that remain in it."""

    def spell(
        self, token_ids: list[int], sources: Sequence[ImageSource], changes: Mapping[str, object], field: str
    ) -> list[int]:
        """The prompt with its images' tokens, whatever its length."""


@dataclass(frozen=True)
class TextOnly:
    reason: str = "This model reads only text."
    placeholder: str = ""

    def screen(self, sources: Sequence[ImageSource], changes: Mapping[str, object], context: int) -> list[ImageSource]:
        fault = "cannot be shown to this model, which reads only text."
        return [replace(source, fault=fault) if source.place_in_result else source for source in sources]

    def expand(
        self, token_ids: list[int], sources: Sequence[ImageSource], changes: Mapping[str, object], budget: PromptBudget
    ) -> tuple[list[int], tuple[ImageInput, ...]]:
        return budget.cut(self.spell(token_ids, sources, changes, budget.field)), ()

    def spell(
        self, token_ids: list[int], sources: Sequence[ImageSource], changes: Mapping[str, object], field: str
    ) -> list[int]:
        if sources:
            if field == "messages":
                raise InvalidRequestError(f"{self.reason} Leave the images out of `messages`.", sources[0].field)
            raise InvalidRequestError(f"{self.reason} Leave multi_modal_data out of the prompt.", field)
        if changes:
            raise InvalidRequestError(f"{self.reason} Leave mm_processor_kwargs out.", "mm_processor_kwargs")
        return token_ids
