"""`octavo bench scaling`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from octavo.cli.bench.offline import engine_tokenizer
from octavo.cli.bench.options import DatasetOptions, given
from octavo.cli.bench.report import JsonFile, print_row
from octavo.cli.bench.stepped_loads import Load, Tally, run_load
from octavo.cli.command_line import Options, UsageError
from octavo.config.arguments import EngineArgs, option
from octavo.config.validation import check_fields
from octavo.errors import ConfigurationError

if TYPE_CHECKING:
    from octavo.engine.llm_engine import LLMEngine
    from octavo.ops.cpu.backend import CpuOps

_SHORT_PROMPT, _OUTPUT_LEN = 32, 64
# Far more than the caches hold, which grow with the cores.
_LEAST_PROBE_BYTES, _PROBE_BYTES_PER_THREAD = 1 << 30, 64 << 20
_GB_PER_THREAD, _JOIN_MICROSECONDS = 5.0, 2.0

_CURVE_ROWS = {
    "single": "Single stream (tok/s)",
    "batch": "Batch (tok/s)",
    "prefill": "Prefill (tok/s)",
    "read_bandwidth": "Read bandwidth (GB/s)",
}
_ESTIMATE_ROWS = {
    "tasks": "Tasks",
    "joins": "Joins",
    "narrow_joins": "Joins of fewer tasks than threads",
    "read_mb": "Read from memory (MB)",
    "serial_native_ms": "Serial time in ops (ms)",
    "serial_python_ms": "Serial time outside ops (ms)",
    "parallel_ms": "Parallel time (ms)",
    "throughput": "Estimate (tok/s)",
    "throughput_if_memory_keeps_up": "If memory kept up (tok/s)",
}


@dataclass(kw_only=True)
class _ScalingOptions:
    thread_counts: list[int] | None = option(None, "Measure at these. Default: 1, 2, 4, ... up to --num-threads.")
    estimate_threads: list[int] | None = option(
        None, "Count a step's tasks and joins at these thread counts, and estimate its time. It runs on one thread."
    )
    memory_bandwidth: float | None = option(None, "The GB/s that an estimate assumes. Default: 5 for each thread.")
    join_microseconds: float | None = option(None, "What an estimate assumes a join to cost. Default: 2.", minimum=0)
    input_len: int = option(512, "Tokens in the prompt of prefill.", minimum=1)
    batch_size: int = option(16, "Requests in the batch.", minimum=1)
    seconds: float = option(3.0, "How long to time each load at each thread count.", minimum=0)
    output_json: str | None = option(None, "Also write the results to this file.")

    def __post_init__(self) -> None:
        check_fields(self)
        if self.thread_counts and self.estimate_threads:
            raise UsageError("--thread-counts measures, and --estimate-threads estimates. Give one.")
        if not all(1 <= count <= 4096 for count in self.thread_counts or self.estimate_threads or ()):
            raise UsageError("A thread count must be from 1 to 4096.")
        for flag in () if self.estimate_threads else given(self, ("memory_bandwidth", "join_microseconds")):
            raise UsageError(f"{flag} is an assumption of an estimate. Drop it, or give --estimate-threads.")
        if self.memory_bandwidth is not None and not self.memory_bandwidth > 0:
            raise UsageError("--memory-bandwidth must be above 0.")
        if not math.isfinite(self.seconds):
            raise UsageError("--seconds must be finite.")

    @property
    def loads(self) -> list[Load]:
        # The batch's prompts are not timed, and they leave the scratch memory ready for prefill.
        return [
            Load("single", 1, _SHORT_PROMPT, _OUTPUT_LEN),
            Load("batch", self.batch_size, _SHORT_PROMPT, _OUTPUT_LEN),
            Load("prefill", 1, self.input_len, 1),
        ]


SUMMARY = "Measure how speed on the CPU grows with the threads, or estimate it for more than there are."
GROUPS = {"benchmark": _ScalingOptions, "engine": EngineArgs}


def run(options: Options) -> None:
    own, arguments = options.build(_ScalingOptions), options.build(EngineArgs)
    if arguments.rank_count > 1 or arguments.distributed_executor_backend not in (None, "uni"):
        raise UsageError("This measures the threads of one process. Drop the flags that start ranks.")
    if arguments.speculation or arguments.speculative_config:
        raise UsageError("This measures steps without speculation. Drop the flags that ask for it.")
    if arguments.backend not in ("auto", "cpu") or arguments.device not in ("auto", "cpu"):
        raise UsageError("This measures the cpu back end. Drop --backend and --device.")
    if arguments.num_threads and (own.thread_counts or own.estimate_threads):
        raise UsageError("--num-threads only ends the default list of thread counts. Drop it.")
    if own.batch_size > arguments.max_num_seqs:
        raise UsageError(f"A batch of {own.batch_size} needs a --max-num-seqs of at least as many.")
    file = JsonFile(own.output_json)
    bench = _Bench(own, dataclasses.replace(arguments, backend="cpu", device="cpu", speculation=False))
    if own.estimate_threads:
        estimates = bench.estimate(own.estimate_threads)
        for name, columns in estimates.items():
            print()
            _print_table(f"A step of {name}, at threads", _ESTIMATE_ROWS, columns)
        file.save({"estimates": estimates})
    else:
        curve = [bench.measure(count) for count in own.thread_counts or _doublings(arguments.num_threads)]
        _print_table("Threads", _CURVE_ROWS, curve)
        file.save({"curve": curve})


def _doublings(last: int | None) -> list[int]:
    from octavo.config.placement import default_thread_count

    last = last or default_thread_count()
    return [*(1 << power for power in range((last - 1).bit_length())), last]


def _print_table(title: str, labels: dict[str, str], columns: list[dict[str, Any]]) -> None:
    for key, label in {"threads": title, **labels}.items():
        print_row(label, [column[key] for column in columns])


class _Bench:
    def __init__(self, options: _ScalingOptions, arguments: EngineArgs) -> None:
        from octavo.cli.bench.datasets import random_samples

        self._options, self._arguments = options, arguments
        tokenizer = engine_tokenizer(arguments)
        # New prompts each time, so that the prefix cache has nothing to give.
        self._samples = {
            length: random_samples(DatasetOptions(input_len=length), tokenizer, "ids", arguments.seed)
            for length in {load.input_len for load in options.loads}
        }

    def measure(self, thread_count: int) -> dict[str, float]:
        from octavo.config.machine import available_memory
        from octavo.ops.cpu import _native

        # Weights lie with the threads that read them, so each count loads its own.
        with self._engine(thread_count) as (engine, ops):
            tallies = {load.name: self._run(engine, load) for load in self._options.loads}
            size = min(max(_LEAST_PROBE_BYTES, thread_count * _PROBE_BYTES_PER_THREAD), available_memory() // 2)
            bandwidth = _native.read_bandwidth(ops.context, size, self._options.seconds / 3)
        rates = {name: tally.tokens / tally.seconds for name, tally in tallies.items()}
        return {"threads": thread_count, **rates, "read_bandwidth": bandwidth / 1e9}

    def estimate(self, thread_counts: list[int]) -> dict[str, list[dict[str, float]]]:
        with self._engine(1) as (engine, ops):
            return {
                load.name: [self._estimate(engine, ops, load, count) for count in thread_counts]
                for load in self._options.loads
            }

    def _estimate(self, engine: LLMEngine, ops: CpuOps, load: Load, thread_count: int) -> dict[str, float]:
        from octavo.ops.cpu import _native

        bandwidth = self._options.memory_bandwidth or _GB_PER_THREAD * thread_count
        join = _JOIN_MICROSECONDS if self._options.join_microseconds is None else self._options.join_microseconds
        counted, op_seconds = _native.Simulation(thread_count, 1e9 * bandwidth), 0.0

        @contextmanager
        def simulating() -> Iterator[None]:
            nonlocal counted, op_seconds
            op_seconds -= sum(ops.seconds_by_op().values())
            ops.context.simulate(counted)
            yield
            counted = ops.context.simulate(None) or counted
            op_seconds += sum(ops.seconds_by_op().values())

        tally = self._run(engine, load, simulating)
        fixed_seconds = tally.seconds - counted.spent_seconds + (thread_count > 1) * counted.jobs * join / 1e6
        return {
            "threads": thread_count,
            "memory_bandwidth": bandwidth,
            "join_microseconds": join,
            "tokens": tally.tokens / tally.steps,
            "tasks": round(counted.tasks / tally.steps),
            "joins": round(counted.jobs / tally.steps),
            "narrow_joins": round(counted.narrow_jobs / tally.steps),
            "read_mb": counted.bytes_read / 1e6 / tally.steps,
            "serial_native_ms": 1000 * (op_seconds - counted.spent_seconds) / tally.steps,
            "serial_python_ms": 1000 * (tally.seconds - op_seconds) / tally.steps,
            "parallel_ms": 1000 * counted.seconds / tally.steps,
            "throughput": tally.tokens / (fixed_seconds + counted.seconds),
            "throughput_if_memory_keeps_up": tally.tokens / (fixed_seconds + counted.computing_seconds),
        }

    def _run(
        self, engine: LLMEngine, load: Load, around: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> Tally:
        prompts = (sample.prompt for sample in self._samples[load.input_len])
        return run_load(engine, load, prompts, self._options.seconds, around)

    @contextmanager
    def _engine(self, thread_count: int) -> Iterator[tuple[LLMEngine, CpuOps]]:
        from octavo.engine.llm_engine import LLMEngine
        from octavo.engine.startup import start_engine
        from octavo.executor.in_process import InProcessExecutor
        from octavo.ops.cpu.backend import CpuOps

        processor, core = start_engine(dataclasses.replace(self._arguments, num_threads=thread_count))
        engine = LLMEngine(processor, core)
        try:
            limit = engine.model_config.max_model_len
            if (longest := max(load.input_len + load.output_len for load in self._options.loads)) > limit:
                raise ConfigurationError(
                    f"A request of {longest} tokens does not fit the context of {limit}. "
                    "Lower --input-len, or raise --max-model-len."
                )
            [executor] = core.executors
            assert isinstance(executor, InProcessExecutor) and isinstance(executor.ops, CpuOps)
            yield engine, executor.ops
        finally:
            engine.shutdown()
