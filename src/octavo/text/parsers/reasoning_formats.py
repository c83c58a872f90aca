"""The ways in which models mark their reasoning, under the names that vLLM gives their parsers."""

from __future__ import annotations

from dataclasses import dataclass, replace

from octavo.sampling_params import ReasoningSpan
from octavo.text.parsers.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, START


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    sign: str = ""
    """A template that holds this has the format. Default: either tag."""
    written: str = ""
    """A block in an earlier reply, with `{}` for its text, for a template that has no other place for it."""
    answer_tags: tuple[str, str] | None = None
    """Around an answer that follows reasoning."""
    resumes_after: str = ""
    """Ends a tool's result within the model's turn. Such a model may open a block even after the prompt closed one."""
    strays: tuple[str, ...] = ()
    """What the model is known to write outside a block, and means nothing."""

    def span_after(self, prompt: str, reply_header: str) -> ReasoningSpan | None:
        """Looks only at the reply's own beginning, since a user's message may hold the tags too."""
        start, end = self.start, self.end
        ending = prompt.rstrip()
        if self is CHANNELS:
            # A final message that is being continued has its header already.
            begun = prompt.rpartition(START)[2]
            if START in prompt and MESSAGE in begun and END not in begun:
                return None
            return ReasoningSpan(
                start, end, False, (f"{CHANNEL}final{MESSAGE}", f"{CHANNEL}final {CONSTRAIN}json{MESSAGE}")
            )
        if ending.endswith(end):
            return None
        if ending.endswith(start):
            return ReasoningSpan(start, end, is_open=True)
        header = reply_header.partition(start)[0].partition(end)[0].strip()
        if header and header in prompt and not (self.resumes_after and ending.endswith(self.resumes_after)):
            # A final message that is being continued.
            begun = prompt.rpartition(header)[2].lstrip()
            if begun.startswith(start):
                return None if end in begun else ReasoningSpan(start, end, is_open=True)
        return ReasoningSpan(start, end, is_open=False)


def _tagged(name: str) -> ReasoningFormat:
    return ReasoningFormat(f"<{name}>", f"</{name}>")


CHANNELS = ReasoningFormat(f"{CHANNEL}analysis{MESSAGE}", f"{END}{START}assistant", sign=f"{CHANNEL}final")
_THINK = replace(_tagged("think"), written="<think>\n{}\n</think>\n")
_GRANITE_3_3 = replace(_tagged("think"), sign="<response></response>", answer_tags=("<response>", "</response>"))

# Detection takes the first format that the template shows. A name takes the first of its own, or else its last.
REASONING_PARSERS: dict[str, tuple[ReasoningFormat, ...]] = {
    "openai_gptoss": (CHANNELS,),
    "gemma4": (
        ReasoningFormat(
            "<|channel>thought",
            "<channel|>",
            resumes_after="<tool_response|>",
            strays=("<|channel>thought\n<channel|>", "thought\n<channel|>", "<channel|>", "<|tool_response>"),
        ),
    ),
    "seed_oss": (_tagged("seed:think"),),
    "minimax_m3": (_tagged("mm:think"),),
    "hy_v3": (_tagged("think:opensource"),),
    "k2_horizon": (_tagged("ifm|think"),),
    "granite": (_GRANITE_3_3, ReasoningFormat("Here is my thought process:", "Here is my response:")),
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "mimo"), (_THINK,)),
    **dict.fromkeys(("minimax_m2", "nemotron_v3", "poolside_v1", "step3", "step3p5"), (_THINK,)),
    "mistral": (ReasoningFormat("[THINK]", "[/THINK]", written="[THINK]{}[/THINK]"),),
    "none": (),
}


def find_reasoning_format(template_text: str, name: str | None = None) -> ReasoningFormat | None:
    formats = REASONING_PARSERS[name] if name else [form for forms in REASONING_PARSERS.values() for form in forms]
    for form in formats:
        if any(sign in template_text for sign in ([form.sign] if form.sign else [form.start, form.end])):
            return form
    return formats[-1] if name and formats else None
