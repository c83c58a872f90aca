"""Times an engine in this process, for `latency` and `throughput`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

from octavo.cli.bench.options import SamplingOptions
from octavo.config.arguments import EngineArgs, option
from octavo.config.validation import check_fields
from octavo.errors import ConfigurationError, GenerationError
from octavo.sampling_params import SamplingParams

if TYPE_CHECKING:
    from octavo.cli.bench.datasets import Sample
    from octavo.entrypoints.llm import LLM
    from octavo.text.tokenizer import Tokenizer


@dataclass(kw_only=True)
class OfflineOptions:
    n: int = option(1, "Sequences to generate for each prompt.", minimum=1)
    disable_detokenize: bool = option(False, "Make no text, so that its cost is left out.")
    disable_tqdm: bool = option(False, "Show no progress bar.")
    output_json: str | None = option(None, "Also write the results to this file.")

    def __post_init__(self) -> None:
        check_fields(self)

    def sampling_params(self, sampling: SamplingOptions) -> SamplingParams:
        values = sampling.values(ignore_eos_by_default=True)
        return SamplingParams(n=self.n, detokenize=not self.disable_detokenize, **values)


class Timing(NamedTuple):
    seconds: float
    input_tokens: int
    output_tokens: int


def engine_tokenizer(arguments: EngineArgs) -> Tokenizer:
    """Reads no weights, so that a fault in a dataset shows before they load."""
    from octavo.checkpoints.discovery import find_model
    from octavo.text.tokenizer import Tokenizer

    return Tokenizer.load(find_model(arguments).source.tokenizer, arguments.trust_remote_code)


def require_context_length(llm: LLM, tokenizer: Tokenizer, samples: Sequence[Sample]) -> None:
    """The engine would cut such an output short, and the result would be of another load."""
    limit = llm.model_config.max_model_len
    for sample in samples:
        input_len = len(tokenizer.encode(sample.prompt) if isinstance(sample.prompt, str) else sample.prompt)
        if input_len + sample.output_len > limit:
            raise ConfigurationError(
                f"A request of {input_len} tokens in and {sample.output_len} out does not fit the context of {limit}. "
                "Shorten it, or raise --max-model-len."
            )


def time_samples(llm: LLM, samples: Sequence[Sample], params: SamplingParams, show_progress: bool = False) -> Timing:
    prompts = [sample.prompt for sample in samples]
    each = [dataclasses.replace(params, max_tokens=sample.output_len) for sample in samples]
    start = perf_counter()
    outputs = llm.generate(prompts, each, use_tqdm=show_progress)
    seconds = perf_counter() - start
    completions = [completion for output in outputs for completion in output.outputs]
    for completion in completions:
        if completion.finish_reason == "error":
            raise GenerationError(f"A request failed, so there is no result: {completion.stop_reason}")
    return Timing(
        seconds,
        sum(len(output.prompt_token_ids or ()) for output in outputs),
        sum(len(completion.token_ids) for completion in completions),
    )
