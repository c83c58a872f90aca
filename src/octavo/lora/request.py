"""Names an adapter, as vLLM does."""

from __future__ import annotations

from dataclasses import dataclass

__all__ = ["LoRARequest"]


@dataclass(frozen=True)
class LoRARequest:
    """Scripts can import and make one. Octavo loads no adapters, so it refuses a request that brings one."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False
    # The old name of `lora_path`.
    lora_local_path: str | None = None
