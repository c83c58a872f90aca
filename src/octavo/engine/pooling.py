"""Embedding and scoring: the requests that a call needs, and its results from their outputs."""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from octavo.config.pooling import Similarity, read_pooler_config
from octavo.engine.input_processor import InputProcessor, Request
from octavo.engine.output_processor import PooledOutput
from octavo.engine.pooling_requests import PoolingInput, PoolingOptions, PoolingRequests
from octavo.engine.tasks import require_task
from octavo.errors import GenerationError, InvalidRequestError
from octavo.outputs import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from octavo.pooling_params import PoolingParams

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class PoolingJob(Generic[_Result]):
    requests: list[Request]
    # From the requests' outputs, in the order of the requests.
    _assemble: Callable[[list[PooledOutput]], list[_Result]]

    def results(self, outputs: Iterable[RequestOutput]) -> list[_Result]:
        """`outputs` may be in any order. Raises `GenerationError` at the first that has failed."""
        by_id = {}
        for output in outputs:
            if not isinstance(output, PooledOutput):
                raise GenerationError(str(output.outputs[0].stop_reason or "The request ended with no result."))
            by_id[output.request_id] = output
        return self._assemble([by_id[request.request_id] for request in self.requests])


@dataclass(frozen=True)
class Texts:
    """One side of the pairs to score."""

    texts: Sequence[str]
    # The caller's name for them.
    field: str
    max_tokens: int | None = None


class PoolingJobs:
    """Safe to use from any thread. All that can be refused is refused before a job is returned."""

    def __init__(self, input_processor: InputProcessor) -> None:
        self._config = input_processor.config
        self._requests = PoolingRequests(input_processor)

    def embed(
        self, prompts: Sequence[str | list[int]], params: Sequence[PoolingParams], options: PoolingOptions, field: str
    ) -> PoolingJob[EmbeddingRequestOutput]:
        require_task(self._config, "embed")
        for own in {id(own): own for own in params}.values():
            self._check_last_step(own)
            self._check_dimensions(own.dimensions)
        inputs = [PoolingInput(*pair, field, at) for at, pair in enumerate(zip(prompts, params, strict=True))]

        def assemble(outputs: list[PooledOutput]) -> list[EmbeddingRequestOutput]:
            return [
                EmbeddingRequestOutput(
                    output.request_id,
                    EmbeddingOutput(_shape(output.pooled, own)),
                    output.prompt_token_ids,
                    output.num_cached_tokens,
                )
                for output, own in zip(outputs, params, strict=True)
            ]

        return PoolingJob(self._requests.build(inputs, options), assemble)

    def score(
        self, queries: Texts, documents: Texts, params: PoolingParams, options: PoolingOptions
    ) -> PoolingJob[ScoringRequestOutput]:
        """A single query is paired with every document. Several queries are paired with one document each."""
        require_task(self._config, "score")
        self._check_last_step(params)
        if len(queries.texts) not in (1, len(documents.texts)):
            raise InvalidRequestError(
                f"`{queries.field}` has {len(queries.texts)} texts and `{documents.field}` has "
                f"{len(documents.texts)}. Give `{queries.field}` one, or as many as `{documents.field}`.",
                queries.field,
            )
        if "embed" in self._config.tasks:
            return self._score_by_similarity(queries, documents, params, options)
        for name in ("dimensions", "normalize"):
            if getattr(params, name) is not None:
                raise InvalidRequestError(f"{name} is for embeddings, and this model makes none. Leave it out.", name)
        limits = (queries.max_tokens, documents.max_tokens)
        inputs = [
            PoolingInput((queries.texts[at % len(queries.texts)], document), params, documents.field, at, limits)
            for at, document in enumerate(documents.texts)
        ]

        def assemble(outputs: list[PooledOutput]) -> list[ScoringRequestOutput]:
            return [
                ScoringRequestOutput(
                    output.request_id,
                    ScoringOutput(output.pooled[0]),
                    output.prompt_token_ids,
                    output.num_cached_tokens,
                )
                for output in outputs
            ]

        return PoolingJob(self._requests.build(inputs, options), assemble)

    def _score_by_similarity(
        self, queries: Texts, documents: Texts, params: PoolingParams, options: PoolingOptions
    ) -> PoolingJob[ScoringRequestOutput]:
        self._check_dimensions(params.dimensions)
        inputs = [
            PoolingInput(text, params, side.field, at, (side.max_tokens, None))
            for side in (queries, documents)
            for at, text in enumerate(side.texts)
        ]
        query_count, similarity = len(queries.texts), self._config.texts.similarity

        def assemble(outputs: list[PooledOutput]) -> list[ScoringRequestOutput]:
            vectors = [_shape(output.pooled, params) for output in outputs]
            vectors = list(map(_unit, vectors)) if similarity == "cosine" else vectors
            results = []
            for at in range(query_count, len(outputs)):
                query, document = outputs[at % query_count], outputs[at]
                score = _compare(similarity, vectors[at % query_count], vectors[at])
                token_ids = query.prompt_token_ids + document.prompt_token_ids
                cached_count = query.num_cached_tokens + document.num_cached_tokens
                results.append(ScoringRequestOutput(document.request_id, ScoringOutput(score), token_ids, cached_count))
            return results

        return PoolingJob(self._requests.build(inputs, options), assemble)

    def _check_last_step(self, params: PoolingParams) -> None:
        """The engine applies the activation or the normalisation to every vector, so a request cannot change it."""
        engine = read_pooler_config(self._config.arguments.pooler_config)
        if params.use_activation not in (None, engine.activates is not False):
            name, value = "use_activation", params.use_activation
        elif params.normalize is False and False not in (engine.normalizes, engine.activates):
            name, value = "normalize", False
        else:
            return
        raise InvalidRequestError(
            f"A request cannot change {name}. Start the engine with --pooler-config '{json.dumps({name: value})}'.",
            name,
        )

    def _check_dimensions(self, dimensions: int | None) -> None:
        config = self._config.source.config
        trained = config.get("matryoshka_dimensions")
        if dimensions is None or dimensions == config.get("hidden_size"):
            return
        if trained and dimensions not in trained:
            raise InvalidRequestError(f"dimensions must be one of {trained} for this model.", "dimensions")
        if not trained and not config.get("is_matryoshka"):
            raise InvalidRequestError(
                "This model does not say that its embeddings can be shortened. Leave dimensions out. If it was "
                """trained for that (Matryoshka), start it with --hf-overrides '{"is_matryoshka": true}'.""",
                "dimensions",
            )


def _shape(vector: list[float], params: PoolingParams) -> list[float]:
    if params.dimensions is None or params.dimensions == len(vector):
        return _unit(vector) if params.normalize else vector
    if params.dimensions > len(vector):
        raise InvalidRequestError(f"dimensions must be at most {len(vector)} for this model.", "dimensions")
    start = vector[: params.dimensions]
    return _unit(start) if params.normalize or math.isclose(math.hypot(*vector), 1, rel_tol=1e-4) else start


def _compare(similarity: Similarity, first: list[float], second: list[float]) -> float:
    """A distance is negated, so that the better score is the higher."""
    if similarity == "euclidean":
        return -math.dist(first, second)
    if similarity == "manhattan":
        return -math.fsum(map(abs, map(operator.sub, first, second)))
    return float(sum(map(operator.mul, first, second)))


def _unit(vector: list[float]) -> list[float]:
    length = math.hypot(*vector) or 1.0
    return [value / length for value in vector]
