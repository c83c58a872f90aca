"""The bodies of the routes that embed, score and rerank, and the replies to them."""

from __future__ import annotations

import base64
import struct
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt

from octavo.errors import InvalidRequestError
from octavo.outputs import EmbeddingRequestOutput, PoolingRequestOutput, ScoringRequestOutput
from octavo.pooling_params import PoolingParams
from octavo.runtime.pooling import PoolingJob, PoolingJobs, Texts
from octavo.runtime.pooling_requests import PoolingOptions
from octavo.server.fields import Body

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
    cache_salt: str | None = None
    request_id: str | None = None
    # Names the end user to OpenAI, and has no effect on a result there either.
    user: str | None = None

    @abstractmethod
    def to_job(self, jobs: PoolingJobs) -> PoolingJob[Any]: ...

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

    def _options(self) -> PoolingOptions:
        return PoolingOptions(self.add_special_tokens, self.truncation_side, None, self.priority, self.cache_salt)


class EmbeddingBody(PoolingBody):
    task = "embed"
    id_prefix = "embd"

    input: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    embed_dtype: Literal["float32", "float16"] = Field("float32", description="For base64.")
    endianness: Literal["native", "little", "big"] = Field("little", description="For base64.")

    def to_job(self, jobs: PoolingJobs) -> PoolingJob[EmbeddingRequestOutput]:
        given: Any = self.input
        prompts = _some([given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given, "input")
        params = self._params(dimensions=self.dimensions, normalize=self.normalize)
        return jobs.embed(prompts, [params] * len(prompts), self._options(), "input")

    def reply(self, results: list[EmbeddingRequestOutput]) -> dict[str, Any]:
        return _listing("embedding", [self._encode(result.outputs.embedding) for result in results], results)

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
        self, jobs: PoolingJobs, queries: str | list[str], documents: str | list[str], fields: tuple[str, str]
    ) -> PoolingJob[ScoringRequestOutput]:
        limits = (self.max_tokens_per_query, self.max_tokens_per_doc)
        first, second = (
            Texts([texts] if isinstance(texts, str) else _some(texts, field), field, limit or None)
            for texts, field, limit in zip((queries, documents), fields, limits, strict=True)
        )
        return jobs.score(first, second, self._params(), self._options())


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

    def to_job(self, jobs: PoolingJobs) -> PoolingJob[ScoringRequestOutput]:
        first = self._one_of("text_1", "data_1", "queries")
        second = self._one_of("text_2", "data_2", "documents", "items")
        return self._score(jobs, getattr(self, first), getattr(self, second), (first, second))

    def reply(self, results: list[ScoringRequestOutput]) -> dict[str, Any]:
        return _listing("score", [result.outputs.score for result in results], results)

    def _one_of(self, *names: str) -> str:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidRequestError(f"The body needs exactly one of `{'`, `'.join(names)}`.", names[0])
        return given[0]


class Document(BaseModel):
    # Any other key would not be scored.
    model_config = ConfigDict(extra="forbid")

    text: str


class RerankBody(_PairsBody):
    id_prefix = "rerank"

    query: str
    documents: str | list[str | Document]
    top_n: int = Field(0, ge=0, description="0 for all.")
    return_documents: bool = True

    def to_job(self, jobs: PoolingJobs) -> PoolingJob[ScoringRequestOutput]:
        return self._score(jobs, self.query, self._texts(), ("query", "documents"))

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
