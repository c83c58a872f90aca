"""`octavo bench throughput`."""

from __future__ import annotations

from octavo.cli.bench.offline import OfflineOptions, engine_tokenizer, require_context_length, time_samples
from octavo.cli.bench.options import DatasetOptions, SamplingOptions
from octavo.cli.bench.report import JsonFile, print_rows
from octavo.cli.command_line import Options
from octavo.config.arguments import EngineArgs

_LABELS = {
    "num_requests": "Requests",
    "elapsed_time": "Duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "requests_per_second": "Request throughput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "tokens_per_second": "Total token throughput (tok/s)",
}

SUMMARY = "Time many requests that are handed over at once, in this process."
GROUPS = {"benchmark": OfflineOptions, "prompts": DatasetOptions, "sampling": SamplingOptions, "engine": EngineArgs}


def run(options: Options) -> None:
    own, dataset, arguments = options.build(OfflineOptions), options.build(DatasetOptions), options.build(EngineArgs)
    params, file = own.sampling_params(options.build(SamplingOptions)), JsonFile(own.output_json)

    from octavo.cli.bench.datasets import make_samples
    from octavo.entrypoints.llm import LLM

    tokenizer = engine_tokenizer(arguments)
    warmups, samples = make_samples(dataset, tokenizer, "ids", arguments.seed)
    with LLM.from_engine_args(arguments) as llm:
        require_context_length(llm, tokenizer, [*warmups, *samples])
        if warmups:
            time_samples(llm, warmups, params)
        seconds, input_tokens, output_tokens = time_samples(llm, samples, params, not own.disable_tqdm)
    result = {
        "elapsed_time": seconds,
        "num_requests": len(samples),
        "total_num_tokens": input_tokens + output_tokens,
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "requests_per_second": len(samples) / seconds,
        "tokens_per_second": (input_tokens + output_tokens) / seconds,
        "output_throughput": output_tokens / seconds,
    }
    print_rows(_LABELS, result)
    file.save(result)
