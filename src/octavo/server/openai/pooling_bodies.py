"""The bodies of the routes that embed, score and rerank, and the replies to them."""

from __future__ import annotations

import base64
import struct
import time
from abc import abstractmethod
from collections.abc import Sequence
from itertools import islice
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt, model_validator

from octavo.engine.pooling import PoolingJob, PoolingJobs, Texts
from octavo.engine.pooling_requests import PoolingOptions
from octavo.errors import InvalidRequestError
from octavo.outputs import EmbeddingRequestOutput, PoolingRequestOutput, ScoringRequestOutput
from octavo.pooling_params import PoolingParams
from octavo.server.http.fields import Body, Label

# vLLM's fields on these routes that would change the result.
_UNSUPPORTED = ("messages", "instruction", "chat_template_kwargs", "additional_data", "softmax")


class PoolingBody(Body):
    task: ClassVar[str]
    id_prefix: ClassVar[str]

    model: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True
    use_activation: bool | None = Field(None, validation_alias=AliasChoices("use_activation", "activation"))
    priority: int = 0
    cache_salt: Label | None = None
    request_id: Label | None = None
    # Names the end user to OpenAI, and has no effect on a result there either.
    user: str | None = None

    @abstractmethod
    def count_inputs(self) -> tuple[int, str]:
        """Returns the number of inputs, and the name of the field that holds them."""

    @abstractmethod
    def to_job(self, jobs: PoolingJobs, options: PoolingOptions) -> PoolingJob[Any]: ...

    @abstractmethod
    def reply(self, results: list[Any]) -> dict[str, Any]:
        """All but the id and the model's name."""

    def check_other_fields(self) -> None:
        for name in _UNSUPPORTED:
            if (self.model_extra or {}).get(name):
                raise InvalidRequestError(f"Octavo does not support `{name}` on this route. Leave it out.", name)
        super().check_other_fields()

    def _params(self, **more: Any) -> PoolingParams:
        return PoolingParams(
            truncate_prompt_tokens=self.truncate_prompt_tokens, use_activation=self.use_activation, **more
        )

    def options(self) -> PoolingOptions:
        return PoolingOptions(self.add_special_tokens, self.truncation_side, None, self.priority, self.cache_salt)


