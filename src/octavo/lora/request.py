"""Names an adapter, as vLLM does."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.compat.constructors import translates_keywords
from octavo.compat.lora_request import OldLoRAAttributes, lora_keywords

__all__ = ["LoRARequest"]


@translates_keywords(lora_keywords)
@dataclass(frozen=True)
class LoRARequest(OldLoRAAttributes):
    """Asks for the PEFT adapter at `lora_path`, which is a folder or a Hugging Face name.

    The name, the id and the base's name are labels. An adapter is known by its content, so they need not be unique.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    # Read the adapter anew. A folder's changes are noticed without this; those on the Hub are not.
    load_inplace: bool = False

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path
