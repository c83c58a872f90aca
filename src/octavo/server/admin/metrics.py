"""Prometheus metrics under vLLM's names. All the formatting is done when they are scraped."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import astuple, replace
from itertools import accumulate

from fastapi import FastAPI, Response
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from octavo.engine.async_llm import AsyncLLM
from octavo.scheduler.scheduler import SchedulerStats
from octavo.server.admin.metrics_log import ThroughputLog
from octavo.server.admin.metrics_totals import EngineTotals, Histogram
from octavo.server.models.entry import ModelEntry
from octavo.server.models.registry import ModelRegistry

# Every version of Prometheus reads this one.
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# vLLM has dropped these, and dashboards still use them.
_OLD_NAMES = {
    "kv_cache_usage_perc": "gpu_cache_usage_perc",
    "inter_token_latency_seconds": "time_per_output_token_seconds",
    "prefix_cache_queries": "gpu_prefix_cache_queries",
    "prefix_cache_hits": "gpu_prefix_cache_hits",
}


def add_routes(app: FastAPI) -> None:
    # Not Prometheus's global registry, which belongs to the application and could hold only one server.
    registry = CollectorRegistry()
    registry.register(_ServerCollector(app.state.models, app.state.admission.rejections))
    ProcessCollector(registry=registry)

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(generate_latest(registry), media_type=_CONTENT_TYPE)


class _ServerCollector(Collector):
    def __init__(self, models: ModelRegistry, rejections: Mapping[str, int]) -> None:
        self._registry, self._rejections = models, rejections
        # By name, for every model that has been loaded.
        self._models: dict[str, _ModelMetrics] = {}
        for entry in models.loaded():
            self._follow(entry)
        models.manager.observers.append(self._follow)

    def collect(self) -> Iterator[Metric]:
        # Prometheus takes each name only once, with the samples of all models under it.
        metrics: dict[str, Metric] = {}
        for model in self._models.values():
            for metric in model.collect():
                if metrics.setdefault(metric.name, metric) is not metric:
                    metrics[metric.name].samples += metric.samples
        yield from metrics.values()
        # A request may be rejected before its model is known, so all rejections carry the default model's name.
        labels = _labels("" if self._registry.default is None else self._registry.default.names[0])
        rejected = Metric("vllm:admission_rejections", "Requests that found the queue full, by the limit.", "counter")
        for reason, count in self._rejections.items():
            rejected.add_sample(f"{rejected.name}_total", {**labels, "reason": reason}, count)
        yield rejected
        loaded = Metric("octavo:model_loaded", "Whether the model is in memory.", "gauge")
        # This route needs no key, so it does not list all that is on the machine.
        in_memory = {entry.names[0] for entry in self._registry.loaded()}
        for name in self._models:
            loaded.add_sample(loaded.name, _labels(name), name in in_memory)
        yield loaded

    def _follow(self, entry: ModelEntry) -> None:
        name = entry.names[0]
        if entry.model is None:
            self._models[name].detach(entry)
            return
        if name not in self._models:
            self._models[name] = _ModelMetrics(name, entry.facts.max_model_len)
        self._models[name].attach(entry, entry.model.engine)


def _labels(name: str) -> dict[str, str]:
    # A name from the command line may hold bytes that are not UTF-8.
    return {"engine": "0", "model_name": name.encode(errors="backslashreplace").decode()}


def _add_up(*stats: SchedulerStats) -> SchedulerStats:
    return SchedulerStats(*map(sum, zip(*map(astuple, stats), strict=True)))


class _ModelMetrics:
    """Its counters go on from one load of the model to the next."""

    def __init__(self, name: str, max_model_len: int) -> None:
        self._labels = _labels(name)
        self._totals = EngineTotals(max_model_len)
        # Two while a model whose files have changed finishes its requests.
        self._engines: dict[ModelEntry, AsyncLLM] = {}
        self._earlier = SchedulerStats(0, 0, 0.0, 0, 0, 0)
        self._load_count = self._most_drafts = 0
        self._cache_labels: dict[str, str] = {}

    def attach(self, entry: ModelEntry, engine: AsyncLLM) -> None:
        config, self._engines[entry] = engine.config, engine
        self._load_count += 1
        engine.observe(self._totals)
        if not config.arguments.disable_log_stats:
            engine.observe(ThroughputLog(engine, "" if entry.load is None else f"{entry.names[0]}: "))
        self._most_drafts = 0 if config.speculation is None else config.speculation.num_speculative_tokens
        self._cache_labels = {
            "block_size": str(config.block_size),
            "num_gpu_blocks": str(config.block_count),
            "cache_dtype": str(config.arguments.kv_cache_dtype),
            "enable_prefix_caching": str(config.arguments.enable_prefix_caching),
        }

    def detach(self, entry: ModelEntry) -> None:
        total = _add_up(self._earlier, self._engines.pop(entry).stats())
        self._earlier = replace(total, running_count=0, waiting_count=0, cache_usage=0.0)

    def collect(self) -> Iterator[Metric]:
        for metric in self._measure():
            yield metric
            name = metric.name.removeprefix("vllm:")
            if old_name := _OLD_NAMES.get(name):
                alias = Metric(f"vllm:{old_name}", f"The old name of {metric.name}.", metric.type)
                alias.samples = [sample._replace(name=sample.name.replace(name, old_name)) for sample in metric.samples]
                yield alias

    def _measure(self) -> Iterator[Metric]:
        stats, totals = _add_up(self._earlier, *(engine.stats() for engine in self._engines.values())), self._totals
        gauges = {
            "num_requests_running": (stats.running_count, "Sequences that are being computed."),
            "num_requests_waiting": (stats.waiting_count, "Sequences that wait for their turn."),
            "kv_cache_usage_perc": (
                stats.cache_usage,
                "The fraction that sequences hold of the KV cache's blocks, windows or states, whichever is highest.",
            ),
        }
        for name, (level, description) in gauges.items():
            yield self._add(Metric(f"vllm:{name}", description, "gauge"), "", level)
        info = Metric("vllm:cache_config_info", "The KV cache's settings, as labels.", "gauge")
        yield self._add(info, "", 1, **self._cache_labels)
        loads = Metric("octavo:model_loads", "Times that the model was loaded.", "counter")
        yield self._add(loads, "_total", self._load_count)
        counters = {
            "prompt_tokens": (totals.prompt_tokens, "Prompt tokens, cached or not."),
            "prompt_tokens_cached": (totals.cached_prompt_tokens, "Prompt tokens that came from the prefix cache."),
            "generation_tokens": (totals.generated_tokens, "Tokens generated."),
            "num_preemptions": (stats.preemption_count, "Times that a sequence was preempted."),
            "prefix_cache_queries": (stats.prefix_query_count, "Tokens looked for in the prefix cache."),
            "prefix_cache_hits": (stats.prefix_hit_count, "Tokens found in the prefix cache."),
            "prefix_cache_recomputed": (
                stats.prefix_recomputed_count,
                "Tokens that matched the prefix cache, but were computed again for want of a snapshot or a window.",
            ),
        }
        for name, (total, description) in counters.items():
            yield self._add(Metric(f"vllm:{name}", description, "counter"), "_total", total)
        finished = Metric("vllm:request_success", "Sequences that have ended, by their finish reason.", "counter")
        for reason, count in totals.finish_counts.items():
            self._add(finished, "_total", count, finished_reason=reason)
        yield finished
        for name, histogram in totals.histograms.items():
            yield self._histogram(name, histogram)
        if self._most_drafts:
            yield from self._measure_drafts(self._most_drafts)

    def _measure_drafts(self, longest: int) -> Iterator[Metric]:
        drafts = dict(self._totals.drafts)
        accepted = [sum(count for length, count in drafts.items() if length > position) for position in range(longest)]
        counters = {
            "drafts": (sum(drafts.values()), "Drafts that were proposed."),
            "draft_tokens": (self._totals.draft_tokens, "Draft tokens that were proposed."),
            "accepted_tokens": (sum(accepted), "Draft tokens that were accepted."),
        }
        for name, (total, description) in counters.items():
            yield self._add(Metric(f"vllm:spec_decode_num_{name}", description, "counter"), "_total", total)
        by_position = Metric(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "Accepted draft tokens, by position.", "counter"
        )
        for position, count in enumerate(accepted):
            self._add(by_position, "_total", count, position=str(position))
        yield by_position

    def _histogram(self, name: str, histogram: Histogram) -> Metric:
        metric = Metric(f"vllm:{name}", histogram.description, "histogram")
        counts = list(accumulate(histogram.counts.copy()))
        for bound, count in zip([*map(str, histogram.bounds), "+Inf"], counts, strict=True):
            self._add(metric, "_bucket", count, le=bound)
        self._add(metric, "_count", counts[-1])
        return self._add(metric, "_sum", histogram.total)

    def _add(self, metric: Metric, suffix: str, value: float, **labels: str) -> Metric:
        metric.add_sample(metric.name + suffix, {**self._labels, **labels}, value)
        return metric