class EmbeddingBody(PoolingBody):
    task = "embed"
    id_prefix = "embd"

    input: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    # Jina's clients send the second name.
    normalize: bool | None = Field(None, validation_alias=AliasChoices("normalize", "normalized"))
    embed_dtype: Literal["float32", "float16"] = Field("float32", description="For base64.")
    endianness: Literal["native", "little", "big"] = Field("little", description="For base64.")

    def count_inputs(self) -> tuple[int, str]:
        return len(self._prompts()), "input"

    def to_job(self, jobs: PoolingJobs, options: PoolingOptions) -> PoolingJob[EmbeddingRequestOutput]:
        prompts = self._prompts()
        params = self._params(dimensions=self.dimensions, normalize=self.normalize)
        return jobs.embed(prompts, [params] * len(prompts), options, "input")

    def reply(self, results: list[EmbeddingRequestOutput]) -> dict[str, Any]:
        return _listing("embedding", [self._encode(result.outputs.embedding) for result in results], results)

    def _prompts(self) -> list[Any]:
        given: Any = self.input
        return _some([given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given, "input")

    def _encode(self, vector: list[float]) -> list[float] | str:
        if self.encoding_format == "float":
            return vector
        order = {"native": "=", "little": "<", "big": ">"}[self.endianness]
        kind = "f" if self.embed_dtype == "float32" else "e"
        return base64.b64encode(struct.pack(f"{order}{len(vector)}{kind}", *vector)).decode()


class _PairsBody(PoolingBody):
    task = "score"

    max_tokens_per_query: int = Field(0, ge=0, description="0 for no limit.")
    max_tokens_per_doc: int = Field(0, ge=0, description="0 for no limit.")

    def _score(
        self,
        jobs: PoolingJobs,
        options: PoolingOptions,
        queries: str | list[str],
        documents: str | list[str],
        fields: tuple[str, str],
    ) -> PoolingJob[ScoringRequestOutput]:
        limits = (self.max_tokens_per_query, self.max_tokens_per_doc)
        first, second = (
            Texts([texts] if isinstance(texts, str) else _some(texts, field), field, limit or None)
            for texts, field, limit in zip((queries, documents), fields, limits, strict=True)
        )
        return jobs.score(first, second, self._params(), options)


class ScoreBody(_PairsBody):
    """It takes one of `text_1`, `data_1` and `queries`, and one of `text_2`, `data_2`, `documents` and `items`."""

    id_prefix = "score"

    text_1: str | list[str] | None = None
    data_1: str | list[str] | None = None
    queries: str | list[str] | None = None
    text_2: str | list[str] | None = None
    data_2: str | list[str] | None = None
    documents: str | list[str] | None = None
    items: str | list[str] | None = None

    def count_inputs(self) -> tuple[int, str]:
        return max((_count(getattr(self, field)), field) for field in self._fields())

    def to_job(self, jobs: PoolingJobs, options: PoolingOptions) -> PoolingJob[ScoringRequestOutput]:
        first, second = self._fields()
        return self._score(jobs, options, getattr(self, first), getattr(self, second), (first, second))

    def reply(self, results: list[ScoringRequestOutput]) -> dict[str, Any]:
        return _listing("score", [result.outputs.score for result in results], results)

    def _fields(self) -> tuple[str, str]:
        return self._one_of("text_1", "data_1", "queries"), self._one_of("text_2", "data_2", "documents", "items")

    def _one_of(self, *names: str) -> str:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidRequestError(f"The body needs exactly one of `{'`, `'.join(names)}`.", names[0])
        return given[0]


class Document(BaseModel):
    # Any other key would not be scored.
    model_config = ConfigDict(extra="forbid")

    text: str

    @model_validator(mode="before")
    @classmethod
    def _keep_one_other_key(cls, data: Any) -> Any:
        """Pydantic would report each unknown key as a separate error, and one is enough."""
        if not isinstance(data, dict) or len(data) <= 2:
            return data
        return {key: data[key] for key in ("text", *islice(data, 2)) if key in data}


class RerankBody(_PairsBody):
    id_prefix = "rerank"

    query: str
    documents: str | list[str | Document]
    top_n: int = Field(0, ge=0, description="0 for all.")
    return_documents: bool = True

    def count_inputs(self) -> tuple[int, str]:
        return _count(self.documents), "documents"

    def to_job(self, jobs: PoolingJobs, options: PoolingOptions) -> PoolingJob[ScoringRequestOutput]:
        return self._score(jobs, options, self.query, self._texts(), ("query", "documents"))

    def reply(self, results: list[ScoringRequestOutput]) -> dict[str, Any]:
        texts = self._texts()
        best = sorted(range(len(results)), key=lambda index: -results[index].outputs.score)[: self.top_n or None]
        rows: list[dict[str, Any]] = [{"index": at, "relevance_score": results[at].outputs.score} for at in best]
        if self.return_documents:
            for row in rows:
                row["document"] = {"text": texts[row["index"]]}
        return {"usage": _usage(results), "results": rows}

    def _texts(self) -> list[str]:
        documents = [self.documents] if isinstance(self.documents, str) else self.documents
        return [document if isinstance(document, str) else document.text for document in documents]


def _count(texts: str | list[Any]) -> int:
    return 1 if isinstance(texts, str) else len(texts)


def _some(items: list[Any], field: str) -> list[Any]:
    if not items:
        raise InvalidRequestError(f"`{field}` is empty. It needs at least one text.", field)
    return items


def _usage(results: Sequence[PoolingRequestOutput[Any]]) -> dict[str, int]:
    count = sum(len(result.prompt_token_ids) for result in results)
    return {"prompt_tokens": count, "total_tokens": count}


def _listing(kind: str, values: Sequence[object], results: Sequence[PoolingRequestOutput[Any]]) -> dict[str, Any]:
    return {
        "object": "list",
        "created": int(time.time()),
        "data": [{"index": index, "object": kind, kind: value} for index, value in enumerate(values)],
        "usage": {**_usage(results), "completion_tokens": 0},
    }
