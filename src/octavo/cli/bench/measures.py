"""Turns a server's replies into figures, under the keys of vLLM's result files."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.cli.bench.reply import Reply


def totals(replies: Sequence[Reply]) -> dict[str, Any]:
    """A failed request adds its time, but no tokens."""
    good = [reply for reply in replies if not reply.error]
    start = min(reply.start_time for reply in replies)
    duration = max(reply.end_time for reply in replies) - start
    inputs, outputs = sum(reply.input_tokens for reply in good), sum(reply.output_tokens for reply in good)
    cached = [reply.cached_tokens for reply in good if reply.cached_tokens is not None]
    counts = {"request": len(good), "input": inputs, "output": outputs, "total_token": inputs + outputs}
    token_seconds = _seconds("tpot", good)
    median_token_seconds = float(np.median(token_seconds)) if token_seconds else 0.0
    return {
        "duration": duration,
        "completed": len(good),
        "failed": len(replies) - len(good),
        "total_input_tokens": inputs,
        "total_cached_tokens": sum(cached) if cached else None,
        "total_output_tokens": outputs,
        **{f"{name}_throughput": count / duration if duration else 0.0 for name, count in counts.items()},
        "median_decode_throughput": 1 / median_token_seconds if median_token_seconds else None,
        "max_output_tokens_per_s": _peak_output(good, start),
        "max_concurrent_requests": _peak_concurrency(replies),
    }


def distribution(metric: str, replies: Sequence[Reply], percentiles: Sequence[float]) -> dict[str, float | None]:
    """Milliseconds under `mean`, `p99` and so on. None, where nothing was measured."""
    names = ["mean", "median", "std", *(f"p{rank:g}" for rank in percentiles)]
    values = 1000 * np.array(_seconds(metric, [reply for reply in replies if not reply.error]))
    if not values.size:
        return dict.fromkeys(names)
    figures = [values.mean(), np.median(values), values.std(), *np.percentile(values, percentiles)]
    return dict(zip(names, map(float, figures), strict=True))


def details(replies: Sequence[Reply]) -> dict[str, list[Any]]:
    """An entry for each request, with times in seconds."""
    start = min(reply.start_time for reply in replies)
    return {
        "input_lens": [0 if reply.error else reply.input_tokens for reply in replies],
        "output_lens": [0 if reply.error else reply.output_tokens for reply in replies],
        "start_times": [reply.start_time - start for reply in replies],
        "ttfts": [_seconds("ttft", [reply])[0] if reply.token_times else None for reply in replies],
        "itls": [_seconds("itl", [reply]) for reply in replies],
        "generated_texts": ["".join(reply.texts) for reply in replies],
        "errors": [reply.error for reply in replies],
    }


def _seconds(metric: str, replies: Sequence[Reply]) -> list[float]:
    if metric == "ttft":
        return [reply.token_times[0] - reply.start_time for reply in replies]
    if metric == "e2el":
        return [reply.last_token_time - reply.start_time for reply in replies]
    if metric == "itl":
        return [later - earlier for reply in replies for earlier, later in itertools.pairwise(reply.token_times)]
    return [
        (reply.last_token_time - reply.token_times[0]) / (reply.output_tokens - 1)
        for reply in replies
        if reply.output_tokens > 1
    ]


def _peak_output(replies: Sequence[Reply], start: float) -> float:
    """In any whole second from the start. A chunk may hold several tokens, so a reply's are shared out evenly."""
    tokens: dict[int, float] = defaultdict(float)
    for reply in replies:
        for time in reply.token_times:
            tokens[int(time - start)] += reply.output_tokens / len(reply.token_times)
    return max(tokens.values(), default=0.0)


def _peak_concurrency(replies: Sequence[Reply]) -> int:
    changes = sorted(change for reply in replies for change in ((reply.start_time, 1), (reply.end_time, -1)))
    return max(itertools.accumulate(step for _, step in changes))
