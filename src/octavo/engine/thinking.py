"""Works out, for one prompt, how a model's reasoning is counted and ended."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache

from octavo.common.logs import logger
from octavo.sampling.thinking_budget import Thinking, ThinkingBudget
from octavo.sampling_params import ReasoningSpan, SamplingParams
from octavo.text.parsers import harmony
from octavo.text.reply_plan import ParserChoice
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.tokenizer import Tokenizer


def find_thinking_budget(
    params: SamplingParams,
    span: ReasoningSpan | None,
    prompt_token_ids: list[int],
    tokenizer: Tokenizer,
    chat_template: ChatTemplate,
) -> Thinking | None:
    """The state at the start of the output, or None if there is no budget or no reasoning to spend it on."""
    if params.thinking_token_budget is None:
        return None
    # Without a span, a constraint applies from the first token.
    if span is None and params.structured_outputs is None:
        choice = ParserChoice.detect(chat_template, tokenizer)
        if choice.reasoning_format is None:
            _warn_once_of_no_reasoning()
            return None
        span = choice.reasoning_after(tokenizer.decode(prompt_token_ids))
    if span is None:
        return None
    channels = [harmony.CHANNEL + name for name in ("final", "commentary")] if span.answer_headers else []
    budget = ThinkingBudget(
        params.thinking_token_budget,
        span.start.encode(),
        span.end.encode(),
        harmony.CHANNEL.encode() if channels else b"",
        [header.encode() for header in channels],
        [(opener.encode(), closer.encode()) for opener, closer in span.call_tags],
        _next_tokens(tokenizer, [span.end, *channels]),
        tokenizer.token_bytes,
    )
    return Thinking(budget, "reasoning" if span.is_open else "undecided")


def _next_tokens(tokenizer: Tokenizer, texts: Iterable[str]) -> dict[bytes, list[int]]:
    """`encode` cannot give these, since some tokenizers put a space before a text. An added token is never cut."""
    table = {}
    for text in texts:
        tags = (token for token in tokenizer.added_tokens.values() if token and token in text)
        spans = [match.span() for tag in tags for match in re.finditer(re.escape(tag), text)]
        cuts = [cut for cut in range(len(text) + 1) if not any(start < cut < end for start, end in spans)]
        for start in cuts[:-1]:
            found = (_token_of(tokenizer, text[start:end]) for end in reversed(cuts) if end > start)
            table[text[start:].encode()] = [token_id for token_id in found if token_id is not None]
    return table


def _token_of(tokenizer: Tokenizer, text: str) -> int | None:
    for spelling in (text, text.replace(" ", "Ġ"), text.replace(" ", "▁"), f"<0x{ord(text[0]):02X}>"):
        token_id: int | None = tokenizer.backend.token_to_id(spelling)
        if token_id is not None and tokenizer.token_bytes(token_id) == text.encode():
            return token_id
    return None


@cache
def _warn_once_of_no_reasoning() -> None:
    logger.warning("A request has a thinking budget, but the chat template shows no reasoning that it could limit.")
