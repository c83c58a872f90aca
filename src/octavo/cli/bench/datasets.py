"""Makes a benchmark's requests. The same flags and seed give the same ones."""

from __future__ import annotations

import itertools
import json
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from octavo.cli.bench.options import DatasetOptions
from octavo.common.logs import logger
from octavo.config.text_files import read_text
from octavo.errors import ConfigurationError, InvalidRequestError
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.tokenizer import Tokenizer

# A prompt is made as token ids, as text to complete, or as the text of a user's message.
Form = Literal["ids", "text", "message"]

# vLLM's bounds on a ShareGPT turn, so that results compare.
_SHORTEST_TURN, _LONGEST_PROMPT, _LONGEST_EXCHANGE = 4, 1024, 2048
_TEXT_FITTING_ROUNDS = 10


@dataclass(frozen=True)
class Sample:
    prompt: str | list[int]
    output_len: int


def make_samples(
    options: DatasetOptions, tokenizer: Tokenizer, form: Form, seed: int
) -> tuple[list[Sample], list[Sample]]:
    """The warm-up's and the timed ones. They differ, or the warm-up would leave timed prompts in the prefix cache."""
    source = {"random": random_samples, "sharegpt": _sharegpt_samples, "custom": _custom_samples}[options.kind]
    count = options.num_prompts + options.num_warmups
    samples = list(itertools.islice(source(options, tokenizer, form, seed), count))
    if not samples:
        raise ConfigurationError(f"{options.dataset_path} has no usable {options.kind} prompt. Check --dataset-name.")
    if len(samples) < count:
        logger.warning(
            "%s has %d usable prompts for %d requests. They repeat, and a prefix cache will serve the repeats.",
            *(options.dataset_path, len(samples), count),
        )
        samples = list(itertools.islice(itertools.cycle(samples), count))
    return samples[options.num_prompts :], samples[: options.num_prompts]


def random_samples(options: DatasetOptions, tokenizer: Tokenizer, form: Form, seed: int) -> Iterator[Sample]:
    input_len, output_len = options.random_input_len or options.input_len or 1024, options.chosen_output_len or 128
    prefix_len, (input_ratio, output_ratio) = options.random_prefix_len or 0, options.range_ratios()
    # The shape is part of the seed, so that one load does not find another's prompts in a server's cache.
    generator = random.Random(f"{seed} {input_len} {output_len} {prefix_len} {input_ratio} {output_ratio}")
    vocabulary = sorted(set(tokenizer.backend.get_vocab().values()) - tokenizer.added_tokens.keys())

    def length(middle: int, ratio: float) -> int:
        spread = math.ceil(round(middle * ratio, 6))
        return generator.randint(max(1, middle - spread), middle + spread)

    def tokens(count: int) -> list[int]:
        return generator.choices(vocabulary, k=count)

    def text(count: int) -> str:
        """Random tokens do not survive decoding and encoding, so the text is cut and topped up until it fits."""
        token_ids: list[int] = []
        for _ in range(_TEXT_FITTING_ROUNDS):
            decoded = tokenizer.decode([*token_ids, *tokens(max(0, count - len(token_ids)))][:count])
            if len(token_ids := tokenizer.encode(decoded, add_special_tokens=False)) == count:
                break
        return decoded

    make: Any = tokens if form == "ids" else text
    prefix = make(prefix_len)
    while True:
        yield Sample(prefix + make(length(input_len, input_ratio)), length(output_len, output_ratio))


def _sharegpt_samples(options: DatasetOptions, tokenizer: Tokenizer, form: Form, seed: int) -> Iterator[Sample]:
    path = str(options.dataset_path)
    records = _parse(_read(path), path, "For a file of JSON lines, give --dataset-name custom.")
    try:
        exchanges = [[turn["value"] for turn in record["conversations"][:2]] for record in records]
    except (LookupError, TypeError):
        raise ConfigurationError(
            f'{path} is not in ShareGPT\'s format: [{{"conversations": [{{"value": "..."}}, ...]}}, ...].'
        ) from None
    random.Random(seed).shuffle(exchanges)
    for exchange in exchanges:
        if len(exchange) < 2 or not all(isinstance(turn, str) for turn in exchange):
            continue
        try:
            prompt_len = len(tokenizer.encode(exchange[0]))
            output_len = options.chosen_output_len or len(tokenizer.encode(exchange[1]))
        except InvalidRequestError:
            continue
        is_long_enough = prompt_len >= _SHORTEST_TURN and (options.chosen_output_len or output_len >= _SHORTEST_TURN)
        if is_long_enough and prompt_len <= _LONGEST_PROMPT and prompt_len + output_len <= _LONGEST_EXCHANGE:
            yield Sample(exchange[0], output_len)


def _custom_samples(options: DatasetOptions, tokenizer: Tokenizer, form: Form, seed: int) -> Iterator[Sample]:
    path, entries = str(options.dataset_path), []
    for number, line in enumerate(_read(path).split("\n"), 1):
        if not line.strip():
            continue
        location, remedy = f"Line {number} of {path}", 'Write each as {"prompt": "...", "output_tokens": 64}.'
        record = _parse(line, location, remedy)
        if not (isinstance(record, dict) and isinstance(record.get("prompt"), str) and record["prompt"]):
            raise ConfigurationError(f"{location} has no `prompt`. {remedy}")
        output_len = options.chosen_output_len or record.get("output_tokens", 256)
        if type(output_len) is not int or output_len < 1:
            raise ConfigurationError(f"{location}: `output_tokens` must be a whole number above 0.")
        entries.append((record["prompt"], output_len))
    random.Random(seed).shuffle(entries)
    if form == "message" or options.skip_chat_template:
        yield from itertools.starmap(Sample, entries)
        return
    template = ChatTemplate.load(tokenizer)
    if not template.source(None, has_tools=False):
        raise ConfigurationError("The tokenizer has no chat template for the prompts. Give --skip-chat-template.")
    for prompt, output_len in entries:
        text = template.render([{"role": "user", "content": prompt}])
        yield Sample(tokenizer.encode(text, add_special_tokens=False) if form == "ids" else text, output_len)


def _read(path: str) -> str:
    try:
        return read_text(path)
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path}: {error.strerror}. Check --dataset-path.") from None


def _parse(text: str, location: str, remedy: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"{location} is not JSON: {error}. {remedy}") from None
