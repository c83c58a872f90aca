"""The calls of `LLM` that embed and score."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from numbers import Integral
from typing import Any, TypeVar

from octavo.common import checks
from octavo.engine.call_options import read_call_options, refuse_unsupported
from octavo.engine.engine_thread import EngineThread
from octavo.engine.input_processor import InputProcessor
from octavo.engine.pooling import PoolingJob, PoolingJobs, Texts
from octavo.engine.pooling_requests import PoolingOptions
from octavo.entrypoints.llm_arguments import as_batch, one_for_each, progress_bar
from octavo.errors import InvalidRequestError
from octavo.inputs import PromptType
from octavo.outputs import (
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from octavo.pooling_params import PoolingParams
from octavo.sampling_params import SamplingParams

_Result = TypeVar("_Result")
_PROMPT_FORMS = 'a string, a list of token ids, {"prompt": ...} or {"prompt_token_ids": ...}'


class PoolingCalls:
    _input_processor: InputProcessor
    _thread: EngineThread

    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """The embedding of each prompt, in order. Raises `GenerationError` if one fails while it runs.

        Args:
            prompts: Strings, lists of token ids, `TextPrompt`s or `TokensPrompt`s.
            truncate_prompt_tokens: Cut longer prompts to this many tokens; -1 for the model's limit.
            pooling_params: One for all prompts, or one for each.
            tokenization_kwargs: As for `generate`, but the right side is cut by default.
        """
        refuse_unsupported(lora_request=lora_request)
        batch = _read_prompts(prompts, "prompts")
        given = (
            list(map(_read_params, pooling_params))
            if isinstance(pooling_params, list | tuple)
            else _read_params(pooling_params)
        )
        params = one_for_each(given, len(batch), "pooling_params")
        options = _read_options(truncate_prompt_tokens, tokenization_kwargs)
        return self._run_job(self._pooling.embed(batch, params, options, "prompts"), "Embedding", use_tqdm)

    def encode(
        self,
        prompts: PromptType | Sequence[PromptType],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        pooling_task: str | None = None,
        **arguments: Any,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Like `embed`, whose arguments it takes, with each vector as a tensor in `outputs.data`."""
        import torch

        if pooling_task not in (None, "embed"):
            raise checks.refusal("pooling_task", '"embed"', pooling_task)
        return [
            PoolingRequestOutput(
                result.request_id,
                PoolingOutput(torch.tensor(result.outputs.embedding, dtype=torch.float32, device="cpu")),
                result.prompt_token_ids,
                result.num_cached_tokens,
            )
            for result in self.embed(prompts, pooling_params=pooling_params, **arguments)
        ]

    def score(
        self,
        data_1: PromptType | Sequence[PromptType],
        data_2: PromptType | Sequence[PromptType],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | None = None,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """How well each text of `data_2` fits the one text of `data_1`, or the one at its own index there.

        A cross-encoder reads each pair, and an embedding model compares two vectors. The rest is as for `embed`.
        """
        refuse_unsupported(lora_request=lora_request)
        options = _read_options(truncate_prompt_tokens, tokenization_kwargs)
        queries, documents = _read_texts(data_1, "data_1"), _read_texts(data_2, "data_2")
        job = self._pooling.score(queries, documents, _read_params(pooling_params), options)
        return self._run_job(job, "Scoring", use_tqdm)

    @cached_property
    def _pooling(self) -> PoolingJobs:
        return PoolingJobs(self._input_processor)

    def _run_job(self, job: PoolingJob[_Result], title: str, use_tqdm: bool | Callable[..., Any]) -> list[_Result]:
        bar = progress_bar(use_tqdm, len(job.requests), title)

        def counted(outputs: Iterable[RequestOutput]) -> Iterator[RequestOutput]:
            for output in outputs:
                bar.update()
                yield output

        with closing(bar), closing(self._thread.stream(job.requests)) as outputs:
            return job.results(counted(outputs))


def _read_params(params: object) -> PoolingParams:
    if params is not None and not isinstance(params, PoolingParams):
        raise checks.refusal("pooling_params", "a PoolingParams", params)
    return PoolingParams() if params is None else params.clone()


def _read_options(length: int | None, tokenization_kwargs: Mapping[str, Any] | None) -> PoolingOptions:
    given = SamplingParams(truncate_prompt_tokens=length)
    params, options = read_call_options(given, tokenization_kwargs=tokenization_kwargs)
    side = options.truncation_side if (tokenization_kwargs or {}).get("truncation_side") else "right"
    return PoolingOptions(options.add_special_tokens, side, params.truncate_prompt_tokens)


def _read_texts(value: object, field: str) -> Texts:
    prompts = _read_prompts(value, field)
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if len(texts) != len(prompts):
        raise InvalidRequestError(f"`{field}` must hold texts, not token ids.", field)
    return Texts(texts, field)


def _read_prompts(value: Any, field: str) -> list[str | list[int]]:
    return [item if isinstance(item, str) else _read_prompt(item, field) for item in as_batch(value, Integral)]


def _read_prompt(prompt: Any, field: str) -> str | list[int]:
    if isinstance(prompt, Mapping):
        given = {key: value for key, value in prompt.items() if value is not None}
        if given.keys() == {"prompt"} and isinstance(given["prompt"], str):
            return given["prompt"]
        if given.keys() - {"prompt"} == {"prompt_token_ids"}:
            prompt = given["prompt_token_ids"]
    if prompt is None:
        raise checks.refusal(field, _PROMPT_FORMS, prompt)
    token_ids = checks.items(field, prompt.tolist() if hasattr(prompt, "tolist") else prompt, _PROMPT_FORMS)
    if any(kind is bool or not issubclass(kind, Integral) for kind in set(map(type, token_ids))):
        raise checks.refusal(field, _PROMPT_FORMS, prompt)
    return list(map(int, token_ids))
