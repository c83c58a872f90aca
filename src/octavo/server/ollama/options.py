"""Ollama's `options` and `keep_alive`."""

from __future__ import annotations

import math
import re
import reprlib
from functools import cache
from typing import Any

from octavo.common.checks import INT32_MAX
from octavo.common.logs import logger
from octavo.errors import InvalidRequestError
from octavo.server.http.fields import Body

# Ollama's name -> that of `SamplingParams`.
_SAMPLING = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "penalty_last_n",
    "num_predict": "max_tokens",
}
FIELD_NAMES = {**{own: f"options.{name}" for name, own in _SAMPLING.items()}, "context_length": "options.num_ctx"}
# Each with the value that turns it off.
_UNSUPPORTED: dict[str, object] = {
    "mirostat": 0,
    **dict.fromkeys(("typical_p", "tfs_z"), 1),
    **dict.fromkeys(("vocab_only", "logits_all"), False),
}
# They say how to load the model, or refine what is off.
_WITHOUT_EFFECT = (
    *("num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram", "f16_kv", "use_mmap", "use_mlock"),
    *("embedding_only", "draft_num_predict", "num_keep", "mirostat_tau", "mirostat_eta"),
)
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_DURATION_PART = re.compile(rf"({_NUMBER})({'|'.join(_SECONDS)})")
_LONGEST_DURATION = 64


class Options(Body):
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int = 64
    penalize_newline: bool = True
    num_predict: int | None = None
    num_ctx: int = 0

    def check_other_fields(self) -> None:
        others = self.model_extra or {}
        for name, off in _UNSUPPORTED.items():
            if others.pop(name, off) != off:
                raise _unsupported(name)
        has_penalty = self.presence_penalty or self.frequency_penalty or self.repeat_penalty not in (None, 1)
        if has_penalty and not self.penalize_newline:
            raise _unsupported("penalize_newline")
        for name in _WITHOUT_EFFECT:
            if others.pop(name, None) is not None:
                _note_once(name)
        super().check_other_fields()

    @property
    def context_length(self) -> int | None:
        return self.num_ctx if self.num_ctx > 0 else None

    def sampling(self) -> dict[str, Any]:
        """Under the names of `SamplingParams`. What is not set takes the model's own default."""
        settings = {own: value for name, own in _SAMPLING.items() if (value := getattr(self, name)) is not None}
        if self.num_predict is not None and self.num_predict <= 0:
            settings["max_tokens"] = None
        settings["penalty_last_n"] = INT32_MAX if self.repeat_last_n < 0 else self.repeat_last_n
        return settings


def read_keep_alive(value: float | str) -> float:
    """Seconds, from a number of them or from a duration as Go writes it. A negative one means for ever."""
    seconds = math.nan
    if not isinstance(value, str):
        seconds = value
    elif len(value) <= _LONGEST_DURATION:
        text = value.strip().removeprefix("+")
        sign, text = (-1, text[1:]) if text.startswith("-") else (1, text)
        if re.fullmatch(_NUMBER, text):
            seconds = sign * float(text)
        elif text and not _DURATION_PART.sub("", text):
            seconds = sign * sum(float(count) * _SECONDS[unit] for count, unit in _DURATION_PART.findall(text))
    if math.isnan(seconds):
        raise InvalidRequestError(
            f'`keep_alive` must be a number of seconds or a duration such as "10m", but is {reprlib.repr(value)}.',
            "keep_alive",
        )
    return math.inf if seconds < 0 else seconds


def _unsupported(name: str) -> InvalidRequestError:
    field = f"options.{name}"
    return InvalidRequestError(f"Octavo does not support `{field}`, which would change the answer. Drop it.", field)


@cache
def _note_once(name: str) -> None:
    logger.info("A request has Ollama's option %s, which changes no answer here. It has no effect.", name)
