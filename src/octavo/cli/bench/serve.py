"""`octavo bench serve`."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from octavo.cli.bench.options import DatasetOptions, SamplingOptions
from octavo.cli.bench.reply import Reply
from octavo.cli.bench.report import JsonFile, print_row, print_rows
from octavo.cli.bench.serve_options import METRICS, ResultOptions, TargetOptions, TrafficOptions
from octavo.cli.command_line import Options
from octavo.common.logs import logger
from octavo.errors import GenerationError

if TYPE_CHECKING:
    from octavo.cli.bench.datasets import Form, Sample

_LABELS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "max_concurrent_requests": "Peak concurrent requests",
    "duration": "Duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_cached_tokens": "  from the prefix cache",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "input_throughput": "Input token throughput (tok/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "total_token_throughput": "Total token throughput (tok/s)",
    "median_decode_throughput": "Decode speed of a request (tok/s)",
}
_CAUSES_SHOWN = 5

SUMMARY = "Load a running server of OpenAI's API, and time its replies."
GROUPS = {
    "server": TargetOptions,
    "traffic": TrafficOptions,
    "prompts": DatasetOptions,
    "sampling, which is the server's by default": SamplingOptions,
    "results": ResultOptions,
}


def run(options: Options) -> None:
    target, traffic = options.build(TargetOptions), options.build(TrafficOptions)
    dataset = options.build(DatasetOptions)
    sampling = options.build(SamplingOptions).values(ignore_eos_by_default=dataset.kind == "random")
    results = options.build(ResultOptions)
    if target.trust_remote_code:
        logger.info("--trust-remote-code has no effect: only the tokenizer's data is read")

    from tqdm import tqdm

    from octavo.cli.bench.datasets import make_samples
    from octavo.cli.bench.tokenizer import load_tokenizer
    from octavo.cli.bench.traffic import arrival_times, send_all

    model, tokenizer_name = _names(target)
    setting = _describe_setting(target, traffic, results, model, tokenizer_name, dataset.num_prompts)
    path = results.path(_file_name(setting))
    file = JsonFile(path, results.append_result)
    form: Form = "message" if target.is_chat else "text" if target.text_prompts else "ids"
    warmups, samples = make_samples(dataset, load_tokenizer(tokenizer_name), form, traffic.seed)

    def bodies(samples: Sequence[Sample]) -> list[dict[str, Any]]:
        return [_body(target, model, sample) | sampling | (target.extra_body or {}) for sample in samples]

    if warmups:
        _require_success(send_all(target, bodies(warmups), [0.0] * len(warmups), traffic.max_concurrency), "warm-up ")
    with tqdm(desc="Requests", total=len(samples), unit="req", mininterval=1, disable=results.disable_tqdm) as bar:
        arrivals = arrival_times(len(samples), traffic)
        replies = send_all(target, bodies(samples), arrivals, traffic.max_concurrency, bar.update)
    file.save(results.notes() | setting | _report(replies, results))
    if path is not None:
        logger.info("the results are in %s", path)
    _warn_of_another_load(samples, replies, dataset, "ignore_eos" in sampling)
    _require_success(replies)


def _names(target: TargetOptions) -> tuple[str, str]:
    """Of the model in requests, and of the tokenizer."""
    from octavo.cli.bench.traffic import first_model

    model, source = target.served_model_name or target.model, target.tokenizer or target.model
    if model and source and not target.ready_check_timeout_sec:
        return model, source
    listed_model, listed_source = first_model(target)
    return model or listed_model, source or listed_source


def _body(target: TargetOptions, model: str, sample: Sample) -> dict[str, Any]:
    prompt = {"messages": [{"role": "user", "content": sample.prompt}]} if target.is_chat else {"prompt": sample.prompt}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return {"model": model, **prompt, "max_tokens": sample.output_len, **streaming}


def _describe_setting(
    target: TargetOptions, traffic: TrafficOptions, results: ResultOptions, model: str, tokenizer: str, count: int
) -> dict[str, Any]:
    backend = target.backend or ("openai-chat" if target.is_chat else "openai")
    return {
        "date": time.strftime("%Y%m%d-%H%M%S"),
        "endpoint_type": backend,
        "backend": backend,
        "label": results.label,
        "model_id": target.model or model,
        "tokenizer_id": tokenizer,
        "num_prompts": count,
        # JSON has no infinity.
        "request_rate": traffic.request_rate if math.isfinite(traffic.request_rate) else "inf",
        "burstiness": traffic.burstiness if math.isfinite(traffic.burstiness) else "inf",
        "max_concurrency": traffic.max_concurrency,
    }


def _file_name(setting: dict[str, Any]) -> str:
    limit = f"-concurrency{setting['max_concurrency']}" if setting["max_concurrency"] else ""
    label, model = setting["label"] or setting["backend"], setting["model_id"].rstrip("/").rpartition("/")[2]
    return f"{label}-{setting['request_rate']}qps{limit}-{model}-{setting['date']}.json"


def _report(replies: Sequence[Reply], results: ResultOptions) -> dict[str, Any]:
    """Prints the table, and returns its figures."""
    from octavo.cli.bench.measures import details, distribution, totals

    figures = totals(replies)
    print_rows(_LABELS, figures)
    for number, metric in enumerate(results.metrics()):
        row = distribution(metric, replies, results.percentiles())
        if not number:
            print()
            print_row("Milliseconds", map(str.capitalize, row))
        print_row(f"{METRICS[metric]} ({metric.upper()})", row.values())
        figures |= {f"{name}_{metric}_ms": value for name, value in row.items()}
    return figures | details(replies) if results.save_detailed else figures


def _warn_of_another_load(
    samples: Sequence[Sample], replies: Sequence[Reply], dataset: DatasetOptions, ignores_eos: bool
) -> None:
    good = [(sample, reply) for sample, reply in zip(samples, replies, strict=True) if not reply.error]
    if ignores_eos and (short := sum(reply.output_tokens < sample.output_len for sample, reply in good)):
        logger.warning("%d replies are shorter than was asked: the context is full, or `ignore_eos` ignored.", short)
    # Of a random prompt's own tokens, a cache can hold a few by chance, but not half.
    prefix_len = dataset.random_prefix_len or 0
    repeated = sum(
        (reply.cached_tokens or 0) - prefix_len > (len(sample.prompt) - prefix_len) / 2
        for sample, reply in good
        if dataset.kind == "random" and isinstance(sample.prompt, list)
    )
    if repeated:
        logger.warning("The server had %d of the prompts in its cache. Give another --seed for each run.", repeated)


def _require_success(replies: Sequence[Reply], kind: str = "") -> None:
    if causes := Counter(reply.error for reply in replies if reply.error):
        lines = "".join(f"\n  {count} x {cause}" for cause, count in causes.most_common(_CAUSES_SHOWN))
        raise GenerationError(f"{causes.total()} of the {len(replies)} {kind}requests failed:{lines}")
