"""Beam search, as rounds of one-token requests. The prefix cache spares them the work that they share."""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Iterable, Iterator

from octavo.beam_search import BeamSearchOutput, BeamSearchSequence
from octavo.engine.input_processor import InputProcessor, Request
from octavo.outputs import FinishReason, Logprob, RequestOutput
from octavo.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams

# A beam's new cumulative logprob, its next token, the beam, and all candidates for that token.
_Choice = tuple[float, int, BeamSearchSequence, dict[int, Logprob]]


class BeamSearch:
    """One prompt's search. Until `is_finished`, run `requests` and give their outputs to `advance`."""

    def __init__(self, input_processor: InputProcessor, prompt: Request, params: BeamSearchParams) -> None:
        config = input_processor.config
        self._tokenizer = input_processor.tokenizer
        self._prompt = prompt
        self._params = params
        self._end_token_ids = frozenset() if params.ignore_eos else config.end_token_ids
        self._max_length = min(config.max_model_len, len(prompt.prompt_token_ids) + params.max_tokens)
        # Twice the width, so that enough candidates go on when some end. `max_logprobs` does not limit this.
        self._step_params = SamplingParams(
            temperature=0,
            max_tokens=1,
            logprobs=min(2 * params.beam_width, config.vocabulary_size),
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        self._live = [BeamSearchSequence(prompt.prompt_token_ids, [])]
        self._ended: list[BeamSearchSequence] = []

    @property
    def is_finished(self) -> bool:
        return not self._live or len(self._live[0].tokens) >= self._max_length

    def requests(self) -> list[Request]:
        return [
            dataclasses.replace(
                self._prompt,
                request_id=f"{self._prompt.request_id}-beam-{len(beam.tokens)}-{index}",
                prompt_token_ids=beam.tokens,
                params=self._step_params,
                max_length=len(beam.tokens) + 1,
            )
            for index, beam in enumerate(self._live)
        ]

    def advance(self, outputs: Iterator[RequestOutput]) -> None:
        """Takes one output for each of `requests`, in their order."""
        going_on: list[_Choice] = []
        ending: list[_Choice] = []
        for beam in self._live:
            (candidates,) = next(outputs).outputs[0].logprobs or []
            for token_id, entry in candidates.items():
                choice = (beam.cum_logprob + entry.logprob, token_id, beam, candidates)
                (ending if token_id in self._end_token_ids else going_on).append(choice)
        self._live = self._extend(going_on, "length")
        self._ended = self._best([*self._ended, *self._extend(ending, "stop")])

    def result(self) -> BeamSearchOutput:
        beams = self._best([*self._ended, *self._live])
        for beam in beams:
            hides_end = beam.finish_reason == "stop" and not self._params.include_stop_str_in_output
            shown = beam.tokens[:-1] if hides_end else beam.tokens
            beam.text = self._tokenizer.decode(shown, self._params.skip_special_tokens)
        return BeamSearchOutput(beams)

    def _extend(self, choices: list[_Choice], reason: FinishReason) -> list[BeamSearchSequence]:
        # They have one length, so the penalty cannot change their order.
        best = heapq.nlargest(self._params.beam_width, choices, key=lambda choice: choice[0])
        return [
            BeamSearchSequence([*beam.tokens, token_id], [*beam.logprobs, candidates], total, finish_reason=reason)
            for total, token_id, beam, candidates in best
        ]

    def _best(self, beams: Iterable[BeamSearchSequence]) -> list[BeamSearchSequence]:
        return heapq.nlargest(self._params.beam_width, beams, key=self._score)

    def _score(self, beam: BeamSearchSequence) -> float:
        length = len(beam.tokens) - (beam.finish_reason == "stop")
        return float(beam.cum_logprob / length**self._params.length_penalty)
