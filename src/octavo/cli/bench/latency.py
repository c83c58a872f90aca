"""`octavo bench latency`."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from octavo.cli.bench.offline import OfflineOptions, engine_tokenizer, require_context_length, time_samples
from octavo.cli.bench.options import DatasetOptions, SamplingOptions
from octavo.cli.bench.report import JsonFile, print_row
from octavo.cli.command_line import Options
from octavo.config.arguments import EngineArgs, option

_PERCENTILES = (10, 25, 50, 75, 90, 99)


@dataclass(kw_only=True)
class _LatencyOptions(OfflineOptions):
    input_len: int = option(32, "Tokens in a prompt.", minimum=1)
    output_len: int = option(128, "Tokens to generate.", minimum=1)
    batch_size: int = option(8, "Prompts in the batch.", minimum=1)
    num_iters_warmup: int = option(10, "Untimed batches that run first.", minimum=0)
    num_iters: int = option(30, "Batches to time.", minimum=1)


SUMMARY = "Time one batch of random prompts, in this process."
GROUPS = {"benchmark": _LatencyOptions, "sampling": SamplingOptions, "engine": EngineArgs}


def run(options: Options) -> None:
    own, arguments = options.build(_LatencyOptions), options.build(EngineArgs)
    params, file = own.sampling_params(options.build(SamplingOptions)), JsonFile(own.output_json)

    import numpy as np
    from tqdm import trange

    from octavo.cli.bench.datasets import random_samples
    from octavo.entrypoints.llm import LLM

    tokenizer = engine_tokenizer(arguments)
    shape = DatasetOptions(input_len=own.input_len, output_len=own.output_len)
    samples = random_samples(shape, tokenizer, "ids", arguments.seed)
    timings = []
    with LLM.from_engine_args(arguments) as llm:
        for _ in trange(own.num_iters_warmup + own.num_iters, desc="Batches", disable=own.disable_tqdm):
            # New prompts each time, so that the prefix cache has nothing to give.
            batch = list(itertools.islice(samples, own.batch_size))
            require_context_length(llm, tokenizer, batch)
            timings.append(time_samples(llm, batch, params))
    timings = timings[own.num_iters_warmup :]
    latencies = [timing.seconds for timing in timings]
    average = sum(latencies) / len(latencies)
    percentiles = {str(rank): float(np.percentile(latencies, rank)) for rank in _PERCENTILES}
    output_rate = sum(timing.output_tokens for timing in timings) / sum(latencies)
    print_row("Mean latency (ms)", [1000 * average])
    for rank, seconds in percentiles.items():
        print_row(f"P{rank} latency (ms)", [1000 * seconds])
    print_row("Output token throughput (tok/s)", [output_rate])
    file.save(
        {"avg_latency": average, "latencies": latencies, "percentiles": percentiles, "output_throughput": output_rate}
    )
