"""Turns one sequence's tokens into text as they arrive, and ends it at a stop string."""

from __future__ import annotations

from codecs import utf_8_decode
from collections.abc import Sequence

from octavo.sampling_params import SamplingParams
from octavo.text.tokenizer import Tokenizer
from octavo.text.tokenizer.stop_strings import StopStrings


class OutputText:
    """Works on each token's bytes, so a token costs the same wherever it stands.

    Bytes that can never be a character read as U+FFFD. A character that the sequence's end cuts short
    is left out, as in vLLM.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_token_ids: Sequence[int], params: SamplingParams) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped_ids = tokenizer.special_token_ids if params.skip_special_tokens else frozenset()
        is_spaced = params.skip_special_tokens or params.spaces_between_special_tokens
        self._unspaced_tokens = {} if is_spaced else tokenizer.added_tokens
        self._follows_added_token = False
        stops = [params.stop] if isinstance(params.stop, str) else params.stop
        self._stops = StopStrings(stops) if stops else None
        self._shows_stop = params.include_stop_str_in_output
        # The output continues the prompt, so its first space goes only if the prompt shows no text.
        self._drops_space = tokenizer.drops_leading_space and not any(
            token_id not in self._skipped_ids and tokenizer.token_bytes(token_id)
            for token_id in reversed(prompt_token_ids)
        )
        self._partial_character = b""
        # The longest end of the text that could begin a stop string.
        self._possible_stop = ""
        self._ready = ""
        self._ended = False

    def append(self, token_id: int, *, check_stop: bool) -> str | None:
        """Add a token. Returns the stop string that it completes, after which nothing more is added."""
        if self._ended or token_id in self._skipped_ids:
            return None
        piece = self._token_bytes(token_id)
        if self._unspaced_tokens:
            # As in vLLM, no space is ever added. Only one that the decoder puts between added tokens is left out.
            added = self._unspaced_tokens.get(token_id)
            if added is not None and self._follows_added_token:
                piece = added.encode()
            self._follows_added_token = added is not None
        data = self._partial_character + piece
        text, used = utf_8_decode(data, "replace", False)
        self._partial_character = data[used:]
        if self._drops_space and text:
            self._drops_space = False
            text = text.removeprefix(" ")
        if self._stops is None:
            self._ready += text
            return None

        window = self._possible_stop + text
        old_length = len(self._possible_stop)
        if check_stop and (match := self._stops.first_match(window, old_length)):
            start, end = match
            self._ready += window[old_length:end] if self._shows_stop else window[:start]
            self._ended = True
            return window[start:end]
        start = self._stops.possible_start(window)
        self._ready += text if self._shows_stop else window[:start]
        self._possible_stop = window[start:]
        return None

    def finish(self) -> None:
        """No more tokens will come: release what was held back."""
        if not self._ended and not self._shows_stop:
            self._ready += self._possible_stop
        self._ended = True

    def take(self) -> str:
        """The text that has become safe to show since the last call."""
        text, self._ready = self._ready, ""
        return text
