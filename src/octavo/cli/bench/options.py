"""The flags that several benchmarks share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from octavo.cli.command_line import UsageError
from octavo.common.plain_data import parse_json_or_text
from octavo.config.arguments import option
from octavo.config.validation import check_fields

_FLAGS_OF_DATASET = {
    "random": ("input_len", "random_input_len", "random_output_len", "random_range_ratio", "random_prefix_len"),
    "sharegpt": ("dataset_path", "sharegpt_output_len"),
    "custom": ("dataset_path", "custom_output_len", "skip_chat_template"),
}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def given(options: object, names: Iterable[str]) -> list[str]:
    """The flags of those fields that are not None."""
    return [flag(name) for name in names if getattr(options, name) is not None]


@dataclass(kw_only=True)
class DatasetOptions:
    dataset_name: Literal["random", "sharegpt", "custom"] | None = option(
        None, "Where prompts come from. Default: random, or sharegpt with --dataset-path."
    )
    dataset_path: str | None = option(None, "ShareGPT's JSON file, or for custom a file of JSON lines with `prompt`.")
    num_prompts: int = option(1000, "The requests to time.", minimum=1)
    num_warmups: int = option(0, "Untimed requests that run first, with other prompts of the same kind.", minimum=0)
    input_len: int | None = option(None, "The same as --random-input-len.", minimum=1)
    output_len: int | None = option(None, "Tokens to generate for each request, with any dataset.", minimum=1)
    random_input_len: int | None = option(None, "Tokens in a prompt, after the prefix. Default: 1024.", minimum=1)
    random_output_len: int | None = option(None, "Tokens to generate. Default: 128.", minimum=1)
    random_range_ratio: str | None = option(
        None, 'Lengths vary evenly by this fraction both ways: 0.5, or {"input": 0.5, "output": 0.25}. Default: 0.'
    )
    random_prefix_len: int | None = option(
        None, "Tokens in front of each prompt, the same for all. Default: 0.", minimum=0, aliases=("--prefix-len",)
    )
    sharegpt_output_len: int | None = option(None, "Tokens to generate. Default: as in the recorded reply.", minimum=1)
    custom_output_len: int | None = option(
        None, "Tokens to generate. Default: the line's `output_tokens`, or 256.", minimum=1
    )
    skip_chat_template: bool | None = option(None, "Complete custom prompts as they are, with no chat template.")

    def __post_init__(self) -> None:
        check_fields(self)
        own = _FLAGS_OF_DATASET[self.kind]
        for name in given(self, (name for names in _FLAGS_OF_DATASET.values() for name in names if name not in own)):
            raise UsageError(f"{name} is not for the {self.kind} dataset. Drop it, or change --dataset-name.")
        if self.kind != "random" and not self.dataset_path:
            raise UsageError(f"The {self.kind} dataset needs a file. Give --dataset-path.")
        for pair in (("input_len", "random_input_len"), ("output_len", f"{self.kind}_output_len")):
            if len({getattr(self, name) for name in pair} - {None}) > 1:
                raise UsageError(f"{' and '.join(map(flag, pair))} set the same thing, and disagree. Give one.")
        self.range_ratios()

    @property
    def kind(self) -> str:
        return self.dataset_name or ("sharegpt" if self.dataset_path else "random")

    @property
    def chosen_output_len(self) -> int | None:
        return self.output_len or self.random_output_len or self.sharegpt_output_len or self.custom_output_len

    def range_ratios(self) -> tuple[float, float]:
        """Of the input and of the output."""
        value = parse_json_or_text(self.random_range_ratio or "0")
        is_pair = isinstance(value, dict) and value.keys() == {"input", "output"}
        try:
            ratios = (float(value["input"]), float(value["output"])) if is_pair else (float(value), float(value))
        except (TypeError, ValueError):
            ratios = (math.nan, math.nan)
        if not all(0 <= ratio < 1 for ratio in ratios):
            raise UsageError(
                f"--random-range-ratio is {self.random_range_ratio!r}. Give a number from 0 (fixed lengths) to "
                'below 1, or two of them as {"input": 0.5, "output": 0.25}.'
            )
        return ratios


@dataclass(kw_only=True)
class SamplingOptions:
    temperature: float | None = option(None, "0 is greedy.")
    top_p: float | None = option(None, "Sample among the likeliest tokens that hold this much probability.")
    top_k: int | None = option(None, "Sample among this many tokens.")
    min_p: float | None = option(None, "Drop tokens below this fraction of the likeliest one's probability.")
    frequency_penalty: float | None = option(None, "As in a request.")
    presence_penalty: float | None = option(None, "As in a request.")
    repetition_penalty: float | None = option(None, "As in a request.")
    ignore_eos: bool | None = option(
        None, "Generate the full length. Default: on, but for a server with prompts from a file."
    )

    def values(self, ignore_eos_by_default: bool) -> dict[str, Any]:
        """Those that are set. A strict server refuses `ignore_eos`, even when it is false."""
        values = {name: value for name, value in dataclasses.asdict(self).items() if value is not None}
        if values.pop("ignore_eos", ignore_eos_by_default):
            values["ignore_eos"] = True
        return values
