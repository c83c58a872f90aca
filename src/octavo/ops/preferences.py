"""Reads vLLM's names for attention back ends, and its variables, as preferences among Octavo's kernels."""

from __future__ import annotations

import reprlib
from dataclasses import dataclass
from typing import Literal, NamedTuple

from octavo.common.suggestions import did_you_mean
from octavo.config.arguments import EngineArgs
from octavo.ops.hardware import ATTENTION_VARIABLE, SAMPLER_VARIABLE, Environment
from octavo.ops.notes import Note

GpuKernel = Literal["flashinfer", "triton", "torch"]

# A value is one of these, or goes on after an underscore, as FLASHINFER_VLLM_V1 and TRITON_MLA do.
_FAMILIES: dict[str, GpuKernel | None] = {
    "flashinfer": "flashinfer",
    "triton_attn": "triton",
    "triton": "triton",
    "torch_sdpa": "torch",
    "torch": "torch",
    # Octavo has none of these, and its default stands in.
    **dict.fromkeys(
        """b12x blocksparse_flash_attn cpu cpu_attn custom cutlass differential_flash_attn dual_chunk_flash_attn
        flash_attn flashmla flex_attention hpc hpu ipex neuron no_attention openvino pallas rocm tree_attn turboquant
        ultraquant xformers xpu zentorch""".split()  # noqa: SIM905
    ),
}


class Preference(NamedTuple):
    # As the user wrote it, such as VLLM_ATTENTION_BACKEND=FLASHINFER.
    setting: str
    # None for a back end of vLLM's that has no counterpart.
    kernel: GpuKernel | None


@dataclass(frozen=True)
class Preferences:
    attention: Preference | None
    tower: Preference | None
    wants_flashinfer_sampler: bool

    @property
    def settings(self) -> list[str]:
        settings = [preference.setting for preference in (self.attention, self.tower) if preference]
        return list(dict.fromkeys(settings)) + [SAMPLER_VARIABLE] * self.wants_flashinfer_sampler


def read_preferences(arguments: EngineArgs, environment: Environment, notes: list[Note]) -> Preferences:
    if arguments.attention_backend is not None:
        attention = _read("attention_backend", arguments.attention_backend, notes)
    else:
        attention = _read(ATTENTION_VARIABLE, environment.asked_attention, notes)
    tower = attention
    if arguments.mm_encoder_attn_backend is not None:
        tower = _read("mm_encoder_attn_backend", arguments.mm_encoder_attn_backend, notes)
    sampler = (environment.asked_flashinfer_sampler or "0").lower()
    if sampler not in ("0", "1", "false", "true"):
        notes.append(Note(True, f"{SAMPLER_VARIABLE} has no effect: it must be 0 or 1, but is {reprlib.repr(sampler)}"))
    return Preferences(attention, tower, sampler in ("1", "true"))


def _read(setting: str, value: str | None, notes: list[Note]) -> Preference | None:
    name = (value or "").strip().lower().replace("-", "_")
    if name in ("", "auto"):
        return None
    for family, kernel in _FAMILIES.items():
        if name.isidentifier() and f"{name}_".startswith(f"{family}_"):
            return Preference(f"{setting}={name.upper()}", kernel)
    # vLLM's list keeps growing, and a preference changes only the speed, so this is no error.
    advice = did_you_mean(name, _FAMILIES) or " Octavo's are FLASHINFER, TRITON_ATTN and TORCH_SDPA."
    notes.append(Note(True, f"{setting} has no effect: {reprlib.repr(value)} is no known back end.{advice}"))
    return None
