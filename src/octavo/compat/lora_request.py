"""`lora_local_path`, the old name of `lora_path`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any


def lora_keywords(keywords: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    if (path := keywords.pop("lora_local_path", None)) and not keywords.get("lora_path"):
        keywords["lora_path"] = path
    return keywords


class OldLoRAAttributes:
    lora_path: str

    @property
    def lora_local_path(self) -> str:
        return self.lora_path
