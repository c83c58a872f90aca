"""The default speculation against plain decoding. Two engines take turns on the same requests.

python -m benchmarks.speculation [PART ...] [--model MODEL] [--draft MODEL] [--seconds 60]

`edit` rewrites source files with a small change. The other parts are the loads of docs/performance.md, sampled so hot
that the text cannot be predicted, and show what speculation costs where it cannot help.
"""

import argparse
import random
import statistics
import time
from collections.abc import Iterator
from itertools import count
from pydoc_data.topics import topics

from benchmarks.edit_tasks import EDITS
from benchmarks.loads import CLIENTS, LOADS
from octavo import EngineArgs, SamplingParams
from octavo.engine.observer import RequestRecord, StepRecord
from octavo.engine.startup import start_engine
from octavo.sampling_params import RequestOutputKind

TURN_SECONDS = 0.3
# Longer than the other engine's threads spin.
PAUSE_SECONDS = 0.003
Requests = list[tuple[list[int], SamplingParams]]


class Contender:
    def __init__(self, model: str, **settings: object) -> None:
        self.inputs, self.engine = start_engine(EngineArgs(model, max_num_seqs=CLIENTS, **settings))
        self.engine.observers.append(self)

    def begin(self, requests: Requests) -> None:
        self.answers: dict[str, list[int]] = {}
        self.seconds = self.decoding_seconds = 0.0
        self.drafts: list[tuple[int, int]] = []
        for number, (prompt, params) in enumerate(requests):
            self.engine.add_request(self.inputs.from_prompt({"prompt_token_ids": prompt}, params, str(number)))

    def take_turn(self, seconds: float) -> None:
        """At least one step."""
        time.sleep(PAUSE_SECONDS)
        end = self.seconds + seconds
        while self.engine.has_work and self.seconds <= end:
            started = time.perf_counter()
            outputs = self.engine.step()
            elapsed = time.perf_counter() - started
            self.seconds += elapsed
            self.decoding_seconds += elapsed * bool(self.answers)
            for output in outputs:
                self.answers.setdefault(output.request_id, []).extend(output.outputs[0].token_ids)

    @property
    def token_count(self) -> int:
        return sum(map(len, self.answers.values()))

    def step_ended(self, record: StepRecord) -> None:
        self.drafts += record.drafts

    def request_ended(self, record: RequestRecord) -> None:
        """The steps tell all that is needed."""


def make_rounds(part: str, contender: Contender) -> Iterator[Requests]:
    """The first is not timed."""
    tokenizer, streamed = contender.inputs.tokenizer.to_transformers(), {"output_kind": RequestOutputKind.DELTA}
    numbers, corpus = random.Random(part), tokenizer.encode("\n".join(topics.values())[:200_000], verbose=False)

    def passage(length: int) -> list[int]:
        """Its first tokens keep it out of the prefix cache."""
        start = numbers.randrange(len(corpus) - length)
        return [*numbers.choices(corpus, k=2), *corpus[start : start + length]][:length]

    def hot(length: int) -> SamplingParams:
        seed = numbers.getrandbits(32)
        return SamplingParams(temperature=2, top_k=50, seed=seed, max_tokens=length, ignore_eos=True, **streamed)

    load = LOADS.get(part)
    prefix = passage(load.shared if load else 0)
    yield [(prefix + passage(16), hot(4))]
    for number in count():
        if load is None:
            chat = [{"role": "user", "content": list(EDITS.values())[number % len(EDITS)]}]
            text = tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
            prompt = tokenizer.encode(text, add_special_tokens=False)
            yield [(prompt, SamplingParams(temperature=0, max_tokens=400, **streamed))]
        else:
            sizes = [(numbers.randint(*load.prompt), numbers.randint(*load.output)) for _ in range(load.requests)]
            yield [(prefix + passage(length), hot(output)) for length, output in sizes]


def run_round(pair: list[Contender], requests: Requests, deadline: float) -> None:
    """A lone prompt is read step by step in both, so it may be cut short at the deadline."""
    is_prompt_only = requests[0][1].max_tokens == 1
    for contender in pair:
        contender.begin(requests)
    while busy := [contender for contender in pair if contender.engine.has_work]:
        if is_prompt_only:
            for contender in busy:
                contender.take_turn(0)
            if time.monotonic() > deadline:
                for contender in busy:
                    contender.engine.abort_request("0")
        else:
            min(busy, key=lambda own: (own.token_count, own.seconds)).take_turn(TURN_SECONDS)
    if pair[0].answers != pair[1].answers:
        raise SystemExit("The answers differ.")


def measure(part: str, plain: Contender, drafting: Contender, seconds: float) -> None:
    deadline, rounds = time.monotonic() + seconds, make_rounds(part, plain)
    run_round([plain, drafting], next(rounds), deadline)
    times, drafts, token_count = [], [], 0
    for number, requests in enumerate(rounds):
        started = time.monotonic()
        run_round([plain, drafting][:: -1 if number % 2 else 1], requests, deadline)
        is_one_stream = part in ("edit", "single", "deep")
        times.append([own.decoding_seconds if is_one_stream else own.seconds for own in (plain, drafting)])
        drafts += drafting.drafts
        token_count += drafting.token_count
        # Stop if another round as long would end too late.
        if 2 * time.monotonic() - started > deadline and (part != "edit" or len(times) >= len(EDITS)):
            break
    ratios = [theirs / ours for theirs, ours in times]
    print(
        f"{part:8} {statistics.median(ratios):.3f}x ({min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} rounds); "
        f"{token_count} tokens, the same in both; {sum(kept for _, kept in drafts)} of "
        f"{sum(drafted for drafted, _ in drafts)} draft tokens accepted",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"Of edit, {', '.join(LOADS)}. Default: all.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="A name, folder or GGUF file.")
    parser.add_argument("--draft", help="Measure this draft model, and not the default.")
    parser.add_argument("--seconds", type=float, default=60, help="For each part, if a round is short enough.")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    if unknown := set(options.parts) - {"edit", *LOADS}:
        parser.error(f"there is no part {unknown.pop()}")
    config = options.draft and {"model": options.draft}
    plain = Contender(options.model, num_threads=options.threads, speculation=False)
    drafting = Contender(options.model, num_threads=options.threads, speculative_config=config)
    for part in options.parts or ["edit", *LOADS]:
        measure(part, plain, drafting, options.seconds)


if __name__ == "__main__":
    main()
